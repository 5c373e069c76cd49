"""`swift infer` on a dataset, from its arguments to its file."""

import json
import shutil
from pathlib import Path

import pytest

from swiftlite import RequestConfig
from tests.cli.checks import assert_written_by
from tests.support import models
from tests.support.files import SUMS, chat, records, write


def test_each_row_gets_the_engines_answer_in_order(infer, load, checkpoint):
    outcome = infer("--temperature", 1, "--seed", 5, "--system", r"Be\nbrief.")
    chats = [chat(row["question"], system="Be\nbrief.") for row in SUMS]
    responses = load(checkpoint, dtype="auto").infer(
        [{"messages": messages} for messages in chats], RequestConfig(max_tokens=3, temperature=1, seed=5)
    )
    assert (outcome.status, outcome.out) == (0, "")
    assert "6 rows, 0 failed, 6 cut at the token limit. 18 tokens in" in outcome.err
    for record, row, response in zip(records(), SUMS, responses, strict=True):
        text, prompt_tokens = response.choices[0].message.content, len(response.prompt_token_ids)
        del record["swiftlite"]
        assert record == {
            "response": text,
            "labels": row["answer"],
            "logprobs": None,
            "messages": chat(row["question"], text),
            "dataset": "sums.jsonl",
            "row": row["id"],
            "finish_reason": "length",
            "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 3, "total_tokens": prompt_tokens + 3},
            "id": row["id"],
        }


def test_several_samples_with_logprobs(infer, reference):
    infer(
        "--n", 3, "--temperature", 1, "--logprobs", "true", "--top_logprobs", 2, dataset=write("a.jsonl", SUMS[:1] * 2)
    )
    assert_written_by(reference)
    assert len({sample["response"] for record in records() for sample in record["samples"]}) == 6
    assert records()[0]["response"] == records()[0]["samples"][0]["response"]
    assert len(records()[0]["logprobs"]["content"][0]["top_logprobs"]) == 2


def test_bad_rows_become_records_and_the_job_goes_on(infer):
    rows = [SUMS[0], {"title": "x", "id": 1}, {"query": "a " * 5000, "id": 2}, {"query": "\ud800", "id": 3}]
    outcome = infer(dataset=write("a.jsonl", "\n".join([*map(json.dumps, rows), "{torn", json.dumps(SUMS[5])])))
    written = records()
    for line, cause in enumerate(["--columns", "context", "Unicode", "not JSON"], 2):
        assert written[line - 1]["error"].startswith(f"line {line}: ")
        assert cause in written[line - 1]["error"]
    assert [record.get("id") for record in written] == [0, 1, 2, 3, None, 5]
    assert [record["response"] is not None for record in written] == [True, False, False, False, False, True]
    assert (outcome.status, "4 failed" in outcome.err) == (3, True)
    assert infer(dataset="a.jsonl").status == 3


def test_own_columns_never_pass_for_ours(infer):
    own = {"error": "a", "dataset_error": "b", "row": "c", "samples": "d", "swiftlite": "e"}
    assert infer(dataset=write("a.jsonl", [{"query": "Hi", **own}])).status == 0
    [record] = records()
    assert "error" not in record
    assert sorted(value for name, value in record.items() if name.startswith("dataset_")) == list("abcde")


def test_streamed_rows_and_a_metric(infer):
    printed = infer("--stream", "True", "--metric", "acc").out
    assert f"[QUERY] What is 5 + 5?\n[LABELS] 10\n[RESPONSE] {records()[5]['response']}\n" in printed
    assert "0.000 [0.000, 0.390]" in printed


def test_default_path_is_found_again(infer, checkpoint, loads):
    infer(path=None)
    [path] = Path("result", Path(checkpoint).name, "infer_result").iterdir()
    assert f"{path} is already complete" in infer(path=None).err
    assert (len(loads), len(records(path))) == (1, 6)


def test_model_that_fails_to_load_leaves_no_file(infer, checkpoint):
    shutil.copytree(checkpoint, "broken")
    write("broken/model.safetensors", "oops")
    assert "cannot load the model" in infer(model="broken").status
    assert not Path("out.jsonl").exists()


@pytest.fixture(scope="module")
def tuned():
    return models.with_lora(models.tiny())


@pytest.fixture
def trained(swift, tuned, checkpoint):
    """Saves a LoRA checkpoint as ms-swift does, whose own idea of its base is out of date."""

    def trained(**saved):
        tuned.save_pretrained("output/checkpoint-1")
        arguments = {"swift_version": "4.6.0", "model": checkpoint, "model_dir": "/gone", "task_type": "causal_lm"}
        write("output/checkpoint-1/args.json", json.dumps(arguments | saved))
        return ["--adapters", "output/checkpoint-1"]

    return trained


@pytest.mark.parametrize("merge", ["false", "true"])
def test_checkpoint_supplies_its_base_system_and_data(infer, trained, tuned, merge):
    data = {"val_dataset": [write("a.jsonl", [{"title": "Hi"}])], "columns": {"title": "query"}}
    adapter = trained(system="Be brief.", template="chatml", **data)
    flags = ["--load_data_args", "true", "--logprobs", "--merge_lora", merge]
    assert infer(*adapter, *flags, model=None, dataset=None, path=None).status == 0
    [path] = Path("output/checkpoint-1/infer_result").iterdir()
    assert_written_by(tuned, path, system="Be brief.")


def test_flags_win_over_the_checkpoint(infer, trained, tuned):
    adapter = trained(model="./gone", system="Old.", template="no_such_template")
    assert "name the base model" in infer(*adapter, "--template", "chatml", model=None).status
    infer(*adapter, "--system", write("system.txt", "New."), "--template_backend", "jinja", "--logprobs")
    assert_written_by(tuned, system="New.")


def test_rows_held_out_in_training(infer, trained):
    flags = [*trained(dataset=["sums.jsonl"], split_dataset_ratio=0.1), "--load_data_args", "true"]
    assert "val_dataset.jsonl" in infer(*flags, dataset=None).status
    write("output/val_dataset.jsonl", [{"messages": chat("Q", "A")}])
    infer(*flags, dataset=None)
    assert [record["labels"] for record in records()] == ["A"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"template": "my_own"}, "'my_own' cannot be reproduced"),
        ({"task_type": "seq_cls"}, "generates no text"),
        ({"rope_scaling": "yarn"}, "changes the base model"),
        ({"model_revision": "v2"}, "revision v2"),
        ({"system": 1}, "system must be a str"),
    ],
)
def test_checkpoint_that_cannot_be_reproduced(infer, trained, loads, saved, cause):
    assert cause in infer(*trained(**saved), model=None).status
    assert not loads


def test_greedy_samples_are_written_when_nothing_scores_them(infer):
    assert infer("--n", 2, "--temperature", 0, dataset="sums.jsonl#1").status == 0
    first, second = records()[0]["samples"]
    assert first == second


def test_constraint_from_a_file_holds_and_is_part_of_the_job(infer):
    write("schema.json", '{"enum": [1, 2]}')
    assert infer("--json_schema", "schema.json").status == 0
    assert {record["response"] for record in records()} <= {"1", "2"}
    write("schema.json", '{"enum": [3]}')
    assert "json_schema was" in infer("--json_schema", "schema.json").status
    assert "there is no file lost.lark" in infer("--grammar", "lost.lark").status


def test_job_with_choices_resumes(infer):
    assert [infer("--choice", "7", "8").status for _ in range(2)] == [0, 0]
    assert {record["response"] for record in records()} <= {"7", "8"}


def test_encoding_of_the_dataset(infer):
    write("words.csv", "question,answer\nschool,\u5b66\u6821\nhello,\u4f60\u597d\n".encode("gbk"))
    assert "--encoding" in infer(dataset="words.csv").status
    assert not Path("out.jsonl").exists()
    assert infer("--encoding", "gbk", dataset="words.csv").status == 0
    assert [record["labels"] for record in records()] == ["\u5b66\u6821", "\u4f60\u597d"]

"""`swift eval`: several checkpoints on one engine, and files that are already there."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.checks import assert_written_by
from tests.support import models
from tests.support.files import SUMS, records, write

JOB = ["--val_dataset", "sums.jsonl", "--eval_limit", 2, "--max_new_tokens", 3, "--logprobs", "true"]


def test_checkpoints_share_an_engine_where_only_weights_differ(swift, checkpoint, reference, loads):
    later, lora, other_norm = models.tiny(seed=1), models.with_lora(models.tiny()), models.tiny(rms_norm_eps=0.1)
    later.config.use_cache = False
    lora.peft_config["default"].base_model_name_or_path = checkpoint
    lora.save_pretrained("lora")
    names = [checkpoint, models.save(later, Path("later")), "lora", models.save(other_norm, Path("other"))]
    paths = [f"{number}.jsonl" for number in range(4)]
    outcome = swift("eval", "--model", *names, *JOB, "--metric", "acc", "--result_path", *paths)
    for model, path in zip([reference, later, lora, other_norm], paths, strict=True):
        assert_written_by(model, path)
    assert len(loads) == 2
    assert "other has another config, so it gets a new engine" in outcome.err
    header, _, scores, rows, *_ = ([cell.strip() for cell in line.split("|")] for line in outcome.out.splitlines())
    assert (header[1:], scores, rows) == (names, ["acc", *["0.000 [0.000, 0.658]"] * 4], ["rows", *"2222"])


@pytest.mark.parametrize(
    ("file", "content", "trait"),
    [
        ("chat_template.jinja", "{{ messages[-1].content }}", "tokenizer"),
        ("generation_config.json", '{"eos_token_id": 2, "repetition_penalty": 2.0}', "generation config"),
    ],
)
def test_what_a_reload_would_miss_gets_a_new_engine(swift, checkpoint, reference, loads, file, content, trait):
    write(Path(models.save(reference, Path("other")), file), content)
    assert f"another {trait}" in swift("eval", "--model", checkpoint, "other", *JOB, "--metric", "acc").err
    assert len(loads) == 2


@pytest.mark.parametrize("merge", ["false", "true"])
def test_adapters_of_one_base(swift, checkpoint, loads, merge):
    tuned = {name: models.with_lora(models.tiny(), seed) for seed, name in enumerate("ab")}
    for name, model in tuned.items():
        model.save_pretrained(name)
    command = ["eval", "--model", checkpoint, "--adapters", *tuned, "--merge_lora", merge, *JOB, "--metric", "acc"]
    table = swift(*command).out
    for name, model in tuned.items():
        assert_written_by(model, *Path("eval_output", name).iterdir())
    assert (swift(*command).out, len(loads)) == (table, 1)


def test_result_files_are_scored_without_a_model(swift, infer, loads):
    infer()
    write("out.jsonl", Path("out.jsonl").read_bytes()[:-9])
    theirs = [{"response": "Paris", "labels": "Paris", "logprobs": None}, {"response": "Red", "labels": None}]
    write("mine.py", "def same_start(response, label):\n    return response[0] == label[0]\n")
    metrics = ["--metric", "acc", "mine.py:same_start"]
    assert "has 5 of its job's 6 rows" in swift("eval", "--result_path", "out.jsonl", *metrics).status
    outcome = swift("eval", "--result_path", "out.jsonl#5", write("theirs.jsonl", theirs), *metrics, "--json")
    right = {"value": 1.0, "low": pytest.approx(0.2065, abs=1e-4), "high": 1.0}
    scores = json.loads(outcome.out)
    counts = {"total": 2, "failed": 0, "truncated": 0, "unlabelled": 1, "timed_out": 0}
    assert scores["theirs.jsonl"] == {"acc": right, "same_start": right, **counts}
    assert (scores["out.jsonl#5"]["total"], scores["out.jsonl#5"]["truncated"], len(loads)) == (5, 5, 1)


def test_each_row_counts_once(swift, infer, checkpoint):
    def total(*flags):
        [column] = json.loads(swift("eval", *flags, "--metric", "acc", "--json").out).values()
        return column["total"]

    job = ["--model", checkpoint, "--max_new_tokens", 1, "--val_dataset"]
    assert (
        total(*job, "sums.jsonl#40", "./sums.jsonl", "--result_path", "once.jsonl") == len(records("once.jsonl")) == 6
    )
    assert total(*job, write("twins.jsonl", SUMS[:1] * 2)) == 2
    infer(dataset="sums.jsonl#8")
    assert (len(records()), total("--result_path", "out.jsonl")) == (8, 6)
    assert total("--result_path", write("joined.jsonl", Path("once.jsonl").read_bytes() * 2)) == 6


@pytest.mark.parametrize("command", ["infer", "eval"])
def test_several_samples_are_drawn_at_temperature_1(swift, checkpoint, command):
    def samples(path, *flags):
        swift(
            command,
            "--model",
            checkpoint,
            "--val_dataset",
            "sums.jsonl#1",
            "--max_new_tokens",
            3,
            "--n",
            3,
            *flags,
            "--metric",
            "acc",
            "--result_path",
            path,
        )
        return [sample["response"] for sample in records(path)[0]["samples"]]

    assert (found := samples("a.jsonl")) == samples("b.jsonl", "--temperature", 1)
    assert len(set(found)) == 3


def test_failed_rows_show_in_the_table_and_the_status(swift, checkpoint):
    rows = write("a.jsonl", '{"query": "Hi", "response": "Ho"}\n{torn\n')
    flags = [
        "--max_new_tokens",
        2,
        "--n",
        2,
        "--temperature",
        1,
        "--metric",
        "exact_match",
        "--result_path",
        "out.jsonl",
    ]
    outcome = swift("eval", "--model", checkpoint, "--val_dataset", rows, *flags)
    assert "failed (score 0) | 1" in " ".join(outcome.out.split())
    assert (outcome.status, "exact_match maj@2" in outcome.out, len(records())) == (3, True, 2)


def test_checkpoints_that_name_different_data(swift, checkpoint, loads):
    for name, rows in {"a": SUMS[:2], "b": SUMS[2:]}.items():
        shutil.copytree(checkpoint, name)
        write(
            f"{name}/args.json", json.dumps({"swift_version": "4.6.0", "val_dataset": [write(f"{name}.jsonl", rows)]})
        )
    assert (
        "different validation data" in swift("eval", "--model", "a", "b", "--load_data_args", "--metric", "acc").status
    )
    assert not loads


def test_harness_task_on_two_checkpoints(swift, checkpoint, loads):
    Path("tasks").mkdir()
    task = {
        **{"task": "sums", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}}},
        **{"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": "answer"},
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    write("tasks/sums.yaml", json.dumps(task))
    says_zero = models.save(models.scripted(models.encode("assistant\n0")), Path("says_zero"))
    flags = ["--eval_dataset", "sums", "--include_path", "tasks", "--eval_limit", 4, "--json"]
    scores = json.loads(swift("eval", "--model", checkpoint, says_zero, *flags).out)
    assert [column["sums/acc,none"]["value"] for column in scores.values()] == [0, 0.25]
    assert (len(loads), len(list(Path("eval_output").glob("*/*.json")))) == (1, 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--model M --val_dataset sums.jsonl", "choose a --metric"),
        ("--model M --metric acc", "name the data"),
        ("--model M M --metric acc --val_dataset sums.jsonl", "listed twice"),
        ("--model M --metric acc --val_dataset sums.jsonl --n 4 --temperature 0", "needs a --temperature"),
        ("--model M --metric acc --val_dataset sums.jsonl --result_path a --eval_output_dir b", "does not go with"),
        ("--model M --eval_dataset gsm8k --top_p 0.5", "--top_p needs a --temperature"),
        ("--model M --metric acc --val_dataset sums.jsonl --num_fewshot 4", "--num_fewshot is for the tasks"),
        ("--model M --metric acc --val_dataset sums.jsonl --result_path a b", "a file for each"),
        ('--model M --metric acc --val_dataset sums.jsonl --columns {"answer":"x"}', "no row has a reference"),
        ("--model M --eval_dataset gsm8k --metric acc", "--metric does not go with"),
        ("--model M --eval_dataset gsm8k --choice A B", "--choice does not go with"),
        ("--model M --eval_dataset gsm8k --template chatml", "--template_backend jinja"),
        ("--metric acc --result_path sums.jsonl", "line 1: it is not a JSON record with a response"),
        ("--metric acc --result_path absent.jsonl", "no result file"),
        ("--metric acc --result_path sums.jsonl --temperature 1", "--temperature needs a model"),
    ],
)
def test_mistakes(swift, checkpoint, loads, line, cause):
    assert cause in swift("eval", *(checkpoint if word == "M" else word for word in line.split())).status
    assert not loads


def test_deterministic_records_do_not_depend_on_the_batch_size(swift, checkpoint, loads):
    command = ["eval", "--model", checkpoint, *JOB, "--metric", "acc", "--n", 2, "--deterministic"]
    for size in (1, 4):
        assert swift(*command, "--max_batch_size", size, "--result_path", f"{size}.jsonl").status == 0
    assert [(each["deterministic"], each["max_num_seqs"]) for each in loads] == [(True, 1), (True, 4)]
    assert records("1.jsonl") == records("4.jsonl")

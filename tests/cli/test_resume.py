"""Which result files a job takes for its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from infer_engines import devices
from swiftlite.cli import engines
from tests.support import models
from tests.support.files import records, write

OUT = Path("out.jsonl")
FIRST_RELEASE = Path(__file__).parent / "stored/first_release"
COMMANDS = (FIRST_RELEASE / "commands.txt").read_text().splitlines()


def test_what_counts_as_another_job(infer, checkpoint, loads):
    shutil.copytree(checkpoint, "copy")
    write("copy/optimizer.pt", "no part of the model")
    infer()
    write(OUT, OUT.read_bytes()[:-9])
    torn = OUT.read_bytes()
    other = models.save(models.tiny(seed=1), Path("other"))
    for outcome, cause in [
        (infer(model=other), "the model differs"),
        (infer(dataset="sums.jsonl#5"), "the data differs"),
        (infer("--seed", 1), "seed was unset and is now 1"),
        (infer("--max_new_tokens", 4), "max_new_tokens was 3 and is now 4"),
        (infer("--system", "Be brief. " * 20), "system was unset"),
        (infer("--torch_dtype", "bfloat16"), "dtype was unset"),
    ]:
        assert cause in outcome.status
    assert (OUT.read_bytes(), len(loads)) == (torn, 1)
    assert infer("--native_kv_cache_bytes", 2**26, "--seed", 42, model="copy").status == 0
    assert len(records()) == 6


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("stored/format_*")), ids=lambda path: path.name)
def test_file_of_an_earlier_release_is_known_and_scored(swift, stored):
    """Never edit these files: a format that changes needs a new folder, and a way to read the old one."""
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    outcome = swift("infer", "arguments.yaml", "--metric", "math")
    assert "is already complete: 3 rows, 1 failed" in outcome.err
    assert "math pass@2" in outcome.out
    assert OUT.read_bytes() == (stored / OUT).read_bytes()


def test_job_keeps_its_default_dtype_on_another_device(infer, loads, monkeypatch):
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr(devices, "default_dtype", lambda device, saved: torch.bfloat16)
        infer("--logprobs", "--max_batch_size", 1, path=None)
    [path] = Path("result").rglob("*.jsonl")
    whole = path.read_bytes()
    write(path, whole[: len(whole) // 2])
    assert "Resuming" in infer("--logprobs", "--max_batch_size", 1, path=None).err
    assert (loads[-1]["dtype"], len(records(path))) == ("bfloat16", 6)
    assert {record["swiftlite"]["default_dtype"] for record in records(path)} == {"bfloat16"}


@pytest.fixture
def first_release(swift, checkpoint, monkeypatch):
    """That release wrote these files, with the tiny model in the place of each folder whose digest they have."""
    shutil.copytree(FIRST_RELEASE, ".", dirs_exist_ok=True)
    load_engine = engines.load_engine
    monkeypatch.setattr(engines, "load_engine", lambda model, **options: load_engine(checkpoint, **options))


@pytest.mark.parametrize("line", COMMANDS)
def test_job_of_the_first_release_resumes_as_what_it_was(swift, first_release, line):
    path, *command = line.split()
    before, whole = set(Path().rglob("*")), Path(path).read_bytes()
    write(path, whole[: whole.index(b"\n") + 30])
    outcome = swift(*command)
    assert (outcome.status, f"Resuming {path} after 1 of" in outcome.err) == (0, True)
    assert (Path(path).read_bytes(), set(Path().rglob("*"))) == (whole, before)


def test_job_of_the_first_release_resumes_though_its_checkpoint_is_refused_today(swift, first_release):
    path, *command = COMMANDS[-1].split()
    whole, arguments = Path(path).read_bytes(), Path("trained/args.json")
    write(arguments, json.dumps(json.loads(arguments.read_text()) | {"external_plugins": ["gone.py"]}))
    write(path, whole[: whole.index(b"\n") + 1])
    assert (swift(*command).status, Path(path).read_bytes()) == (0, whole)
    assert "--load_args false" in swift(*command[:5], "--result_path", "new.jsonl").status


def test_job_of_the_first_release_never_mixes_its_prompts_with_todays(swift, first_release):
    path, *command = next(line for line in COMMANDS if "layouts.jsonl" in line).split()
    whole = Path(path).read_bytes()
    assert "which put no column such as context or choices in a prompt" in swift(*command).err
    assert "--prompt_template did not exist" in swift(*command, "--prompt_template", "{question}").status
    assert Path(path).read_bytes() == whole
    swift(*command, "--result_path", OUT)
    write("template.txt", "{question}\\n")
    assert "the data differs" in swift(*command, "--result_path", OUT, "--prompt_template", "template.txt").status
    assert [records(file)[0]["messages"][0]["content"] for file in (path, OUT)] == ["Who?", "Ann ran.\n\nWho?"]


def test_new_checkpoint_never_gets_the_old_defaults(swift, first_release):
    path, *command = COMMANDS[0].split()
    assert "which read the split train" in swift(*command).err
    shutil.copytree("model", "later")
    status = swift(*command[:3], "later", *command[3:]).status
    assert (path in status, "--eval_output_dir" in status, "differ from it in: data" in status) == (True, True, True)
    assert not Path("eval_output/later").exists()


def as_of_the_first_release(path):
    """Its stamps lacked these entries. Returns the file's content."""
    old = records(path)
    for record in old:
        del record["swiftlite"]["defaults"], record["swiftlite"]["distinct"]
    return Path(write(path, old)).read_bytes()


def begin_on_gbk(infer, text, as_it_was_read):
    """Leaves two records of a job that the first release began."""
    infer(dataset=write("words.csv", as_it_was_read))
    as_of_the_first_release(OUT)
    write("words.csv", text.encode("gbk"))
    return Path(write(OUT, records()[:2])).read_bytes()


@pytest.mark.parametrize("encoding", ["gbk", None])
def test_old_job_on_a_file_that_is_not_unicode_resumes(infer, encoding):
    text = "query,answer\nOne,1\n你好,2\nThree,3\n再见,4\n"
    old = begin_on_gbk(infer, text, "query,answer\nOne,1\nit,fails,too\nThree,3\nit,fails,too\n")
    assert "--encoding" in infer(dataset="words.csv").status
    write("words.csv", text.encode(encoding or "utf-8"))
    assert "Resuming" in infer(*(["--encoding", encoding] if encoding else []), dataset="words.csv").err
    assert OUT.read_bytes().startswith(old)
    assert [record["messages"][0]["content"] for record in records()[2:]] == ["Three", "再见"]


def test_old_job_that_took_its_rows_for_other_text_is_refused(infer):
    text = "query,answer\nOne,1\n水,2\n学,3\n"
    old = begin_on_gbk(infer, text, text.encode("gbk").decode())
    assert "for other text" in infer("--encoding", "gbk", dataset="words.csv").status
    assert OUT.read_bytes() == old


def test_old_file_that_means_the_same_is_reused_beside_a_new_one(swift, checkpoint, loads):
    shutil.copytree(checkpoint, "later")
    data = write("twice.jsonl", [{"query": "Q", "answer": "A"}] * 2)
    command = ["eval", "--val_dataset", data, "--metric", "acc", "--max_new_tokens", 1, "--json", "--model", checkpoint]
    swift(*command, "--result_path", OUT)
    old = as_of_the_first_release(OUT)
    columns = json.loads(swift(*command, "later", "--result_path", OUT, "new.jsonl").out)
    assert ([column["total"] for column in columns.values()], len(loads)) == ([2, 2], 2)
    assert (OUT.read_bytes(), "defaults" in records("new.jsonl")[0]["swiftlite"]) == (old, True)
    assert "max_pixels did not exist" in swift(*command, "--result_path", OUT, "--max_pixels", 0).status


@pytest.mark.parametrize(
    ("flags", "more", "stamped", "saved"),
    [
        ("--template_backend jinja", "--agent_template hermes", {"agent_template": "hermes"}, {}),
        ("--use_chat_template false", "--enable_thinking true", {"enable_thinking": True}, {}),
        ("", "", {}, {"external_plugins": ["gone.py"]}),
        ("", "", {}, {"custom_dataset_info": ["info.json"]}),
    ],
)
def test_old_job_resumes_though_its_command_is_refused_today(infer, checkpoint, flags, more, stamped, saved):
    shutil.copytree(checkpoint, "trained")
    arguments = {"swift_version": "4", "val_dataset": ["sums.jsonl#2"]}
    write("trained/args.json", json.dumps(arguments))
    flags = ["--load_data_args", "true", *flags.split()]
    infer(*flags, model="trained", dataset=None)
    as_of_the_first_release(OUT)
    first, second = records()
    first["swiftlite"] |= stamped
    write(OUT, [first])
    write("trained/args.json", json.dumps(arguments | saved))
    assert infer(*flags, *more.split(), model="trained", dataset=None).status == 0
    assert records()[1]["response"] == second["response"]
    assert infer(*flags, *more.split(), model="trained", dataset=None, path="new.jsonl").status != 0


def test_old_files_are_scored_as_today_and_leave_other_jobs_alone(swift, first_release):
    [column] = json.loads(swift("eval", "--result_path", "repeated.jsonl", "--metric", "acc", "--json").out).values()
    assert (len(records("repeated.jsonl")), column["total"], column["unlabelled"]) == (5, 2, 0)
    old = set(Path("eval_output/model").iterdir())
    swift("eval", "--model", "model", "--val_dataset", "splits", "--metric", "acc", "--max_new_tokens", 1)
    [new] = set(Path("eval_output/model").iterdir()) - old
    assert [record["labels"] for record in records(new)] == ["held out"]


def test_deterministic_rows_never_mix_with_others(infer, loads):
    flags = ("--logprobs", "--temperature", 1)
    assert infer(*flags, "--deterministic", "--draft_model", "self", "--num_speculative_tokens", 2).status == 0
    assert {"deterministic": True, "draft_model": "self", "num_speculative_tokens": 2}.items() <= loads[0].items()
    whole = OUT.read_bytes()
    write(OUT, whole[: len(whole) // 2])
    assert "deterministic was true and is now unset" in infer(*flags).status
    assert "Resuming" in infer(*flags, "--native_deterministic", "--max_batch_size", 1).err
    assert OUT.read_bytes() == whole


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--draft_model", "org/small"], "draft_model was unset"),
        (["--deterministic", "--vllm_tensor_parallel_size", 2], "tensor_parallel_size was unset"),
    ],
)
def test_options_that_change_a_vendors_rows(infer, flags, cause):
    write(OUT, [{"row": 0, "response": "", "swiftlite": {"format": 1}}])
    assert cause in infer("--infer_backend", "vllm", *flags).status
    assert "tensor_parallel" not in infer("--infer_backend", "vllm", "--vllm_tensor_parallel_size", 2).status


def test_earlier_file_is_not_deterministic(swift):
    shutil.copytree(Path(__file__).parent / "stored/format_1", ".", dirs_exist_ok=True)
    assert "deterministic was unset and is now true" in swift("infer", "arguments.yaml", "--deterministic").status
    assert "is already complete" in swift("infer", "arguments.yaml", "--deterministic", "false").err

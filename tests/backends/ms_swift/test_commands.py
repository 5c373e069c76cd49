"""The program beside the real ms-swift: its datasets, its checkpoints, its records and its other commands."""

import json
import subprocess
import sys

import numpy
import pytest
from swift.dataset import load_dataset, sample_dataset

from swiftlite.data.dataset import Dataset
from tests.support.files import SUMS, chat, records, write
from tests.support.programs import SWIFT

pytestmark = pytest.mark.usefixtures("folder")

SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))


def their_chats(spec, sample=None):
    _, rows = load_dataset([spec], split_dataset_ratio=1.0, shuffle=False)
    return list(sample_dataset(rows, sample, True, numpy.random.RandomState(42))["messages"])


def our_chats(spec, sample=None):
    examples = Dataset.open([spec], sample=sample)
    return [[*example.messages, {"role": "assistant", "content": example.label}] for example in examples]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("1", "2", "Q", "A"), "system": "S"},
        {"conversations": SHAREGPT, "system_prompt": "S"},
        {"conversation": [{"human": "1", "assistant": "2"}, {"human": "Q", "assistant": "A"}]},
        {"instruction": "Q", "input": "I", "output": "A"},
        {"instruction": "", "input": "I", "output": "A", "system": "S"},
        {"Problem": "Q", "solution": "A", "history": [["1", "2"]]},
        {"prompt": "Q", "text": "A"},
    ],
)
def test_columns(row):
    path = write("a.jsonl", [row])
    assert our_chats(path) == their_chats(path)


@pytest.mark.parametrize(("suffix", "sample"), [("#4", None), ("", 3), ("#5", 8)])
def test_same_rows_are_chosen(suffix, sample):
    spec = write("a.jsonl", SUMS) + suffix
    assert our_chats(spec, sample) == sorted(their_chats(spec, sample), key=str)


def run(*command):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=150)
    assert finished.returncode == 0, finished.stderr[-3000:]


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    model = ["--model", checkpoint, "--model_type", "llama", "--template", "qwen2_5", "--system", "Add up."]
    data = ["--dataset", write(folder / "a.jsonl", SUMS), "--split_dataset_ratio", 0.4, "--dataloader_num_workers", 0]
    steps = ["--max_steps", 2, "--learning_rate", 0.05, "--gradient_accumulation_steps", 1, "--report_to", "none"]
    run(SWIFT, "sft", *model, *data, *steps, "--torch_dtype", "float32", "--output_dir", folder, "--use_cpu", "true")
    return next(folder.glob("*/checkpoint-2"))


def test_our_program_hands_training_to_ms_swift(adapter):
    assert json.loads((adapter / "args.json").read_text())["swift_version"] == "4.6.0"


def test_its_checkpoint_gives_the_same_records(adapter):
    flags = ["--adapters", adapter, "--load_data_args", "true", "--max_new_tokens", 6, "--temperature", 0]
    flags += ["--torch_dtype", "float32", "--logprobs", "true"]
    run(SWIFT, "infer", *flags, "--result_path", "ours.jsonl")
    run(sys.executable, "-m", "swift.cli.main", "infer", *flags, "--result_path", "theirs.jsonl")
    ours, theirs = (sorted(records(path), key=lambda row: row["labels"]) for path in ("ours.jsonl", "theirs.jsonl"))
    assert len(ours) == 2
    for our, their in zip(ours, theirs, strict=True):
        assert their.keys() <= our.keys()
        assert [our[name] for name in ("response", "labels", "messages")] == [
            their[name] for name in ("response", "labels", "messages")
        ]
        our_logprobs, their_logprobs = (
            [token["logprob"] for token in row["logprobs"]["content"]] for row in (our, their)
        )
        assert our_logprobs == pytest.approx(their_logprobs, abs=1e-4)

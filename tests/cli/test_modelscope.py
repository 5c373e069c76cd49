"""`--use_hf false`, on a stand-in for the `modelscope` package."""

import sys
from pathlib import Path

import datasets
import pytest

from swiftlite import InvalidRequestError, UnsupportedError
from swiftlite.compat import TransformersEngine
from swiftlite.data.dataset import Dataset
from swiftlite.data.reading import Reading
from tests.cli.checks import assert_written_by
from tests.conformance.test_adapters import edit_config
from tests.support import vision
from tests.support.files import SUMS, records, write
from tests.support.modelscope import ModelScope
from tests.support.peft_folders import Case


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ModelScope(tmp_path / "modelscope", monkeypatch)


def publish_rows(hub, rows):
    Path("rows").mkdir(exist_ok=True)
    write("rows/test.jsonl", rows)
    hub.publish("owner/rows", "rows", "dataset")


def test_adapter_its_base_and_the_dataset_all_come_from_it(infer, hub, tmp_path):
    policy = Case().save(tmp_path)
    edit_config(tmp_path / "adapter", base_model_name_or_path="owner/base", revision="v2")
    write("base/model.gguf", "not wanted")
    hub.publish("owner/base", "base", revision="v2")
    hub.publish("owner/adapter", "adapter")
    publish_rows(hub, SUMS[:2])
    flags = ("--use_hf", "false", "--logprobs", "--torch_dtype", "float32")
    outcome = infer(*flags, model="owner/adapter", dataset="owner/rows")
    assert (outcome.status, outcome.out, [record["dataset"] for record in records()]) == (0, "", ["owner/rows"] * 2)
    assert_written_by(policy)
    assert not list(Path("modelscope/models").rglob("*.gguf"))
    assert "already complete" in infer(*flags, model="owner/adapter", dataset="owner/rows").err
    with pytest.raises(UnsupportedError, match="base model owner/base"):
        TransformersEngine("owner/adapter", use_hf=False)


def test_draft_and_script_take_their_model_from_it(infer, hub, checkpoint, loads):
    hub.publish("owner/model", checkpoint)
    assert infer("--use_hf", "false", "--draft_model", "owner/model", dataset="sums.jsonl#1").status == 0
    assert Path(loads[0]["draft_model"]).is_relative_to(Path("modelscope/models").absolute())
    with TransformersEngine("owner/model", use_hf=False, device_map="cpu").engine as engine:
        assert engine.tokenizer.name_or_path == loads[0]["draft_model"]


def test_missing_id_or_package(infer, hub, monkeypatch):
    assert "ModelScope gave no such model" in infer("--use_hf", "false", model="owner/absent").status
    assert "ModelScope gave no such dataset" in infer(dataset="ms::owner/absent").status
    monkeypatch.setitem(sys.modules, "modelscope", None)
    assert "swiftlite[modelscope]" in infer("--use_hf", "false", model="owner/name").status


def test_prefix_overrides_the_flag(hub, monkeypatch):
    publish_rows(hub, [{"query": "ModelScope"}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *names: datasets.Dataset.from_list([{"query": "HF"}]))
    examples = Dataset.open(["owner/rows", "hf::owner/rows"], reading=Reading(use_hf=False))
    assert [example.messages[0]["content"] for example in examples] == ["ModelScope", "HF"]


def test_its_rows_reach_only_their_own_images(hub, tmp_path):
    Path("rows").mkdir()
    for path in ("rows/own.png", "private.png"):
        write(path, vision.encoded(vision.picture(0)))
    publish_rows(hub, [{"query": "Q", "image": path} for path in ("own.png", str(tmp_path / "private.png"))])
    own, private = Dataset.open(["ms::owner/rows"])
    assert (own.images.found[0].name, "--allowed_local_media_path" in private.problem) == ("own.png", True)


def test_its_card_names_only_its_own_files(hub, tmp_path):
    Path("rows").mkdir()
    private = write(tmp_path / "private.jsonl", SUMS)
    write("rows/README.md", f"---\nconfigs:\n- config_name: default\n  data_files: {private}\n---\n")
    publish_rows(hub, SUMS)
    with pytest.raises(InvalidRequestError, match="not among its own files"):
        Dataset.open(["ms::owner/rows"])

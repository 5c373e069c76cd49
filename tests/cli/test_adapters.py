"""`--adapters` runs what PEFT has saved, beside the base where it can, and else as the engine's own model."""

import huggingface_hub
import pytest

from tests.cli.checks import assert_written_by
from tests.conformance.test_adapters import edit_config
from tests.support import models
from tests.support.peft_folders import CASES, Case, as_peft_loads

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FLAGS = ("--logprobs", "--torch_dtype", "float32")
BESIDE_THE_BASE = ["newer: trainable tokens", "newer: text-only on a multimodal base"]
OF_THEIR_OWN = [
    *("newer: experts", "reordered layers"),
    *("newer: added tokens as trl trains them", "added tokens in the tokenizer alone"),
]


@pytest.mark.parametrize("name", BESIDE_THE_BASE + OF_THEIR_OWN)
def test_answers_are_pefts(infer, tmp_path, name):
    CASES[name].save(tmp_path)
    peft_model = as_peft_loads(tmp_path / "adapter")
    (tmp_path / "base").rename("moved")
    outcome = infer("--adapters", "adapter", *FLAGS, model="moved")
    assert outcome.status == 0
    assert ("a model of its own" in outcome.err) == (name in OF_THEIR_OWN)
    assert_written_by(peft_model)


def test_adapter_after_one_with_its_own_model_gets_the_base_back(swift, tmp_path):
    policies = CASES["reordered layers"].save(tmp_path / "first"), Case().save(tmp_path / "second")
    flags = ("--model", "first/base", "--val_dataset", "sums.jsonl", "--max_new_tokens", 3, *FLAGS)
    paths = ("first.jsonl", "second.jsonl")
    job = ("--adapters", "first/adapter", "second/adapter", "--metric", "acc", "--result_path", *paths)
    assert swift("eval", *job, *flags).status == 0
    for policy, path in zip(policies, paths, strict=True):
        assert_written_by(policy, path)


def test_base_is_loaded_at_the_revision_that_the_adapter_names(infer, tmp_path, monkeypatch):
    policy = Case().save(tmp_path)
    edit_config(tmp_path / "adapter", base_model_name_or_path="someone/model", revision="step-1000")
    snapshots = {("someone/model", "step-1000"): tmp_path / "base"}  # in place of the hub
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, revision, **_: snapshots[name, revision])
    assert infer("--adapters", "adapter", *FLAGS, model=None).status == 0
    assert_written_by(policy)


def test_folder_of_named_adapters_says_which_it_has(infer, tmp_path):
    models.with_lora(models.tiny()).save_pretrained(tmp_path / "run/critic")
    assert "such as run/critic" in infer("--adapters", "run").status

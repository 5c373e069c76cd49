"""Checkpoint folders, dtypes and devices. CUDA and the NPU are faked here, as far as choosing a device goes."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from infer_engines import cpu, devices
from swiftlite import BackendUnavailableError, InvalidRequestError, UnsupportedError, load_engine
from tests.support import models, oracle
from tests.support.engines import probe


def test_peft_checkpoint_finds_its_base_and_tokenizer(start, checkpoint, tmp_path):
    policy = models.with_lora(models.tiny())
    policy.peft_config["default"].base_model_name_or_path = checkpoint
    policy.save_pretrained(tmp_path)
    oracle.assert_matches(policy, probe(start(str(tmp_path))))


def test_checkpoint_may_be_overwritten_while_the_engine_runs(start, reference, tmp_path):
    engine = start(models.save(reference, tmp_path))
    weights = tmp_path / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    oracle.assert_matches(reference, probe(engine))


def test_checkpoint_that_lacks_a_tensor_is_refused(load, reference, tmp_path):
    weights = Path(models.save(reference, tmp_path), "model.safetensors")
    save_file({name: t.clone() for name, t in load_file(weights).items() if name != "model.norm.weight"}, weights)
    with pytest.raises(InvalidRequestError, match=r"lacks 1 tensors, such as model\.norm\.weight"):
        load(str(tmp_path))


def test_checkpoint_without_a_tokenizer_needs_one(load, reference, checkpoint, tmp_path):
    reference.save_pretrained(tmp_path)
    with pytest.raises(InvalidRequestError, match="pass tokenizer="):
        load_engine(tmp_path)
    oracle.assert_matches(reference, probe(load(str(tmp_path), tokenizer=checkpoint)))


def test_module_without_a_head_is_refused(load, reference):
    with pytest.raises(UnsupportedError, match="language-model head"):
        load(reference.model)


@pytest.mark.parametrize(
    "option",
    [{"dtype": "int8"}, {"max_model_len": 0}, {"share_weights": "no"}, {"max_num_seqs": 0}, {"kv_cache_bytes": 10}],
)
def test_bad_argument_is_named(load, reference, option):
    with pytest.raises(InvalidRequestError, match=next(iter(option))):
        load(reference, **option)


@pytest.mark.parametrize(("has_bf16", "itemsize"), [(True, 2), (False, 4)])
def test_auto_dtype_avoids_emulated_bf16(load, tmp_path, monkeypatch, has_bf16, itemsize):
    monkeypatch.setattr(cpu, "has_bf16", lambda: has_bf16)
    model = models.tiny().bfloat16()
    engine = load(models.save(model, tmp_path), dtype="auto")
    assert engine.update_weights(model).bytes == itemsize * model.num_parameters()


def accelerator(count):
    return SimpleNamespace(is_available=lambda: count > 0, device_count=lambda: count, current_device=lambda: count - 1)


@pytest.mark.parametrize(
    ("cuda", "npu", "asked", "chosen"),
    [
        (0, 0, "auto", ("cpu",)),
        (2, 0, "auto", ("cuda", 1)),
        (0, 4, "auto", ("npu", 3)),
        (2, 4, "npu:1", ("npu", 1)),
        (2, 0, "cpu", ("cpu",)),
    ],
)
def test_choice_of_device(monkeypatch, cuda, npu, asked, chosen):
    fake_torch = SimpleNamespace(cuda=accelerator(cuda), npu=accelerator(npu), device=lambda *parts: parts)
    monkeypatch.setattr(devices, "torch", fake_torch)
    assert devices.resolve_device(asked) == chosen


def test_device_that_is_not_here(load, reference):
    with pytest.raises(BackendUnavailableError, match="cuda:99"):
        load(reference, device=torch.device("cuda:99"))
    with pytest.raises(UnsupportedError, match="tpu"):
        load(reference, device="tpu")

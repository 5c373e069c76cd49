"""`check_parity` sees what logprobs cannot, and reads the tensors that the engine really computes with."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from infer_engines.backends.native.backend import NativeBackend
from infer_engines.backends.native.cpu import matmuls
from infer_engines.lora import Weight
from infer_engines.weights.fingerprints import fingerprint
from swiftlite import Capability, check_parity
from tests.support import models, oracle
from tests.support.training import train_step


def test_one_skipped_small_step_in_bf16(load):
    model = models.small(initializer_range=0.02).bfloat16()
    engine = load(model, share_weights=False)
    synced = check_parity(engine, model)
    train_step(model, lr=1e-6)
    stale = check_parity(engine, model)
    assert stale.max_gap < 2 * synced.max_gap, "this step is meant to hide in the rounding"
    assert (synced.weights_match, stale.weights_match) == (True, False)
    engine.update_weights(model)
    assert check_parity(engine, model).weights_match


def test_float32_trainer_matches_its_bf16_engine(load):
    model = models.small()
    assert check_parity(load(model, dtype="bfloat16"), model).weights_match


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_packed_copy_that_was_not_refreshed_is_caught(load, monkeypatch, model_type):
    packs = matmuls.can_pack_weights(torch.device("cpu"), torch.float32)
    engine = load(models.small(model_type), share_weights=False, pack_weights=packs)
    trained = models.small(model_type, seed=1)
    monkeypatch.setattr(NativeBackend, "refresh", lambda self, adapter=None: self.flush_cache())
    engine.update_weights(trained)
    assert any("mlp" in name for name in check_parity(engine, trained).mismatched) == packs


def test_trainer_stays_in_training_mode_and_its_dropout_does_not_count(load):
    model = models.small(attention_dropout=0.5).train()
    model.model.norm.eval()
    modes, random_state = [module.training for module in model.modules()], torch.get_rng_state()
    assert check_parity(load(model), model).max_gap < oracle.TOLERANCE
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)


def test_diverged_trainer_has_an_infinite_gap(load):
    model = models.small()
    engine = load(model, share_weights=False)
    model.model.norm.weight.data[0] = torch.nan
    report = check_parity(engine, model)
    assert (report.max_gap, report.mismatched) == (math.inf, ("model.norm.weight",))


def test_tensor_that_only_one_side_has_is_a_mismatch(load):
    shallow, deep = models.small(num_hidden_layers=1), models.small()
    for ours, theirs in ((shallow, deep), (deep, shallow)):
        assert "model.layers.1.mlp.up_proj.weight" in check_parity(load(ours), theirs).mismatched


def test_backend_that_cannot_read_back_still_gives_the_gap(load, monkeypatch):
    model = models.small()
    engine = load(model)
    monkeypatch.setattr(engine.core.backend, "capabilities", engine.capabilities - {Capability.WEIGHT_READ_BACK})
    report = check_parity(engine, model)
    assert (report.weights_match, report.mismatched) == (None, None)
    assert report.max_gap < oracle.TOLERANCE


@given(st.sampled_from([torch.float32, torch.bfloat16]), st.integers(0, 1100 * 1000 * 2 - 1), st.integers(0, 7))
def test_fingerprint_changes_with_any_bit(dtype, byte, bit):
    tensor = torch.ones(1100, 1000, dtype=dtype)
    before = fingerprint(Weight("w", tensor), dtype)
    tensor.view(-1).view(torch.uint8)[byte] ^= 1 << bit
    assert fingerprint(Weight("w", tensor), dtype) != before


def test_fingerprint_follows_the_order_of_values_and_not_their_strides():
    square = torch.arange(16.0).view(4, 4)
    prints = [fingerprint(Weight("w", t), torch.float32) for t in (square, square.T.contiguous().T, square.T)]
    assert prints[0] == prints[1] != prints[2]

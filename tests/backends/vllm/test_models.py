"""Real vLLM on models whose tensors it lays out differently from transformers."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from infer_engines.weights.transfer import grouping
from swiftlite import Capability, RequestConfig, UnsupportedError, check_parity, load_engine
from tests.backends.vllm.checks import assert_follows
from tests.support import models, oracle, rope
from tests.support.engines import ids_of, probe, request, rollout

ARCHITECTURES = {
    "tied": partial(models.small, tie_word_embeddings=True),
    "qwen2": partial(models.small, "qwen2", head_dim=32, hidden_size=128),
    "qwen3_moe": partial(models.small, "qwen3_moe", moe_intermediate_size=32),
    "gpt2": partial(models.small, "gpt2", hidden_size=128, tie_word_embeddings=True),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_starts_from_a_live_module_and_reloads_in_many_buckets(start, monkeypatch, architecture):
    monkeypatch.setattr(grouping, "BUCKET_BYTES", 1)
    first, second, third = (ARCHITECTURES[architecture](seed=seed) for seed in range(3))
    engine = start(first)
    assert engine.weight_version == 0
    oracle.assert_matches(first, probe(engine))
    assert_follows(engine, second, third)
    assert check_parity(engine, third).weights_match is (Capability.WEIGHT_READ_BACK in engine.capabilities or None)


@pytest.mark.parametrize(("option", "variable"), [({"enable_fused_mc2": 1}, "0"), ({}, "1")])
def test_ascends_fused_experts_rule_out_updates(start, tmp_path, monkeypatch, option, variable):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FUSED_MC2", variable)
    model = models.small("qwen3_moe", moe_intermediate_size=32)
    with pytest.raises(UnsupportedError, match="enable_fused_mc2=0"):
        start(models.save(model, tmp_path), additional_config=option).update_weights(model)


def test_adapter_on_a_qkv_projection_that_the_checkpoint_has_fused(start):
    policy = models.with_lora(models.small("phi3"), target_modules=["qkv_proj"])
    engine = start(models.small("phi3"), enable_lora=True)
    engine.update_weights(policy, adapter="a")
    oracle.assert_matches(policy, probe(engine, "a"))


def test_dynamic_rotary_embedding_is_unscaled_within_the_context(start):
    model = models.small(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    oracle.assert_matches(model, probe(start(model)))


def test_longrope_has_its_short_factors_within_the_default_context(start):
    engine = start(model := rope.longrope(), max_model_len=None)
    assert engine.max_model_len == rope.LIMIT
    oracle.assert_matches(model, engine.infer([request(20)], rollout()))


@pytest.mark.parametrize("make", [rope.longrope, rope.dynamic])
def test_context_in_which_the_rotary_embedding_changes_is_refused(start, make):
    with pytest.raises(UnsupportedError, match=f"max_model_len above {rope.LIMIT}"):
        start(make(), max_model_len=rope.CONTEXT)


def test_peft_checkpoint_finds_its_base(start, checkpoint, tmp_path):
    policy = models.with_lora(AutoModelForCausalLM.from_pretrained(checkpoint), use_dora=True)
    policy.save_pretrained(tmp_path)
    oracle.assert_matches(policy, probe(start(str(tmp_path))))


def test_real_checkpoint_with_default_options_answers_as_the_native_engine_does():
    model = AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32)
    questions, greedy = ["What is 2 + 3?", "Name a colour."], RequestConfig(max_tokens=16)
    with load_engine(model) as native, load_engine(models.SMOL, "vllm", dtype="float32") as engine:
        assert ids_of(engine.infer(questions, greedy)) == ids_of(native.infer(questions, greedy))
        oracle.assert_matches(model, engine.infer(questions, rollout(n=2, temperature=0.7)), temperature=0.7)
        assert check_parity(engine, model).weights_match

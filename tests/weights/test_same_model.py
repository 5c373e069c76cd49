"""Tensors that fit are not enough: the engine must also be the model that they were trained in."""

import pytest
import torch

from swiftlite import AdapterRequest, WeightSyncError
from tests.support import models, oracle, rope
from tests.support.architectures import tiny_of
from tests.support.engines import probe, request, rollout


@pytest.mark.parametrize(
    "setting", [{"rope_parameters": {"rope_theta": 5e5}}, {"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}], ids=min
)
def test_setting_that_no_tensor_shows(load, setting):
    engine = load(models.small(), share_weights=False)
    with pytest.raises(WeightSyncError, match=f"{min(setting)} is .* for the trainer"):
        engine.update_weights(models.small(seed=1, **setting))
    with pytest.raises(WeightSyncError, match=min(setting)):
        engine.update_weights(models.with_lora(models.small(**setting)), adapter="a")
    oracle.assert_matches(models.small(), probe(engine))


@pytest.mark.parametrize(
    ("model_type", "name"), [("llama4_text", "attention_chunk_size"), ("deepseek_v32", "index_topk")]
)
def test_reach_of_attention_that_no_tensor_shows(load, model_type, name):
    engine = load(tiny_of(model_type), "transformers", share_weights=False)
    with pytest.raises(WeightSyncError, match=f"{name} is 8 for the trainer"):
        engine.update_weights(tiny_of(model_type, **{name: 8}))


def test_settings_of_training_alone_do_not_count(load):
    trainer = models.small(seed=1, use_cache=False, attention_dropout=0.1, pad_token_id=3)
    engine = load(models.small(), share_weights=False)
    engine.update_weights(trainer)
    oracle.assert_matches(trainer, probe(engine))


def test_adapter_from_a_trainer_with_resized_embeddings(load):
    base = models.small()
    base.resize_token_embeddings(1100, mean_resizing=False)
    with pytest.raises(WeightSyncError, match="vocab_size is 1100"):
        load(models.small(), share_weights=False).update_weights(models.with_lora(base), adapter="a")


def test_base_of_a_16_bit_trainer_is_compared_with_a_float32_engines(load):
    engine = load(models.small(), share_weights=False)
    engine.update_weights(models.with_lora(models.small().bfloat16()), adapter="a")
    with pytest.raises(WeightSyncError, match="another base"):
        engine.update_weights(models.with_lora(models.small(seed=1).bfloat16()), adapter="a")


def cast(model):
    """Its weights are those of any float32 model, and its rotary frequencies are rounded."""
    return model.bfloat16().float()


def long_probe(engine, adapter=None):
    return engine.infer([request(600)], rollout(max_tokens=4), adapter_request=adapter and AdapterRequest(adapter))


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("share", [True, False])
def test_rotary_frequencies_follow_the_trainers_both_ways(load, backend, share):
    start, rounded, exact = models.small(), cast(models.small()), models.small()
    exact.load_state_dict(rounded.state_dict())
    engine = load(start, backend, share_weights=share)
    long_probe(engine)
    for trainer, other in ((rounded, exact), (exact, rounded)):
        engine.update_weights(trainer)
        oracle.assert_matches(trainer, responses := long_probe(engine))
        oracle.assert_differs(other, responses)
    assert torch.equal(start.model.rotary_emb.inv_freq, exact.model.rotary_emb.inv_freq)


def test_update_from_a_folder_restores_the_configs_frequencies(load, reference, checkpoint):
    engine = load(cast(models.tiny()), share_weights=False)
    engine.update_weights(checkpoint)
    oracle.assert_matches(reference, long_probe(engine))


def test_named_adapter_alone_gets_its_trainers_rotary_frequencies(load):
    policy, exact = models.with_lora(cast(models.small())), models.small()
    exact.load_state_dict(cast(models.small()).state_dict())
    engine = load(exact, share_weights=False)
    engine.update_weights(policy, adapter="a")
    oracle.assert_matches(policy, long_probe(engine, "a"))
    oracle.assert_matches(exact, long_probe(engine))


@pytest.mark.parametrize("make", [rope.longrope, rope.dynamic])
def test_frequencies_that_a_long_input_has_left_behind_are_not_followed(load, make):
    engine, trainer = load(make(), share_weights=False), make()
    oracle.logits(trainer, models.random_ids(90), [0])
    engine.update_weights(trainer)
    oracle.assert_matches(make(), engine.infer([request(20)], rollout()))

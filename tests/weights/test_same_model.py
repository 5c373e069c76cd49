"""Tensors that fit are not enough: the engine must also be the model that they were trained in."""

import pytest

from swiftlite import WeightSyncError
from tests.support import models, oracle
from tests.support.engines import probe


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


def test_rounded_rotary_frequencies_warn_once(load, caplog):
    engine = load(models.small(), dtype="bfloat16")
    for _ in range(2):
        engine.update_weights(models.small().bfloat16())
    assert sum("rotary" in message for message in caplog.messages) == 1

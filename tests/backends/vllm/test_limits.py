"""What vLLM cannot do is refused by name, and its faults do not pass for answers."""

import gc
import weakref

import pytest

from swiftlite import EngineError, UnsupportedError, WeightSyncError, check_parity, load_engine
from tests.backends.vllm.target import OPTIONS
from tests.support import models, oracle
from tests.support.engines import PATIENCE, probe, request, rollout
from tests.support.programs import exit_with_an_engine_at_work


@pytest.fixture(scope="module")
def engine(checkpoint):
    with load_engine(checkpoint, "vllm", dtype="float32", enable_lora=True, max_lora_rank=8, **OPTIONS) as engine:
        yield engine


def core_of(engine):
    return engine.core.backend._driver._engine


REFUSED = {
    "temperature from 0.01 to 2": {"temperature": 0.001},
    "presence_penalty from -2 to 2": {"presence_penalty": 3, "logprobs": False},
    "min_p with top_p": {"min_p": 0.1, "top_p": 0.9, "logprobs": False},
    "raw_logprobs": {"temperature": 0.5, "logprobs_mode": "raw"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_setting_that_would_not_be_honoured(engine, cause):
    with pytest.raises(UnsupportedError, match=f"vllm.*{cause}"):
        engine.infer([request()], rollout(**REFUSED[cause]))


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("DoRA", {"use_dora": True}),
        ("max_lora_rank=8", {"r": 16}),
        ("trained whole", {"modules_to_save": ["norm"]}),
        ("these layers", {"target_modules": ["embed_tokens", "q_proj"]}),
    ],
)
def test_adapter_that_would_be_applied_in_part(engine, cause, options):
    with pytest.raises(UnsupportedError, match=f"vllm.*{cause}.*merge it"):
        engine.update_weights(models.with_lora(models.tiny(), **options), adapter="a")


def test_adapter_with_a_rank_and_scale_for_each_layer(engine):
    patterns = {"rank_pattern": {"k_proj": 2, "up_proj": 8}, "alpha_pattern": {"v_proj": 3}}
    policy = models.with_lora(models.tiny(), use_rslora=True, **patterns)
    engine.update_weights(policy, adapter="a")
    oracle.assert_matches(policy, probe(engine, "a"))


@pytest.mark.parametrize("model_type", ["gemma2", "phi3"])
def test_adapter_of_another_base_where_not_every_tensor_has_its_name(start, model_type):
    base, other = (models.small(model_type, seed, tie_word_embeddings=True) for seed in (0, 1))
    engine = start(base, enable_lora=True)
    with pytest.raises(WeightSyncError, match="another base"):
        engine.update_weights(models.with_lora(other), adapter="a")


def test_rounded_rotary_frequencies_cannot_be_followed(engine, reference):
    with pytest.raises(WeightSyncError, match=r"rotary frequencies.*dtype="):
        engine.update_weights(models.tiny(seed=1).bfloat16())
    oracle.assert_matches(reference, probe(engine))


def test_peft_model_in_16_bits_turns_lora_on_and_keeps_it_apart(start):
    policy = models.with_lora(models.small(), r=24, modules_to_save=["norm"])
    engine = start(policy, dtype="bfloat16")
    assert check_parity(engine, policy).weights_match
    trained = sum(parameter.nbytes for name, parameter in policy.named_parameters() if "lora_" in name)
    assert engine.update_weights(policy).bytes == trained
    responses = probe(engine)
    with policy.disable_adapter():
        unadapted = oracle.gaps(policy, responses).mean()
    assert oracle.gaps(policy, responses).mean() < unadapted / 10


def test_ascends_nz_format_rules_out_updates(start, checkpoint, reference):
    with pytest.raises(UnsupportedError, match="weight_nz_mode=0"):
        start(checkpoint, additional_config={"weight_nz_mode": 1}).update_weights(reference)


def test_missing_capability_says_how_to_get_it(start, checkpoint):
    with pytest.raises(UnsupportedError, match="enable_lora=True"):
        probe(start(checkpoint), "a")


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("stream_interval itself", {"stream_interval": 16}),
        ("reasoning_parser itself", {"reasoning_parser": "qwen3"}),
        ("revision", {"revision": "v2"}),
        ("share_weights", {"share_weights": True}),
    ],
)
def test_option_that_would_be_overridden(start, checkpoint, cause, options):
    with pytest.raises(UnsupportedError, match=cause):
        start(checkpoint, **options)


def test_bad_value_for_one_of_vllms_options(start, checkpoint):
    with pytest.raises(EngineError, match=r"(?s)vLLM could not start.*max_num_seqs"):
        start(checkpoint, max_num_seqs=0)


def test_cache_that_was_not_reset_fails_the_update(engine, reference, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(core_of(engine), "reset_prefix_cache", lambda **_: False)
        with pytest.raises(EngineError, match="prefix cache"):
            engine.update_weights(reference)
    with pytest.raises(WeightSyncError, match="complete"):
        probe(engine)
    engine.update_weights(reference)
    oracle.assert_matches(reference, probe(engine))


def test_tensor_that_vllm_drops_fails_the_update(engine, reference, monkeypatch):
    model = type(core_of(engine).model_executor.driver_worker.get_model())
    load_weights = model.load_weights

    def forgetful(self, weights):
        return load_weights(self, [(name, tensor) for name, tensor in weights if name != "model.norm.weight"])

    with monkeypatch.context() as patch:
        patch.setattr(model, "load_weights", forgetful)
        with pytest.raises(WeightSyncError, match=r"loaded none into model\.norm\.weight"):
            engine.update_weights(reference)
    engine.update_weights(reference)
    oracle.assert_matches(reference, probe(engine))


def test_after_a_crash_nothing_comes_from_its_cache(start, checkpoint, monkeypatch):
    engine = start(checkpoint)
    with monkeypatch.context() as patch:
        patch.setattr(core_of(engine).model_executor, "execute_model", lambda *_, **__: 1 / 0)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            probe(engine)
    with pytest.raises(EngineError, match="load a new engine"):
        probe(engine)


def test_two_engines_in_one_process_do_not_disturb_each_other(engine, start, checkpoint, reference, threads):
    other, trained = start(checkpoint), models.tiny(seed=1)
    answers = threads.submit(engine.infer, [request()], rollout(max_tokens=300))
    while not answers.done():
        other.update_weights(trained)
        oracle.assert_matches(trained, probe(other))
    oracle.assert_matches(reference, answers.result(PATIENCE))


def test_close_frees_the_model(start, checkpoint):
    gc.unfreeze()  # as in a user's process
    engine = start(checkpoint)
    probe(engine)
    weight = weakref.ref(next(core_of(engine).model_executor.driver_worker.get_model().parameters()))
    engine.close()
    gc.collect()
    assert weight() is None


def test_context_is_cut_to_the_cache_with_a_warning(start, checkpoint, caplog):
    engine = start(checkpoint, kv_cache_memory_bytes=1 << 19)
    [response] = engine.infer([request(400)], rollout(max_tokens=None))
    assert f"context of {response.usage.total_tokens} tokens" in caplog.text
    assert response.choices[0].finish_reason == "length"


def test_program_exits_cleanly_with_an_engine_still_at_work(checkpoint):
    finished = exit_with_an_engine_at_work(checkpoint, "vllm")
    assert (finished.returncode, finished.stdout) == (0, "")
    assert "Traceback" not in finished.stderr

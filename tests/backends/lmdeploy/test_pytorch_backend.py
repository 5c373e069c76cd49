"""What the conformance suite does not reach on the PyTorch engine. cpu_engine.py says what is faked."""

import asyncio
import gc
import weakref

import pytest
import torch

from infer_engines.backends.lmdeploy import requests
from swiftlite import EngineError, InvalidRequestError, RequestConfig, UnsupportedError, check_parity
from tests.backends.lmdeploy import cpu_engine
from tests.backends.lmdeploy.on_turbomind import copy_without
from tests.support import models, oracle
from tests.support.engines import ENDLESS, PATIENCE, assert_idle, ids_of, probe, request, rollout


def lmdeploy_of(engine):
    return engine.core.backend._driver._engine


def test_prefix_cache_is_used_and_never_outlives_its_weights(start_pytorch, checkpoint):
    engine = start_pytorch(checkpoint)

    def cached_tokens(model):
        [response] = engine.infer([request(200)], rollout())
        oracle.assert_matches(model, [response])
        return response.usage.cached_tokens

    for seed in (1, 2):
        trained = models.tiny(seed=seed)
        engine.update_weights(trained)
        assert [cached_tokens(trained), cached_tokens(trained)] == [0, 192]
    ids = request(200).token_ids
    expected = oracle.logprobs(trained, ids[:1], ids[1:]).tolist()
    assert engine.score([ids])[0] == pytest.approx(expected, abs=oracle.TOLERANCE)
    engine.flush_cache()
    assert cached_tokens(trained) == 0


def test_scores_aborts_long_prompts_and_preemption_together(start_pytorch, load, checkpoint, reference, threads):
    engine = start_pytorch(checkpoint, num_gpu_blocks=32, max_prefill_token_num=64, max_num_seqs=8)
    prompts = [request(length, seed=length) for length in (5, 40, 90, 150, 200, 30)]
    config = rollout(n=2, max_tokens=60, temperature=0.8, repetition_penalty=1.2)
    call = threads.submit(engine.infer, prompts, config)
    for length in (30, 100, 140):
        dropped = engine.stream(request(length), rollout(max_tokens=100))
        ids = models.random_ids(length, seed=1)
        expected = oracle.logprobs(reference, ids[:1], ids[1:]).tolist()
        assert engine.score([ids])[0] == pytest.approx(expected, abs=oracle.TOLERANCE)
        dropped.close()
    responses = call.result(PATIENCE)
    oracle.assert_matches(reference, responses, temperature=0.8)
    assert ids_of(responses) == ids_of(load(checkpoint).infer(prompts, config))  # the native backend's
    assert_idle(engine)


@pytest.mark.parametrize(("kind", "settings"), [("qwen2", {"tie_word_embeddings": True}), ("qwen3", {})])
def test_live_module_is_loaded_reloaded_and_woken(start_pytorch, kind, settings):
    first, second = (models.small(kind, seed, **settings) for seed in (1, 2))
    engine = start_pytorch(first)
    oracle.assert_matches(first, probe(engine))
    engine.sleep(2)
    agent = lmdeploy_of(engine).executor.model_agent
    assert agent.cache_engine is None
    assert all(parameter.is_meta for parameter in agent.patched_model.get_model().parameters())
    engine.update_weights(second)
    assert agent.cache_engine is None
    engine.wake_up()
    oracle.assert_matches(second, probe(engine))
    parity = check_parity(engine, second)
    assert (parity.weights_match, parity.max_gap < oracle.TOLERANCE) == (None, True)


def test_fused_experts_are_reloaded(start_pytorch):
    first, second = (models.small("qwen3_moe", seed) for seed in (1, 2))
    engine = start_pytorch(first)
    oracle.assert_matches(first, probe(engine))
    engine.update_weights(second)
    oracle.assert_matches(second, probe(engine))


def test_real_checkpoint_from_the_hub(start_pytorch):
    from transformers import AutoModelForCausalLM

    engine = start_pytorch(models.SMOL, max_model_len=128, max_num_seqs=1, cache_max_entry_count=0.5)
    [response] = engine.infer(["What is the capital of France?"], RequestConfig(max_tokens=20, logprobs=True))
    assert "Paris" in response.choices[0].message.content
    assert (response.choices[0].token_ids[-1], response.choices[0].finish_reason) == (models.EOS, "stop")
    oracle.assert_matches(AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32), [response])


def test_crash_reaches_every_waiter(start_pytorch, checkpoint):
    engine = start_pytorch(checkpoint)
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    lmdeploy_of(engine).executor.model_agent.get_logits = lambda hidden: 1 / 0
    with pytest.raises(EngineError, match=r"stopped.*ZeroDivisionError"):
        list(stream)
    for call in (probe, lambda engine: engine.score([[5, 6]]), lambda engine: engine.core.check_ready()):
        with pytest.raises(EngineError, match=r"stopped.*ZeroDivisionError"):
            call(engine)


def test_request_that_will_not_stop_is_an_error_and_not_a_hang(start_pytorch, checkpoint, reference, monkeypatch):
    engine = start_pytorch(checkpoint)
    monkeypatch.setattr(requests, "STOP_SECONDS", 0.2)
    monkeypatch.setattr(type(lmdeploy_of(engine).create_instance()), "async_cancel", lambda *_: asyncio.sleep(0))
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    with pytest.raises(EngineError, match="has not stopped"):
        engine.update_weights(reference, in_flight="abort")
    engine.close()


def test_nothing_is_kept_of_requests_or_after_closing(start_pytorch, checkpoint):
    thresholds = gc.get_threshold()
    engine = start_pytorch(checkpoint)
    engine.infer([request()] * 10, rollout(n=2))
    assert_idle(engine)
    gc.collect()
    assert not lmdeploy_of(engine).scheduler.sessions
    assert not lmdeploy_of(engine).req_manager.senders
    model = weakref.ref(lmdeploy_of(engine).executor.model_agent.patched_model.get_model())
    engine.close()
    assert model() is None
    assert gc.get_threshold() == thresholds


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"tp": 2}, UnsupportedError, 'lmdeploy.*tp.*engine="turbomind"'),
        ({"devices": [0]}, UnsupportedError, "lmdeploy.*devices"),
        ({"max_batch_size": 2}, UnsupportedError, "lmdeploy.*max_batch_size.*max_num_seqs"),
        ({"deterministic": True}, UnsupportedError, "lmdeploy backend does not support deterministic"),
        ({"draft_model": "self"}, UnsupportedError, "lmdeploy backend does not support draft_model"),
        ({"cache_block_seq_len": 64}, UnsupportedError, "lmdeploy.*'cache_block_seq_len'"),
        ({"cache_max_entry_count": 7}, InvalidRequestError, "cache_max_entry_count"),
        ({"num_gpu_blocks": 16, "max_model_len": 1000}, UnsupportedError, "lmdeploy.*holds only.*max_model_len"),
    ],
)
def test_option_is_refused_by_name(start_pytorch, checkpoint, options, kind, message):
    with pytest.raises(kind, match=message):
        start_pytorch(checkpoint, **options)


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}


@pytest.mark.parametrize(
    ("cause", "kind", "settings"),
    [
        ("tie_word_embeddings=False", "gemma", {}),
        ("tie_word_embeddings=True", "mistral", {"tie_word_embeddings": True}),
        ("hidden_act='gelu'", "llama", {"hidden_act": "gelu"}),
        ("qkv_bias=False", "qwen2_moe", {"qkv_bias": False}),
        ("hidden_activation='relu'", "gemma2", {"hidden_activation": "relu"}),
        ("above 32", "qwen2", {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1}),
        ("above 32", "gemma2", {"sliding_window": 32, "layer_types": ["full_attention", "sliding_attention"]}),
        ("max_model_len above 64", "llama", {"rope_parameters": LONGROPE}),
    ],
)
def test_model_that_it_would_compute_differently_is_refused(start_pytorch, cause, kind, settings):
    with pytest.raises(UnsupportedError, match=f"lmdeploy.*{cause}"):
        start_pytorch(models.small(kind, **settings), max_model_len=256)


def test_window_in_the_usual_layers_leaves_the_context(start_pytorch):
    model = models.small("gemma2", sliding_window=32, tie_word_embeddings=True)
    assert start_pytorch(model, max_model_len=256).max_model_len == 256


def test_checkpoint_must_have_every_tensor(start_pytorch, tmp_path):
    whole = models.save(experts := models.small("qwen3_moe"), tmp_path / "whole")
    oracle.assert_matches(experts, start_pytorch(whole).infer([request()], rollout()))
    with pytest.raises(InvalidRequestError, match=r"lacks 1 tensors, such as model\.norm\.weight"):
        start_pytorch(copy_without(whole, "model.norm.weight", tmp_path / "cut"))


def test_two_engines_each_see_their_own_step(start_pytorch, checkpoint, monkeypatch, threads):
    """CUDA's kernels and graphs read the step from a global."""
    from lmdeploy.pytorch.model_inputs import get_step_ctx_manager

    is_own, forward = [], cpu_engine._PagedAttention.forward

    def noting(attention, *tensors, attn_metadata, **options):
        is_own.append(get_step_ctx_manager().current_context().attn_metadata is attn_metadata)
        return forward(attention, *tensors, attn_metadata, **options)

    engines = [start_pytorch(checkpoint) for _ in range(2)]
    monkeypatch.setattr(cpu_engine._PagedAttention, "forward", noting)
    for call in [threads.submit(engine.infer, [request()], rollout(max_tokens=60)) for engine in engines]:
        call.result(PATIENCE)
    assert set(is_own) == {True}

"""Layers with a sliding window, or with chunks, give back the blocks that they have passed."""

import random
from dataclasses import replace

import pytest

from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE
from infer_engines.backends.native.window_blocks import PASSED
from swiftlite import EngineError, InferRequest, InvalidRequestError
from tests.support import models, oracle
from tests.support.architectures import tiny_of
from tests.support.engines import assert_idle, probe, request, rollout

LAYER_BYTES = BLOCK_SIZE * 2 * 2 * 32 * 4  # of a block: tokens, keys and values, heads, dimensions, bytes
MODELS = {
    "gemma3_text": {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    "mistral": {},
    "llama4_text": {"floor_scale": 32},  # its full layers are not paged
    "lfm3": {"layer_types": ["conv", "sliding_attention", "conv", "full_attention"]},
}


def tiny(model_type, seed=0):
    return tiny_of(model_type, seed, **MODELS[model_type])


def native_of(engine):
    return engine.core.backend.native


def assert_no_block_is_held(engine):
    assert_idle(engine)
    allocator = native_of(engine).scheduler.window.allocator
    assert allocator.available == allocator.num_blocks


@pytest.mark.parametrize(
    ("model_type", "kernels"), [("gemma3_text", False), ("mistral", True), ("llama4_text", True), ("lfm3", True)]
)
def test_random_run_of_requests_aborts_preemptions_updates_and_sleep(load, captured, model_type, kernels):
    rng, model = random.Random(model_type), tiny(model_type)
    limits = {"max_model_len": 192, "max_num_seqs": 6, "max_batch_tokens": 40}
    engine = load(model, tokenizer=models.smol_tokenizer(), share_weights=False, kernels=kernels, **limits)
    native = native_of(engine)
    # From the next wake-up on, the windows' pool is smaller than one context.
    few = replace(native.worker.budget.windows, enough=10).blocks_for
    native.worker.cache.window_blocks_for = native.scheduler.window._blocks_for = few
    captured.clear()
    texts, cached = [models.random_ids(100)], 0
    for number in range(6):
        if number % 4 == 0:
            engine.sleep()
            engine.wake_up()
        elif number == 2:
            engine.update_weights(model := tiny(model_type, seed=1))
        prompts = [[*text[: rng.choice([rng.randint(1, 100), 150])], number] for text in rng.choices(texts, k=3)]
        configs = [rollout(n=rng.randint(1, 3), max_tokens=rng.randint(1, 30), seed=rng.randrange(99)) for _ in prompts]
        aborted = engine.stream(InferRequest(token_ids=prompts[0], request_id="aborted"), rollout(n=2, max_tokens=30))
        next(aborted)
        finished = engine.infer_iter([InferRequest(token_ids=prompt) for prompt in prompts], configs)
        first = next(finished)
        engine.abort("aborted")
        responses = [first, *finished]
        list(aborted)
        oracle.assert_matches(model, responses)
        texts = [texts[0], *(each.prompt_token_ids + each.choices[0].token_ids for each in responses)]
        ids, start = texts[-1], rng.randrange(1, len(texts[-1]))
        expected = oracle.logprobs(model, ids[:start], ids[start:]).tolist()
        assert engine.score([ids], start=start)[0] == pytest.approx(expected, abs=oracle.TOLERANCE)
        cached += sum(each.usage.cached_tokens for each in responses)
    preemptions = engine.stats().preemptions  # so far they depend on when each request arrives
    oracle.assert_matches(model, engine.infer([request(70, seed=1)], rollout(n=6, max_tokens=30)))
    assert (engine.stats().preemptions > preemptions, cached > 0) == (True, True)
    assert any(graph.replays for graph in captured) == (model_type in ("mistral", "lfm3"))
    assert_no_block_is_held(engine)


@pytest.mark.parametrize(("model_type", "blocks", "full_layers"), [("gemma3_text", 64, 1), ("mistral", 24, 0)])
def test_long_sequence_needs_its_whole_length_only_in_the_full_layers(load, model_type, blocks, full_layers):
    """In all four layers, its 640 tokens would take 160 blocks."""
    options = {"kv_cache_bytes": blocks * LAYER_BYTES, "max_batch_tokens": 48}
    engine = load(model := tiny(model_type), max_model_len=640, **options)
    native, held = native_of(engine), []
    execute = native.worker.execute

    def counted(adapter, spans, step):
        if spans[0].start >= 600:
            held.append(sum(block != PASSED for block in spans[0].sequence.window_blocks))
        return execute(adapter, spans, step)

    native.worker.execute = counted
    oracle.assert_matches(model, engine.infer([request(600)], rollout(max_tokens=40)))
    assert set(held) == {3}
    layers = [layer[:-16] for layer in native.worker.cache.layers]  # without the spare block
    assert sum(layer.nbytes for layer in layers) <= blocks * LAYER_BYTES
    assert sum(len(layer) >= 640 for layer in layers) == full_layers
    with pytest.raises(InvalidRequestError, match="does not fit"):
        load(model, max_model_len=640, **options | {"kv_cache_bytes": 20 * LAYER_BYTES})


@pytest.mark.parametrize(("model_type", "next_turn"), [("gemma3_text", 112), ("lfm3", 119)])
def test_shared_prefix_and_earlier_turn_outlast_a_long_sequence(load, model_type, next_turn):
    limits = {"max_model_len": 1024, "max_num_seqs": 4, "max_batch_tokens": 32}
    engine = load(model := tiny(model_type), tokenizer=models.smol_tokenizer(), share_weights=False, **limits)

    def ask(prompt):
        [response] = engine.infer([InferRequest(token_ids=prompt)], rollout(max_tokens=10))
        oracle.assert_matches(model, [response])
        return prompt + response.choices[0].token_ids, response.usage.cached_tokens

    system = models.random_ids(50)
    ask(system + models.random_ids(60, seed=1))
    episode, _ = ask(system + models.random_ids(60, seed=2))  # which shows where they part
    assert native_of(engine).scheduler.window.allocator.num_blocks * BLOCK_SIZE < 700
    ask(models.random_ids(700, seed=3))
    assert [ask(prompt)[1] for prompt in (system + models.random_ids(60, seed=4), [*episode, 7])] == [48, next_turn]
    assert ask(models.random_ids(700, seed=3)[:300])[1] < 288  # the window before that is gone
    assert_no_block_is_held(engine)


def test_window_that_no_sequence_can_pass_takes_no_pool(load):
    engine = load(model := tiny("mistral"), max_model_len=24)
    oracle.assert_matches(model, engine.infer([request(10)], rollout(max_tokens=None)))
    assert native_of(engine).scheduler.window is None


def test_window_that_grows_after_the_load_is_refused(load):
    engine = load(model := tiny("mistral"))
    probe(engine)
    model.config.sliding_window = 100
    with pytest.raises(EngineError, match="has changed since the engine was loaded"):
        probe(engine)

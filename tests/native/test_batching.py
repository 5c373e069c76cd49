"""Batching, paging and caching on a real model: they change the cost of an answer, and never the answer."""

import random
import re

import pytest

from swiftlite import InferRequest, InvalidRequestError, UnsupportedError
from tests.support import models, oracle
from tests.support.engines import ENDLESS, assert_idle, ids_of, request, rollout

BLOCK_BYTES = 16 * 2 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, heads, dimensions, bytes


@pytest.fixture(scope="module")
def model():
    return models.tiny(vocab_size=1024)


@pytest.mark.parametrize("seed", range(4))
def test_preemptions_and_aborts_change_no_token(load, model, seed):
    rng = random.Random(seed)
    stem = models.random_ids(60)
    requests = [InferRequest(token_ids=stem[: rng.randint(1, 60)], request_id=str(n)) for n in range(10)]
    configs = [rollout(n=rng.randint(1, 4), max_tokens=rng.randint(10, 40), seed=n) for n in range(10)]
    roomy = load(model).infer(requests, configs)
    oracle.assert_matches(model, roomy)

    engine = load(model, kv_cache_bytes=12 * BLOCK_BYTES, max_model_len=100, max_batch_tokens=rng.choice([7, 64]))
    streams = [engine.stream(*pair) for pair in zip(requests, configs, strict=True)]
    aborted = set(rng.sample(range(10), 3))
    for number, (stream, expected) in enumerate(zip(streams, roomy, strict=True)):
        parts = next(stream).choices
        if number in aborted:
            engine.abort(str(number))
        parts += [part for chunk in stream for part in chunk.choices]
        for choice in expected.choices:
            mine = [part for part in parts if part.index == choice.index]
            logprobs = [logprob for part in mine for logprob in part.token_logprobs]
            kept = len(logprobs) if number in aborted else None
            assert [token_id for part in mine for token_id in part.token_ids] == choice.token_ids[:kept]
            assert logprobs == pytest.approx(choice.token_logprobs[:kept], abs=oracle.TOLERANCE)
    assert engine.stats().preemptions > 0
    assert_idle(engine)


def test_newcomer_joins_a_running_batch(load, model):
    engine = load(model)
    long = engine.stream(request(), ENDLESS)
    next(long)
    oracle.assert_matches(model, engine.infer([request(seed=1)], rollout()))
    assert engine.stats().running == 1


def test_prefill_is_chunked_and_shared(load):
    model, widths = models.tiny(vocab_size=1024), []
    engine = load(model, max_batch_tokens=40)
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].numel()))
    engine.infer([request(100)] * 3, rollout(n=4, max_tokens=2))
    assert widths == [40, 40, 20, 12]


def test_prefix_is_reused_until_it_is_flushed(load, model):
    engine = load(model, share_weights=False)

    def cached(length):
        [response] = engine.infer([request(length)], rollout())
        oracle.assert_matches(model, [response])
        return response.usage.cached_tokens

    assert [cached(70), cached(70), cached(48), cached(90)] == [0, 64, 32, 64]
    engine.flush_cache()
    assert cached(70) == 0


def test_more_samples_than_the_batch_holds(load, model):
    narrow, wide = (load(model, max_num_seqs=limit).infer([request()], rollout(n=7)) for limit in (3, 7))
    assert ids_of(narrow) == ids_of(wide)


def test_cache_keeps_to_its_budget_and_bounds_the_context(load, model, caplog):
    engine = load(model, kv_cache_bytes=3 * BLOCK_BYTES + 100)
    assert engine.stats().kv_blocks_total == 3
    assert "context is cut" in caplog.text
    responses = engine.infer([request(20), request(47)], rollout(n=2, max_tokens=None))
    assert [len(choice.token_ids) for response in responses for choice in response.choices] == [28, 28, 1, 1]
    oracle.assert_matches(model, responses)
    with pytest.raises(InvalidRequestError, match="raise kv_cache_bytes"):
        load(model, kv_cache_bytes=3 * BLOCK_BYTES, max_model_len=49)


def test_step_has_a_token_for_each_of_max_num_seqs(load):
    model, rows = models.small(), []
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: rows.append(logits.shape[1]))
    load(model, max_num_seqs=1100, kernels=False).infer([request(2)], rollout(n=1100, max_tokens=2))
    assert rows[-1] == 1100


def test_graphs_without_kernels_are_refused(load, model):
    with pytest.raises(UnsupportedError, match="graphs=True: they need the attention kernel"):
        load(model, graphs=True, kernels=False)


def test_shared_weights_are_never_packed(load, model):
    with pytest.raises(UnsupportedError, match="pack_weights"):
        load(model, pack_weights=True)


def test_preempted_sample_keeps_its_place_in_its_constraint(load, model):
    pytest.importorskip("llguidance")
    requests = [InferRequest(token_ids=models.random_ids(40))]
    config = rollout(n=6, max_tokens=50, regex=r"(\d[a-c]){20}")
    tight = load(model, kv_cache_bytes=12 * BLOCK_BYTES, max_model_len=100)  # the answers need 20 blocks
    [choices, roomy] = (engine.infer(requests, config)[0].choices for engine in (tight, load(model)))
    assert [choice.text for choice in choices] == [choice.text for choice in roomy]
    assert all(re.fullmatch(config.regex, choice.text) for choice in choices)

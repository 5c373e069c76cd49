"""Real generation while the KV cache changes its size. Only the free memory is a stub."""

import pytest
import torch

from infer_engines.backends.native.attention.kv_cache import KVCache
from swiftlite import AdapterRequest, EngineError, RequestConfig
from tests.support import models, oracle
from tests.support.engines import assert_idle, probe, request, rollout
from tests.support.memory import stub_memory
from tests.support.training import train_step

BLOCK_BYTES = 16 * 2 * 2 * 2 * models.HEAD_DIM * 4
CONTEXT = 128
REQUESTS = [request(60 + seed, seed) for seed in range(6)]


def room_for(blocks):
    """With so little, a wake-up takes half."""
    return 2 * blocks * BLOCK_BYTES


@pytest.fixture
def parallel_kernels():
    """One thread will do here."""


@pytest.fixture
def memory(monkeypatch):
    return stub_memory(monkeypatch, room_for(40))


def blocks_of(engine):
    return engine.stats().kv_blocks_total


def woken(engine):
    engine.sleep()
    engine.wake_up()
    return engine


@pytest.mark.parametrize("shared", [True, False])
def test_each_wake_up_takes_what_is_free(start, captured, memory, shared):
    model = models.small()
    engine = start(model, share_weights=shared, max_model_len=CONTEXT)
    assert blocks_of(engine) == 8
    for blocks, preempts in [(60, False), (8, True), (70, False)]:
        engine.sleep()
        train_step(model)
        engine.update_weights(model)
        memory.free, before = room_for(blocks), engine.stats().preemptions
        engine.wake_up()
        responses = engine.infer(REQUESTS, rollout(n=2, max_tokens=24))
        assert (blocks_of(engine), engine.max_model_len) == (blocks, CONTEXT)
        assert (engine.stats().preemptions > before) == preempts
        assert_idle(engine)
        oracle.assert_matches(model, responses)
    assert not shared or captured[0].replays == 2 * 23, "the first cache's graph of 12 did not serve the last"


def test_adapters_graphs_follow_the_cache(start, captured, memory):
    engine, tuned = start(models.small(), max_model_len=CONTEXT), models.with_lora(models.small())
    engine.update_weights(tuned, adapter="tuned")
    for blocks in (12, 60):
        memory.free = room_for(blocks)
        responses = woken(engine).infer(REQUESTS[:2], rollout(), adapter_request=AdapterRequest("tuned"))
        assert blocks_of(engine) == blocks
        oracle.assert_matches(tuned, responses)
    assert [graph.replays for graph in captured] == [14]


def test_wake_up_with_no_room_for_a_context_leaves_it_asleep(load, memory):
    engine = load(model := models.small(), max_model_len=CONTEXT, share_weights=False)
    engine.sleep()
    memory.free = room_for(7)
    with pytest.raises(EngineError, match=r"stays asleep.*112 tokens, and its context is 128.*max_model_len"):
        engine.wake_up()
    with pytest.raises(EngineError, match="asleep: call wake_up"):
        probe(engine)
    memory.free = room_for(8)
    engine.wake_up()
    oracle.assert_matches(model, engine.infer([request(CONTEXT - 8)], rollout()))


def test_discarded_weights_are_left_room(load, memory):
    engine = load(model := models.small(), max_model_len=CONTEXT, share_weights=False)
    engine.sleep(level=2)
    memory.free = room_for(30) + sum(parameter.nbytes for parameter in model.parameters())
    engine.wake_up()
    engine.update_weights(model)
    assert blocks_of(engine) == 30
    oracle.assert_matches(model, probe(engine))


def test_memory_that_torch_cannot_allocate_after_all(load, memory, monkeypatch):
    def allocate(cache, allocate=KVCache.allocate):
        if cache.num_blocks > limit:
            raise torch.OutOfMemoryError
        allocate(cache)

    engine, limit = load(model := models.small(), max_model_len=CONTEXT), 7
    monkeypatch.setattr(KVCache, "allocate", allocate)
    with pytest.raises(EngineError, match="stays asleep, because cpu is out of memory"):
        woken(engine)
    limit = 25
    engine.wake_up()
    assert blocks_of(engine) == 22
    oracle.assert_matches(model, engine.infer(REQUESTS, rollout()))


def test_request_that_outgrows_an_awake_engines_cache_fails_alone(load, memory):
    memory.free, memory.allocated = room_for(8), 2**30  # the optimiser has its state
    engine = load(model := models.small(), max_model_len=CONTEXT)
    assert (blocks_of(engine), engine.max_model_len) == (4, CONTEXT)
    requests = [request(65), request(60), request(57)]
    *failures, response = engine.infer(requests, rollout(), return_exceptions=True)
    assert all("more than the 64 tokens" in str(failure) for failure in failures)
    assert_idle(engine)
    oracle.assert_matches(model, [response, *woken(engine).infer(requests, rollout())])


def test_cpu_takes_a_quarter_and_at_least_a_context(load, monkeypatch):
    memory = stub_memory(monkeypatch, 4 * 20 * BLOCK_BYTES, accelerator=False)
    engine = load(models.small(), max_model_len=CONTEXT)
    assert blocks_of(engine) == 20
    for quarter, blocks in [(50, 50), (5, 8)]:
        memory.free = 4 * quarter * BLOCK_BYTES
        assert blocks_of(woken(engine)) == blocks


def test_generate_gets_room_for_its_own_cache(load, memory):
    engine = woken(load(models.small(), max_model_len=CONTEXT))
    assert blocks_of(engine) == 40
    engine.infer([request()], RequestConfig(num_beams=2, max_tokens=2, temperature=0))
    assert blocks_of(engine) == 8

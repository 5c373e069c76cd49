"""The patch for n > 1, on the real engines of vLLM 0.7.3. Only its native kernels are ours."""

import asyncio
import gc
import weakref

import pytest
from vllm import AsyncEngineArgs, AsyncLLMEngine, EngineArgs, LLMEngine, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.sampling_params import RequestOutputKind

import patches
from tests.support.engines import PATIENCE
from tests.support.models import random_ids

PATCH = "vllm-parallel-samples"
PROMPT = {"prompt_token_ids": random_ids(20)}
SETTINGS = {"dtype": "float32", "num_gpu_blocks_override": 256, "max_num_seqs": 6, "disable_log_stats": True}

both_ways = pytest.mark.parametrize("is_patched", [False, True], indirect=True)


@pytest.fixture
def is_patched(request):
    patches.revert(PATCH)  # loading our backend leaves it on
    with patches.applied(*[PATCH] * request.param):
        yield request.param


@pytest.fixture
def engine(checkpoint):
    yield LLMEngine.from_engine_args(EngineArgs(checkpoint, **SETTINGS))
    cleanup_dist_env_and_memory()


def samples(n, **fields):
    return SamplingParams(n=n, **{"max_tokens": 6, "seed": 0, "ignore_eos": True} | fields)


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def used_blocks(engine):
    return engine.cache_config.num_gpu_blocks - engine.scheduler[0].block_manager.get_num_free_gpu_blocks()


@both_ways
@pytest.mark.parametrize("kind", RequestOutputKind)
def test_finished_requests_are_freed(engine, is_patched, kind):
    for request_id in "abc":
        engine.add_request(request_id, PROMPT, samples(4, output_kind=kind))
    groups = weakref.WeakValueDictionary({group.group_id: group for group in engine.seq_id_to_seq_group.values()})
    drain(engine)
    gc.collect()
    assert (len(engine.seq_id_to_seq_group), len(groups)) == ((0, 0) if is_patched else (12, 3))


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_the_outputs_are_the_same_when_samples_end_at_different_steps(engine, kind):
    def answers(**fields):
        engine.add_request("a", PROMPT, samples(4, **fields))
        return [
            (output.request_id, output.finished, [list(sample.token_ids) for sample in output.outputs])
            for output in drain(engine)
        ]

    patches.revert(PATCH)
    *_, (_, _, whole) = answers()
    ragged = {"stop_token_ids": [whole[0][1], whole[2][3]], "output_kind": kind}
    assert [len(sample) for sample in answers(stop_token_ids=ragged["stop_token_ids"])[-1][2]] == [2, 6, 4, 6]
    expected = answers(**ragged)
    with patches.applied(PATCH):
        assert answers(**ragged) == expected


@both_ways
@pytest.mark.parametrize("named", [str, lambda name: [name], lambda name: iter([name])], ids=["str", "list", "iter"])
def test_an_abort_reaches_running_and_waiting_children(engine, is_patched, named):
    engine.add_request("single", PROMPT, samples(1))
    engine.add_request("1", PROMPT, samples(8))
    engine.add_request("10", PROMPT, samples(2))
    engine.step()
    engine.abort_request(named("1"))
    engine.abort_request(named("single"))
    assert engine.get_num_unfinished_requests() == (2 if is_patched else 10)
    assert (used_blocks(engine) == 0) == is_patched
    assert {output.request_id for output in drain(engine)} == ({"10"} if is_patched else {"1", "10"})
    assert bool(engine.seq_id_to_seq_group) != is_patched


@pytest.mark.parametrize("is_patched", [True], indirect=True)
def test_an_abort_after_some_children_have_finished(engine, is_patched):
    engine.add_request("a", PROMPT, samples(8, max_tokens=2))
    while engine.get_num_unfinished_requests() == 8:
        engine.step()
    engine.abort_request("a")
    engine.abort_request("a")
    assert (engine.get_num_unfinished_requests(), used_blocks(engine), engine.seq_id_to_seq_group) == (0, 0, {})


@both_ways
def test_an_abort_on_the_async_engine(checkpoint, is_patched):
    async def wait_until(condition):
        while not condition():
            await asyncio.sleep(0.005)

    async def left_after_an_abort():
        server = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(checkpoint, disable_log_requests=True, **SETTINGS))
        try:
            await server.add_request("a", PROMPT, samples(4, max_tokens=4000))
            await wait_until(server.engine.has_unfinished_requests)
            await server.abort("a")
            async for _ in server.generate(PROMPT, samples(1), "later"):
                pass
            return server.engine.get_num_unfinished_requests()
        finally:
            server.shutdown_background_loop()

    try:
        assert asyncio.run(asyncio.wait_for(left_after_an_abort(), PATIENCE)) == (0 if is_patched else 4)
    finally:
        cleanup_dist_env_and_memory()

"""Measures a decode step as a caller sees it: the time that an answer takes for each further token."""

import statistics
import time

import pytest

from tests.gpu.monitor import measured
from tests.gpu.support import ONE_STEP, cache_bytes, generate, qwen3, sized
from tests.gpu.target import FAST
from tests.support.engines import request, rollout

STEPS = sized(32, 4)
ROUNDS = 3


@pytest.mark.parametrize(
    ("size", "sequences", "context", "graphs"),
    [
        ("0.6B", 256, 2000, True),
        ("0.6B", 4, 16000, True),
        ("8B", 128, 2000, True),  # with two copies of the weights, this takes 73 GB
        ("8B", 4, 16000, True),
        *(("0.6B", sequences, 500, graphs) for sequences in (1, 256) for graphs in (True, False)),
    ],
)
def test_step_latency(load, size, sequences, context, graphs):
    model, context = qwen3(size), sized(context, context // 20)
    room = context // 16 * 16 + 128  # in whole blocks, and so ample that no prompt leaves the prefix cache
    options = {"max_num_seqs": sequences, "max_model_len": room, "kv_cache_bytes": cache_bytes(model, sequences * room)}
    # An engine that shares its weights forgets its prefixes between calls.
    engine = load(model, share_weights=False, max_batch_tokens=ONE_STEP, **FAST | options | {"graphs": graphs})
    requests = [request(context, seed) for seed in range(sequences)]

    def seconds_for(steps):
        started = time.perf_counter()
        responses, replays = generate(engine, requests, rollout(max_tokens=steps + 1))
        seconds = time.perf_counter() - started
        assert sum(response.usage.completion_tokens for response in responses) == sequences * (steps + 1)
        if steps:
            assert min(response.usage.cached_tokens for response in responses) >= context - 16
            assert replays == (steps if graphs else 0)
        return seconds

    engine.infer([request(context, seed=sequences)], rollout(max_tokens=2))  # compiles and loads the kernels
    engine.flush_cache()
    prefill_seconds = seconds_for(0)
    seconds_for(1)
    step_seconds = statistics.median((seconds_for(1 + STEPS) - seconds_for(1)) / STEPS for _ in range(ROUNDS))
    measured(
        f"Qwen3-{size}, {sequences} sequences of {context} tokens, graphs={graphs}",
        step_ms=1000 * step_seconds,
        prefill_tokens_per_s=sequences * context / prefill_seconds,
    )

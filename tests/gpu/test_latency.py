"""Measures a decode step as a caller sees it: the time that an answer takes for each further token.

Its limit is the time to read the weights and the KV cache once, at the bandwidth measured here.
"""

import statistics
import time

import pytest
import torch

from tests.gpu.monitor import DEVICE, measured
from tests.gpu.support import ONE_STEP, cache_bytes, generate, qwen3, sized
from tests.gpu.target import FAST
from tests.support.benchmarks import benchmark
from tests.support.engines import request, rollout

STEPS = sized(32, 4)
ROUNDS = 3
GOAL = {"8B": {"goal_at_most": 1.25}}  # times the limit


@pytest.fixture(scope="module")
def machine():
    machine = benchmark("limit").Machine.measure(DEVICE, "bfloat16", scale=sized(1, 1 / 64))
    torch.cuda.empty_cache()
    measured("the machine in bfloat16", read_gb_per_s=machine.bytes / 1e9, matmul_tflop_per_s=machine.flops / 1e12)
    return machine


@pytest.mark.parametrize(
    ("size", "sequences", "context", "graphs"),
    [
        ("8B", 128, 2000, True),  # with two copies of the weights, this takes 73 GB
        ("8B", 4, 16000, True),
        ("0.6B", 256, 2000, True),
        ("0.6B", 4, 16000, True),
        *(("0.6B", sequences, 500, graphs) for sequences in (1, 256) for graphs in (True, False)),
    ],
)
def test_step_latency(load, machine, size, sequences, context, graphs):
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
    contexts = [context + STEPS // 2] * sequences
    step = benchmark("limit").Model(model.config, "bfloat16").step(contexts, sequences, cached=sum(contexts))
    limit_seconds = step.bytes / machine.bytes
    measured(
        f"Qwen3-{size}, {sequences} sequences of {context} tokens, graphs={graphs}",
        step_ms=1000 * step_seconds,
        limit_ms=1000 * limit_seconds,
        times_the_limit=step_seconds / limit_seconds,
        **GOAL.get(size, {}),
        prefill_tokens_per_s=sequences * context / prefill_seconds,
    )

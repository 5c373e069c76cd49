"""Measures `deterministic=True` and `draft_model="self"`, each against the same engine without it."""

import time

import pytest

from tests.gpu.monitor import measured
from tests.gpu.support import cache_bytes, qwen3, sized
from tests.gpu.target import FAST
from tests.support.engines import request, rollout

PROMPT, TOKENS = sized((200, 256), (20, 8))
SAMPLES = 8


def rates_of(load, model, workloads, **options):
    """Tokens a second and the share of accepted drafts, for each workload."""
    room = {"max_model_len": 512, "kv_cache_bytes": cache_bytes(model, 256 * 512)}
    engine, rates = load(model, **FAST | room | options), {}
    for name, (samples, lengths) in workloads.items():
        requests = [request(PROMPT, seed) for seed in range(len(lengths))]
        configs = [rollout(n=samples, max_tokens=length) for length in lengths]
        engine.infer(requests, configs, use_tqdm=False)  # compiles kernels and captures graphs
        before, started = engine.stats(), time.perf_counter()
        responses = engine.infer(requests, configs, use_tqdm=False)
        seconds, after = time.perf_counter() - started, engine.stats()
        tokens = sum(each.usage.completion_tokens for each in responses)
        assert tokens == samples * sum(lengths)
        rates[name] = {"tokens_per_s": tokens / seconds}
        if drafted := after.draft_tokens - before.draft_tokens:
            rates[name]["acceptance_rate"] = (after.accepted_tokens - before.accepted_tokens) / drafted
    engine.close()
    return rates


GROUPS = sized(32, 2)
# The samples of each prompt, and their length for each prompt.
ONE_STREAM = {"one stream": (1, [TOKENS])}
FULL_BATCH = {"a full batch": (SAMPLES, [TOKENS // 2] * GROUPS)}
LONG_TAIL = {"a long tail": (SAMPLES, [TOKENS] + [TOKENS // 8] * (GROUPS - 1))}


@pytest.mark.parametrize(
    ("size", "option", "workloads", "goal"),
    [
        ("0.6B", {"deterministic": True}, ONE_STREAM | FULL_BATCH, 0.8),
        ("8B", {"deterministic": True}, ONE_STREAM | FULL_BATCH, 0.8),
        ("8B", {"draft_model": "self"}, ONE_STREAM | LONG_TAIL | FULL_BATCH, 0.97),
    ][sized(0, 1) :],
)
def test_speed(load, size, option, workloads, goal):
    model = qwen3(size)
    plain, ours = rates_of(load, model, workloads), rates_of(load, model, workloads, **option)
    for name, figures in ours.items():
        ratio = figures["tokens_per_s"] / plain[name]["tokens_per_s"]
        goals = {"goal_at_least": goal} if name in FULL_BATCH else {}
        measured(f"Qwen3-{size} with {option}, {name}", **figures, times_the_default=ratio, **goals)

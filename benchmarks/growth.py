"""The native engine's costs with ten times the requests, ten times the length, and a quarter of the cache."""

import argparse
import time
from collections import Counter

import workloads
from contenders import run_on
from processes import apart
from rollout import peak_gb
from transformers.utils.logging import disable_progress_bar
from workloads import Workload

from infer_engines.backends.native.scheduler import Step
from swiftlite import load_engine

REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS = 32, 32, 48


def measure(model: str, workload: Workload, cache_bytes: int | None) -> dict[str, float]:
    disable_progress_bar()
    longest = max(map(len, workload.prompts)) + max(workload.lengths)
    engine = load_engine(model, device="cpu", dtype="float32", max_model_len=longest, kv_cache_bytes=cache_bytes)
    totals: Counter[str] = Counter()

    def counted() -> Step:
        step, cache = schedule(), native.worker.cache
        block_bytes = sum(layer.nbytes for layer in cache.layers) // (cache.num_blocks + 1)
        totals["cache"] = max(totals["cache"], native.stats().kv_blocks_used * block_bytes)
        totals["computed"] += step.tokens
        return step

    native = engine.core.backend.native
    schedule, native.scheduler.schedule = native.scheduler.schedule, counted
    started = time.perf_counter()
    tokens = run_on(engine, workload)
    seconds = time.perf_counter() - started
    return {
        "tokens/s": tokens / seconds,
        "computed tokens": totals["computed"],
        "preemptions": engine.stats().preemptions,
        "peak cache MB": totals["cache"] / 1e6,
        "peak process MB": 1e3 * peak_gb(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    model = parser.parse_args().model

    def even(requests: int, length: int) -> Workload:
        return Workload([workloads.random_ids(PROMPT_TOKENS, seed) for seed in range(requests)], [length] * requests)

    def report(name: str, workload: Workload, *, also_squeezed: bool = False) -> None:
        found = apart(measure, model, workload, None)
        print(f"{name}: {', '.join(f'{value:.0f} {unit}' for unit, value in found.items())}", flush=True)
        if also_squeezed:
            budget = found["peak cache MB"] / 4
            found = apart(measure, model, workload, int(budget * 1e6))
            print(f"  in {budget:.0f} MB: {', '.join(f'{value:.0f} {unit}' for unit, value in found.items())}")

    report(f"{REQUESTS} requests of {ANSWER_TOKENS} tokens", even(REQUESTS, ANSWER_TOKENS))
    report("ten times the requests", even(10 * REQUESTS, ANSWER_TOKENS))
    report("ten times the length", even(REQUESTS, 10 * ANSWER_TOKENS), also_squeezed=True)
    report("the rollout", workloads.rollout(model, workloads.PROBLEMS), also_squeezed=True)


if __name__ == "__main__":
    main()

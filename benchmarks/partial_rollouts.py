"""Trained tokens a second of `rollout.stream_batches` against `rollout.generate`, with long-tailed lengths.

    python benchmarks/partial_rollouts.py

Each sample's length is set in advance. A group that starts again either draws new lengths, as if they were chance, or
keeps its own, as if the prompt decided them. The time covers sampling, batching and a weight update after each batch.
It leaves out the trainer's own passes. The engine shares the model's weights, so it pauses at each batch.
"""

import argparse
import asyncio
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from transformers import AutoModelForCausalLM
from workloads import MODEL, SAMPLES, random_ids

from swiftlite import InferEngine, InferRequest, InferResponse, RequestConfig, load_engine, rollout

Lengths = dict[tuple[int, ...], list[int]]  # of the samples that follow these ids


class FixedLengths:
    """An engine that gives each sample its own length, and so its own request."""

    def __init__(self, engine: InferEngine, lengths: Lengths, redraws: bool) -> None:
        self._engine, self._lengths, self._redraws = engine, dict(lengths), redraws
        self._all = [length for group in lengths.values() for length in group]
        self._left: Lengths = defaultdict(list)  # of aborted samples
        self.sampled = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def infer(self, requests: Sequence[InferRequest], config: RequestConfig, **options: Any) -> list[InferResponse]:
        async def answer_all() -> list[InferResponse]:
            named = [replace(request, request_id=str(at)) for at, request in enumerate(requests)]
            return await asyncio.gather(*(self.infer_async(request, config) for request in named))

        return asyncio.run(answer_all())

    async def infer_async(self, request: InferRequest, config: RequestConfig, **options: Any) -> InferResponse:
        ids = tuple(request.token_ids or ())
        lengths = self._lengths[ids] if config.n > 1 else [self._left[ids].pop()]
        if config.n > 1 and self._redraws:  # for its next start
            self._lengths[ids] = random.Random(repr(lengths)).sample(self._all, SAMPLES)
        calls = [
            self._engine.infer_async(
                replace(request, request_id=f"{request.request_id}/{at}"), replace(config, n=1, max_tokens=length)
            )
            for at, length in enumerate(lengths)
        ]
        responses = await asyncio.gather(*calls)
        choices = [response.choices[0] for response in responses]
        for choice, length in zip(choices, lengths, strict=True):
            self.sampled += len(choice.token_ids)
            if choice.finish_reason == "abort":
                self._left[(*ids, *choice.token_ids)].append(length - len(choice.token_ids))
        return replace(responses[0], choices=choices)

    def abort(self, request_id: str) -> None:
        for at in range(SAMPLES):
            self._engine.abort(f"{request_id}/{at}")


def long_tailed(prompts: int, median: int, longest: int, seed: int) -> Lengths:
    """A log-normal's quantiles, with the spread of `workloads.long_tail`, and cut off as `max_tokens` would."""
    count, spread = prompts * SAMPLES, 1.28
    normal = statistics.NormalDist(sigma=spread)
    lengths = [median * math.exp(normal.inv_cdf((rank + 0.5) / count)) for rank in range(count)]
    random.Random(seed).shuffle(lengths)
    cut = [min(max(round(length), 1), longest) for length in lengths]
    return {tuple(random_ids(16, at)): cut[at * SAMPLES : (at + 1) * SAMPLES] for at in range(prompts)}


def in_lockstep(engine: Any, prompts: list[InferRequest], config: RequestConfig, groups: int) -> Iterator[Any]:
    for start in range(0, len(prompts), groups):
        yield rollout.generate(engine, prompts[start : start + groups], config)


def streamed(engine: Any, prompts: list[InferRequest], config: RequestConfig, groups: int) -> Iterable[Any]:
    return rollout.stream_batches(engine, prompts, config, groups=groups, max_staleness=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batches", type=int, default=10)
    parser.add_argument("--groups", type=int, default=4, help=f"in a batch, each of {SAMPLES} samples")
    parser.add_argument("--median", type=int, default=12, help="tokens in an answer")
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument("--seed", type=int, default=0, help="of the order of the lengths")
    arguments = parser.parse_args()

    lengths = long_tailed(arguments.batches * arguments.groups, arguments.median, arguments.longest, arguments.seed)
    prompts = [InferRequest(token_ids=ids) for ids in lengths]
    config = RequestConfig.for_rollout(n=SAMPLES, max_tokens=arguments.longest, ignore_eos=True)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    contenders = {
        "generate": (in_lockstep, False),
        "stream_batches, new lengths": (streamed, True),
        "stream_batches, same lengths": (streamed, False),
    }
    rates = []
    with load_engine(model, share_weights=True) as engine:
        rollout.generate(engine, prompts[: arguments.groups], replace(config, max_tokens=4))  # warms up
        print("contender                    trained  sampled  passes  seconds  CPU seconds  trained tokens/s  gain")
        for name, (contender, redraws) in contenders.items():
            fixed, trained, passes = FixedLengths(engine, lengths, redraws), 0, engine.stats().forward_passes
            started, cpu_started = time.perf_counter(), time.process_time()
            for batch in contender(fixed, prompts, config, arguments.groups):
                trained += int(batch.completion_mask.sum())
                engine.update_weights(model)
            seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
            assert redraws or trained == sum(map(sum, lengths.values()))
            rates.append(trained / seconds)
            print(
                f"{name:28} {trained:7}  {fixed.sampled:7}  {engine.stats().forward_passes - passes:6}  "
                f"{seconds:7.1f}  {cpu_seconds:11.1f}  {rates[-1]:16.1f}  {rates[-1] / rates[0]:4.2f}"
            )


if __name__ == "__main__":
    main()

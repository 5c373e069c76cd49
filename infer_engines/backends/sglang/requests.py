"""Our jobs as SGLang's requests, and its outputs as ours."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from infer_engines.backends.base import Failure, GenerateJob, Job, Output, ScoreJob
from infer_engines.backends.external import outputs
from infer_engines.backends.sglang.driver import Driver
from infer_engines.backends.sglang.sampler_hook import MASKS_KEY, custom_params
from infer_engines.errors import EngineError
from infer_engines.images.vision import PreparedImage, Vision
from infer_engines.sampling.sampler import Sample

_STEP_SECONDS = 0.05
# For other families it expands the ids again, or needs an attention mask that only some of its kernels have.
IMAGE_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl")


@dataclass(eq=False, slots=True)
class _Request:
    job: Job
    sample: Sample | None  # with the tokens that `step` has returned. None for a score
    rid: str | None = None  # while SGLang has it


class Requests:
    """Each sample is a request of its own, so that a stop string can end it alone."""

    def __init__(self, driver: Driver, vision: Vision | None) -> None:
        self._driver = driver
        self._vision = vision
        self._rids = (f"{number:016x}" for number in itertools.count())  # SGLang aborts by prefix
        self._jobs: dict[int, dict[int, _Request]] = {}  # the unfinished ones, by the sample's index
        self._unsent: set[int] = set()  # the jobs that may have a request which SGLang has not
        self._cached_tokens: dict[int, int] = {}  # of the jobs whose prompt has been read
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._dropped: set[str] = set()
        self._results: list[tuple[_Request, str, Any]] = []
        self._has_results = asyncio.Event()

    def __len__(self) -> int:
        return sum(map(len, self._jobs.values()))

    def add(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            samples = (Sample(job, index, list(job.token_ids)) for index in range(job.decoding.n))
            self._jobs[job.id] = {sample.index: _Request(job, sample) for sample in samples}
        else:
            self._jobs[job.id] = {0: _Request(job, None)}
        self._unsent.add(job.id)

    def cancel(self, job_id: int, index: int | None) -> None:
        requests = self._jobs.get(job_id, {})
        for each in [*requests] if index is None else requests.keys() & {index}:
            self._drop(requests.pop(each))
        if index is None:
            self._jobs.pop(job_id, None)
            self._cached_tokens.pop(job_id, None)
            self._unsent.discard(job_id)

    def step(self) -> list[Output]:
        for job_id in sorted(self._unsent):
            # The first goes alone, so that the others find the prompt in the cache.
            is_read = job_id in self._cached_tokens
            for request in itertools.islice(self._jobs[job_id].values(), None if is_read else 1):
                if request.rid is None:
                    self._send(request)
            if is_read:
                self._unsent.remove(job_id)
        self._driver.wait(self._some_results())
        results, self._results = self._results, []
        return [
            output for request, rid, result in results if request.rid == rid for output in self._read(request, result)
        ]

    def suspend(self) -> None:
        """SGLang runs ahead of `step`. What it has made since is dropped, and made again by the weights to come."""
        for requests in self._jobs.values():
            for request in requests.values():
                self._drop(request)
        self._unsent.update(self._jobs)
        self.drain()

    def drain(self) -> None:
        """Until SGLang has let go of every request that was dropped."""
        if tasks := [self._tasks[rid] for rid in self._dropped]:
            self._driver.wait(asyncio.wait(tasks))

    async def _some_results(self) -> None:
        self._has_results.clear()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_results.wait(), 0 if self._results else _STEP_SECONDS)

    def _send(self, request: _Request) -> None:
        request.rid = rid = next(self._rids)
        self._tasks[rid] = self._driver.engine.loop.create_task(self._stream(request, rid))

    def _drop(self, request: _Request) -> None:
        rid, request.rid = request.rid, None
        if rid in self._tasks:
            self._dropped.add(rid)
            self._driver.manager.abort_request(rid)

    async def _stream(self, request: _Request, rid: str) -> None:
        try:
            arguments = self._arguments(request)
            async for result in await self._driver.engine.async_generate(rid=rid, stream=True, **arguments):
                self._results.append((request, rid, result))
                self._has_results.set()
        except Exception as error:
            self._results.append((request, rid, error))
        finally:
            del self._tasks[rid]
            self._dropped.discard(rid)

    def _arguments(self, request: _Request) -> dict[str, Any]:
        job, sample = request.job, request.sample
        token_ids = list(sample.token_ids if sample else job.token_ids)
        settings: dict[str, Any] = {"temperature": 0, "max_new_tokens": 0}
        arguments = {"input_ids": token_ids, "sampling_params": settings, "return_logprob": True}
        if self._vision and job.images:
            arguments["image_data"] = _image_data(self._vision, token_ids, job.images)
        if sample is None:
            assert isinstance(job, ScoreJob)
            # The first that it reports has no logprob.
            return arguments | {"logprob_start_len": job.start - 1, "top_logprobs_num": job.top_logprobs}
        settings.update(max_new_tokens=sample.job.max_tokens - sample.generated, custom_params=custom_params(sample))
        return arguments | {"top_logprobs_num": sample.job.decoding.top_logprobs}

    def _read(self, request: _Request, result: Any) -> Iterator[Output]:
        job = request.job
        if isinstance(result, Exception):
            yield Failure(job.id, EngineError(f"SGLang refused the request: {type(result).__name__}: {result}"))
            return
        meta, sample = result["meta_info"], request.sample
        if (ending := meta["finish_reason"]) and ending["type"] == "abort":
            yield Failure(job.id, EngineError(f"SGLang ended the request: {ending['message']}"))
        elif sample is not None:
            yield from self._tokens(sample, meta)
        elif ending:
            assert isinstance(job, ScoreJob)
            self._jobs[job.id].clear()
            yield _scores(job, meta)

    def _tokens(self, sample: Sample, meta: dict[str, Any]) -> Iterator[Output]:
        job, entries = sample.job, meta["output_token_logprobs"]
        cached_tokens = self._cached_tokens.setdefault(job.id, meta["cached_tokens"])
        tops = meta["output_top_logprobs"] if job.decoding.top_logprobs else [[] for _ in entries]
        masks = meta[MASKS_KEY] if job.decoding.return_sampling_mask and entries else [None] * len(entries)
        for (logprob, token_id, _), top, mask in zip(entries, tops, masks, strict=True):
            token = outputs.append_token(sample, token_id, logprob, _ids_first(top), cached_tokens)
            token.sampling_mask = mask
            yield token
            if token.finish_reason:
                self._jobs[job.id].pop(sample.index).rid = None
                return
        if ending := meta["finish_reason"]:
            yield Failure(job.id, outputs.ended_early("SGLang", ending))


def _scores(job: ScoreJob, meta: dict[str, Any]) -> Output:
    entries, tops = meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:] if job.top_logprobs else []
    if tuple(token_id for _, token_id, _ in entries) != job.token_ids[job.start :]:
        return Failure(job.id, EngineError("SGLang scored other tokens than it was given"))
    logprobs = [math.nan if logprob is None else logprob for logprob, _, _ in entries]
    return outputs.scores(job, logprobs, map(_ids_first, tops))


def _ids_first(top: list[tuple[float, int, None]] | None) -> list[tuple[int, float]]:
    return [(token_id, logprob) for logprob, token_id, _ in top or ()]


def _image_data(vision: Vision, token_ids: list[int], images: Sequence[PreparedImage]) -> list[dict[str, Any]]:
    """As a processor's output, which SGLang takes without touching our ids or pixels."""
    input_ids = torch.tensor([token_ids], device="cpu")
    inputs = vision.model_inputs(input_ids, [images])
    return [{"format": "processor_output", "input_ids": input_ids, **{name: inputs[name] for name in images[0].inputs}}]

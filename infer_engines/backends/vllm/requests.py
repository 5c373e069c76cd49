"""Our jobs as vLLM's requests, and its outputs as ours."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from infer_engines.backends.base import Failure, GenerateJob, Job, ModelInfo, Output, ScoreJob, Token
from infer_engines.backends.external import outputs
from infer_engines.backends.vllm import settings
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.images import Images
from infer_engines.errors import EngineError
from infer_engines.sampling.sampler import Sample, not_finite


@dataclass(slots=True)
class _Request:
    job: Job
    sample: Sample | None  # None for a score
    is_sampled_here: bool = False


class Requests:
    """To sample a position again, we ask vLLM for its whole distribution."""

    def __init__(self, driver: Driver, info: ModelInfo, lora_for: Callable[[Job], Any], images: Images | None) -> None:
        self._images = images
        self._driver = driver
        self._vocab_size = info.vocab_size
        self._resampler = outputs.Resampler(info)
        self._lora_for = lora_for
        self._ids = map(str, itertools.count())
        self._running: dict[str, _Request] = {}
        self._ids_of_job: dict[int, dict[int, str]] = {}  # by the sample's index

    def add(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            for index in range(job.decoding.n):
                self._continue(Sample(job, index, list(job.token_ids)))
        else:
            self._submit(_Request(job, None), 0, list(job.token_ids), settings.SCORING)

    def cancel(self, job_id: int, index: int | None) -> None:
        ids = self._ids_of_job.pop(job_id, {}).values() if index is None else [self._ids_of_job[job_id][index]]
        if running := [request_id for request_id in ids if self._running.pop(request_id, None)]:
            with contextlib.suppress(Exception):  # a crashed engine: its error is already on its way to the caller
                self._driver.abort(running)

    def step(self) -> list[Output]:
        return [output for result in self._driver.step() for output in self._read(result)]

    def _continue(self, sample: Sample, *, sampled_here: bool = False) -> None:
        if sampled_here:
            fields = settings.whole_distribution(self._vocab_size)
        else:
            fields = settings.to_sampling_params(sample.job, sample.index, sample.generated)
        self._submit(_Request(sample.job, sample, sampled_here), sample.index, sample.token_ids.copy(), fields)

    def _submit(self, request: _Request, index: int, token_ids: list[int], fields: dict[str, Any]) -> None:
        request_id = next(self._ids)
        prompt: dict[str, Any] = {"type": "token", "prompt_token_ids": token_ids}
        if self._images and request.job.images:
            prompt = self._images.prompt(token_ids, request.job.images)
        self._driver.add(request_id, prompt, fields, self._lora_for(request.job))
        self._running[request_id] = request
        self._ids_of_job.setdefault(request.job.id, {})[index] = request_id

    def _read(self, result: Any) -> Iterator[Output]:
        if (request := self._running.get(result.request_id)) is None:
            return
        if result.finished:
            del self._running[result.request_id]
        job, [completion] = request.job, result.outputs
        if not completion.token_ids:
            if result.finished:
                yield Failure(job.id, EngineError(f"vLLM ended the request with {completion.finish_reason!r}"))
        elif request.sample is None:
            assert isinstance(job, ScoreJob)
            positions = range(job.start, len(job.token_ids))
            yield outputs.scores(job, [result.prompt_logprobs[at][job.token_ids[at]].logprob for at in positions])
        elif request.is_sampled_here:
            yield self._resample(request.sample, completion.logprobs[0])
        else:
            yield from self._tokens(request.sample, result)

    def _tokens(self, sample: Sample, result: Any) -> Iterator[Output]:
        job, [completion], reason = sample.job, result.outputs, None
        for token_id, entries in zip(completion.token_ids, completion.logprobs, strict=True):
            logprobs = {each: entry.logprob for each, entry in entries.items()}
            if not math.isfinite(logprob := logprobs.get(token_id, math.nan)):
                yield not_finite(job.id)
                return
            if self._resampler.rejects(token_id):
                self.cancel(job.id, sample.index)
                self._continue(sample, sampled_here=True)
                return
            token = outputs.append_token(sample, token_id, logprob, logprobs.items(), result.num_cached_tokens or 0)
            reason = token.finish_reason
            yield token
        if result.finished and reason is None:
            yield Failure(job.id, outputs.ended_early("vLLM", completion.finish_reason))

    def _resample(self, sample: Sample, logprobs: dict[int, Any]) -> Output:
        logits = torch.full((1, self._vocab_size), -torch.inf, device="cpu")
        logits[0, list(logprobs)] = torch.tensor([entry.logprob for entry in logprobs.values()], device="cpu")
        output = self._resampler.advance(sample, logits)
        if isinstance(output, Token) and output.finish_reason is None:
            # These two count only an answer's tokens, which a new request would take for its prompt.
            decoding = sample.job.decoding
            self._continue(sample, sampled_here=bool(decoding.presence_penalty or decoding.frequency_penalty))
        return output

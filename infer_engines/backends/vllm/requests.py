"""Our jobs as vLLM's requests, and its outputs as ours."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from infer_engines.backends.base import Failure, GenerateJob, Job, ModelInfo, Output, ScoreJob, Scores, Token
from infer_engines.backends.vllm import settings
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.images import Images
from infer_engines.errors import EngineError
from infer_engines.sampling.sampler import Sample, Sampler, not_finite


@dataclass(slots=True)
class _Request:
    job: Job
    sample: Sample | None  # None for a score
    is_sampled_here: bool = False


class Requests:
    """vLLM may sample an id that pads the vocabulary, and banning those would change the logprobs of all the others.

    So such a draw, which is rare, is dropped. We fetch that position's distribution and draw from it ourselves.
    """

    def __init__(self, driver: Driver, info: ModelInfo, lora_for: Callable[[Job], Any], images: Images | None) -> None:
        self._images = images
        self._driver = driver
        self._vocab_size = info.vocab_size
        self._unsampleable = frozenset(info.unsampleable_ids)
        self._sampler = Sampler(info, torch.device("cpu"))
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
        [completion] = result.outputs
        if result.finished and not completion.token_ids:
            yield Failure(request.job.id, EngineError(f"vLLM ended the request with {completion.finish_reason!r}"))
        elif not completion.token_ids:
            return
        elif request.sample is None:
            assert isinstance(request.job, ScoreJob)
            yield _scores(request.job, result.prompt_logprobs)
        elif request.is_sampled_here:
            yield self._draw(request.sample, completion.logprobs[0])
        else:
            yield from self._tokens(request.sample, result)

    def _tokens(self, sample: Sample, result: Any) -> Iterator[Output]:
        job, [completion], reason = sample.job, result.outputs, None
        for token_id, logprobs in zip(completion.token_ids, completion.logprobs, strict=True):
            if token_id not in logprobs or not math.isfinite(logprob := logprobs[token_id].logprob):
                yield not_finite(job.id)
                return
            if token_id in self._unsampleable:
                self.cancel(job.id, sample.index)
                self._continue(sample, sampled_here=True)
                return
            top, reason = _top(logprobs, job.decoding.top_logprobs), sample.append(token_id)
            reported = logprob if job.decoding.logprobs_mode else None
            yield Token(job.id, sample.index, token_id, reported, top, reason, result.num_cached_tokens or 0)
        if result.finished and reason is None:
            yield Failure(job.id, EngineError(f"vLLM ended the request early, with {completion.finish_reason!r}"))

    def _draw(self, sample: Sample, logprobs: dict[int, Any]) -> Output:
        logits = torch.full((1, self._vocab_size), -torch.inf, device="cpu")
        logits[0, list(logprobs)] = torch.tensor([entry.logprob for entry in logprobs.values()], device="cpu")
        [output] = self._sampler.advance(logits, [sample])
        if isinstance(output, Token) and output.finish_reason is None:
            # These two count only an answer's tokens, which a new request would take for its prompt.
            decoding = sample.job.decoding
            self._continue(sample, sampled_here=bool(decoding.presence_penalty or decoding.frequency_penalty))
        return output


def _top(logprobs: dict[int, Any], count: int) -> list[tuple[int, float]]:
    if not count:
        return []
    possible = [(token_id, entry.logprob) for token_id, entry in logprobs.items() if entry.logprob > -math.inf]
    return sorted(possible, key=lambda pair: -pair[1])[:count]


def _scores(job: ScoreJob, prompt_logprobs: list[dict[int, Any]]) -> Output:
    positions = range(job.start, len(job.token_ids))
    logprobs = [prompt_logprobs[position][job.token_ids[position]].logprob for position in positions]
    return not_finite(job.id) if any(map(math.isnan, logprobs)) else Scores(job.id, logprobs)

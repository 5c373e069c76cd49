"""Our jobs as xLLM's requests, and its whole answers as our tokens."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from infer_engines.backends.base import Failure, GenerateJob, ModelInfo, Output, Token
from infer_engines.backends.external.outputs import Resampler, append_token, check_finite, ended_early
from infer_engines.backends.external.settings import check_ranges, why_modes_differ
from infer_engines.backends.xllm.driver import Driver
from infer_engines.backends.xllm.folder import ModelFolder
from infer_engines.backends.xllm.images import data_url
from infer_engines.errors import EngineError, InvalidRequestError, SwiftliteError, UnsupportedError, as_swiftlite_error
from infer_engines.logs import Notices
from infer_engines.sampling.sampler import Sample

MAX_ATTEMPTS = 16  # at one sample, while it has an id that must not be sampled

_STEP_SECONDS = 0.02
_RANGES = {"temperature": (0, 2), "presence_penalty": (-2, 2), "frequency_penalty": (0, 2), "top_logprobs": (0, 2000)}


@dataclass(frozen=True)
class _Request:
    job: GenerateJob
    indices: tuple[int, ...]
    attempt: int = 1


class Requests:
    def __init__(self, info: ModelInfo, folder: ModelFolder) -> None:
        eos = folder.config.get("eos_token_id")
        self._eos_ids = [eos] if isinstance(eos, int) else eos or []
        self._tokenizer = folder.tokenizer
        self._image_processor = info.vision and info.vision.processor.image_processor
        self._notices = Notices()
        self._is_rejected = Resampler(info).rejects
        self._keys = itertools.count()
        self._waiting: dict[int, _Request] = {}
        self._running: dict[int, _Request] = {}
        self._is_one_alone = False  # the request that xLLM got last must have it to itself

    def counts(self) -> tuple[int, int]:
        running, waiting = (sum(len(each.indices) for each in part.values()) for part in (self._running, self._waiting))
        return running, waiting

    def add(self, job: GenerateJob) -> None:
        indices = tuple(range(job.decoding.n))
        if runs_alone := _must_run_alone(job):
            self._notices.log(
                "xLLM applies a penalty wrongly in a batch, so samples with one run one at a time, which is slow. "
                "To batch them, set repetition_penalty to 1 and leave the other penalties at 0."
            )
        for part in [(index,) for index in indices] if runs_alone else [indices]:
            self._waiting[next(self._keys)] = _Request(job, part)

    def cancel(self, job_id: int) -> None:
        """xLLM still computes what it has been given."""
        for requests in (self._waiting, self._running):
            for key in [key for key, request in requests.items() if request.job.id == job_id]:
                del requests[key]

    def suspend(self, driver: Driver) -> None:
        """The next step starts each again, or its tokens would pass for those of the next weights."""
        driver.drain()
        self._waiting, self._running = self._running | self._waiting, {}

    def step(self, driver: Driver) -> list[Output]:
        outputs: list[Output] = []
        for key, request in [*self._waiting.items()]:
            job = request.job
            if not driver.is_idle and (self._is_one_alone or _must_run_alone(job)):
                break
            del self._waiting[key]
            self._is_one_alone = _must_run_alone(job)
            try:
                fields = to_request_params(job, len(request.indices), self._eos_ids)
                urls = [data_url(image, self._image_processor) for image in job.images]
                driver.submit(key, self._tokenizer.text(job), urls, fields)
                self._running[key] = request
            except Exception as error:
                outputs.append(Failure(job.id, as_swiftlite_error(error)))
        for key, result in driver.results(_STEP_SECONDS):
            if answered := self._running.pop(key, None):
                try:
                    outputs += [*self._read(answered, result)]
                except SwiftliteError as error:
                    outputs.append(Failure(answered.job.id, error))
        return outputs

    def _read(self, request: _Request, result: Any) -> Iterator[Token]:
        job, again = request.job, []
        _check_result(request, result)
        for index, answer in zip(request.indices, result.outputs, strict=True):
            tokens = [*_tokens(Sample(job, index, []), answer, result.usage.num_cached_tokens)]
            banned = next(filter(self._is_rejected, (token.token_id for token in tokens)), None)
            if banned is None:
                yield from tokens
            elif job.decoding.greedy or request.attempt == MAX_ATTEMPTS:
                raise EngineError(
                    f"the model chooses the id {banned}, which pads its vocabulary or stands for an image, and the "
                    "xllm backend cannot ban it"
                )
            else:
                again.append(index)
        if again:
            self._waiting[next(self._keys)] = replace(request, indices=tuple(again), attempt=request.attempt + 1)


def _must_run_alone(job: GenerateJob) -> bool:
    """xLLM pads each sample's seen ids with id 0 to the batch's longest, and so gets the penalty on id 0 wrong."""
    decoding = job.decoding
    return bool(decoding.repetition_penalty != 1 or decoding.presence_penalty or decoding.frequency_penalty)


def _check_result(request: _Request, result: Any) -> None:
    if isinstance(result, SwiftliteError):
        raise result
    if result.status is not None and not result.status.ok:
        code = result.status.code.name
        kind = InvalidRequestError if code == "INVALID_ARGUMENT" else EngineError
        raise kind(f"xLLM failed the request with {code}: {result.status.message}")
    if (theirs := result.usage.num_prompt_tokens) != (ours := len(request.job.token_ids)):
        raise UnsupportedError(
            f"the xllm backend takes prompts as text, and this one did not survive the round trip: xLLM made {theirs} "
            f"ids of its {ours}{', so it sizes an image differently' if request.job.images else ''}"
        )
    if len(result.outputs) != len(request.indices):
        raise EngineError(f"xLLM returned {len(result.outputs)} of {len(request.indices)} samples")


def _tokens(sample: Sample, answer: Any, cached_tokens: int) -> Iterator[Token]:
    entries = answer.logprobs or []
    if [entry.token_id for entry in entries] != answer.token_ids:
        raise EngineError("xLLM's logprobs are not those of its tokens")
    for entry in entries:
        top = [(each.token_id, each.logprob) for each in entry.top_logprobs or ()]
        yield (token := append_token(sample, entry.token_id, check_finite(sample, entry.logprob), top, cached_tokens))
        if token.finish_reason:
            return
    raise ended_early("xLLM", answer.finish_reason)


def check_settings(job: GenerateJob) -> None:
    decoding = job.decoding
    check_ranges(job, "xllm", _RANGES)
    refused = {
        "min_p": decoding.min_p and not decoding.greedy,
        "min_tokens": job.min_tokens and decoding.stop_token_ids,
        **{f"{name} from the checkpoint's generation config": True for name in decoding.extras},
    }
    for option in filter(refused.get, refused):
        raise UnsupportedError(f"the xllm backend cannot apply {option}")
    if setting := why_modes_differ(job, "sampled"):
        raise UnsupportedError(
            f"the xllm backend cannot give logprobs_mode={decoding.logprobs_mode!r} with {setting}: "
            "xLLM reports logprobs after every filter, which is logprobs_mode='sampled'"
        )


def to_request_params(job: GenerateJob, count: int, eos_ids: Collection[int]) -> dict[str, Any]:
    """For `count` samples. `eos_ids` are those of the model's config, at which xLLM stops if it stops at any."""
    decoding, stop_ids = job.decoding, job.decoding.stop_token_ids
    # It refuses a prompt that ends in a stop id. Where it cannot stop for us, we cut its answer.
    stops = bool(stop_ids) and set(eos_ids) <= set(stop_ids) and job.token_ids[-1] not in stop_ids
    return {
        "n": count,
        "max_tokens": job.max_tokens,
        "temperature": decoding.temperature,
        # With either of these it samples, even at temperature 0.
        "top_k": -1 if decoding.greedy else decoding.top_k or -1,
        "top_p": 1.0 if decoding.greedy else decoding.top_p,
        "repetition_penalty": decoding.repetition_penalty,
        "presence_penalty": decoding.presence_penalty,
        "frequency_penalty": decoding.frequency_penalty,
        "ignore_eos": not stops,
        "stop_token_ids": [*stop_ids] if stops else [],
        "logprobs": True,  # which show a NaN
        "top_logprobs": decoding.top_logprobs,
        "skip_special_tokens": False,
        "add_special_tokens": False,
    }

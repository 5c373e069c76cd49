"""Our jobs as vLLM's requests, and its outputs as ours. No setting is left to a default of vLLM's."""

import contextlib
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from infer_engines.backends.base import Failure, GenerateJob, Job, ModelInfo, Output, ScoreJob, Token
from infer_engines.backends.external import outputs
from infer_engines.backends.external.settings import check_ranges, check_score_temperature, why_modes_differ
from infer_engines.backends.vllm import constraints
from infer_engines.backends.vllm.adapters import LoraAdapters
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.images import Images
from infer_engines.errors import EngineError, UnsupportedError, as_swiftlite_error
from infer_engines.requests import LogprobsMode
from infer_engines.sampling.constraints.matcher import has
from infer_engines.sampling.jobs import Decoding
from infer_engines.sampling.sampler import MASK_IDS_PER_TOKEN, Sample, not_finite
from infer_engines.sampling.seeds import hashed_seed

_RANGES = {"temperature": (0.01, 2), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
_MAX_BIASED_IDS, _MAX_STOP_IDS = 1024, 128
_LOGPROBS_PER_STEP = 1 << 22  # vLLM sets no memory aside for them, and this many take some 100 MB

SCORING = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 0}


@dataclass(slots=True)
class _Request:
    job: Job
    sample: Sample | None  # None for a score
    token_ids: list[int]
    fields: dict[str, Any]  # of vLLM's `SamplingParams`
    is_resampled: bool = False


class Requests:
    """To sample a position again, we ask vLLM for its whole distribution.

    vLLM then computes one for every row of the batch. So that request is held, with all that come after it, until
    the batch is small.
    """

    def __init__(self, driver: Driver, info: ModelInfo, loras: LoraAdapters | None, images: Images | None) -> None:
        self._driver, self._loras, self._images = driver, loras, images
        self._vocab_size = info.vocab_size
        self._resampler = outputs.Resampler(info)
        self._ids = map(str, itertools.count())
        self._held: OrderedDict[str, _Request] = OrderedDict()
        self._running: dict[str, _Request] = {}  # those that vLLM has
        self._resampling: set[str] = set()  # among those
        self._ids_of_job: dict[int, dict[int, str]] = {}  # by the sample's index
        rows = max(_LOGPROBS_PER_STEP // info.vocab_size, 1)
        self._small_batch = rows if rows < driver.config.scheduler_config.max_num_seqs else math.inf
        driver.allow_logprobs(info.vocab_size)

    @property
    def held(self) -> int:
        return len(self._held)

    def add(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            for index in range(job.decoding.n):
                self._continue(Sample(job, index, list(job.token_ids)))
        else:
            assert isinstance(job, ScoreJob)
            fields = SCORING | {"prompt_logprobs": min(job.top_logprobs, self._vocab_size)}
            self._submit(_Request(job, None, list(job.token_ids), fields), 0)

    def cancel(self, job_id: int, index: int | None) -> None:
        ids = self._ids_of_job.pop(job_id, {}).values() if index is None else [self._ids_of_job[job_id][index]]
        for request_id in ids:
            self._held.pop(request_id, None)
        if running := [request_id for request_id in ids if self._forget(request_id)]:
            with contextlib.suppress(Exception):  # a crashed engine: its error is already on its way to the caller
                self._driver.abort(running)

    def step(self) -> list[Output]:
        failures = list(self._release())
        return [*failures, *(output for result in self._driver.step() for output in self._read(result))]

    def _continue(self, sample: Sample, *, resampled: bool = False, skips_markers: bool = False) -> None:
        more: dict[str, Any] | None = {}
        if sample.job.constraint:
            self._resampler.allowed(sample)
            more = constraints.settings_for(sample, skips_markers=skips_markers)
        # These two count only an answer's tokens, which a new request would take for its prompt.
        decoding = sample.job.decoding
        counts_answer = sample.generated > 0 and bool(decoding.presence_penalty or decoding.frequency_penalty)
        if resampled := resampled or counts_answer or more is None:
            fields = whole_distribution(self._vocab_size)
        else:
            fields = to_sampling_params(sample.job, sample.index, sample.generated) | (more or {})
            if sample.job.decoding.return_sampling_mask:
                fields["logprobs"] = self._logprobs_for_mask(sample.job.decoding)
        self._submit(_Request(sample.job, sample, sample.token_ids.copy(), fields, resampled), sample.index)

    def _logprobs_for_mask(self, decoding: Decoding) -> int:
        """A mask is the ids whose processed logprob is finite. Ties can make those more than `top_k`.

        vLLM's own masks are a mode of the whole engine, in which it refuses greedy requests, and so scores.
        """
        return min(max(decoding.top_k * 5 // 4 + 8, decoding.top_logprobs), self._vocab_size)

    def _submit(self, request: _Request, index: int) -> None:
        request_id = self._ids_of_job.setdefault(request.job.id, {})[index] = next(self._ids)
        if not self._held and self._has_room_for(request):
            self._start(request_id, request)
            return
        self._held[request_id] = request
        if request.is_resampled:  # or an answer that needs this for each token would wait for all the others each time
            self._held.move_to_end(request_id, last=False)

    def _has_room_for(self, request: _Request) -> bool:
        return len(self._running) < self._small_batch or not (request.is_resampled or self._resampling)

    def _release(self) -> Iterator[Failure]:
        while self._held and self._has_room_for(next(iter(self._held.values()))):
            request_id, request = self._held.popitem(last=False)
            try:
                self._start(request_id, request)
            except Exception as error:
                yield Failure(request.job.id, as_swiftlite_error(error))

    def _start(self, request_id: str, request: _Request) -> None:
        prompt: dict[str, Any] = {"type": "token", "prompt_token_ids": request.token_ids}
        if self._images and request.job.images:
            prompt = self._images.prompt(request.token_ids, request.job.images)
        lora = self._loras.request_for(request.job.adapter) if self._loras and request.job.adapter else None
        self._driver.add(request_id, prompt, request.fields, lora)
        self._running[request_id] = request
        if request.is_resampled:
            self._resampling.add(request_id)

    def _forget(self, request_id: str) -> _Request | None:
        self._resampling.discard(request_id)
        return self._running.pop(request_id, None)

    def _read(self, result: Any) -> Iterator[Output]:
        if (request := self._running.get(result.request_id)) is None:
            return
        if result.finished:
            self._forget(result.request_id)
        job, [completion] = request.job, result.outputs
        if not completion.token_ids:
            if result.finished:
                yield Failure(job.id, EngineError(f"vLLM ended the request with {completion.finish_reason!r}"))
        elif request.sample is None:
            assert isinstance(job, ScoreJob)
            rows = [_logprobs(result.prompt_logprobs[at]) for at in range(job.start, len(job.token_ids))]
            logprobs = [row[token_id] for row, token_id in zip(rows, job.token_ids[job.start :], strict=True)]
            yield outputs.scores(job, logprobs, map(dict.items, rows))
        elif request.is_resampled:
            yield from self._resample(request.sample, completion.logprobs[0])
        else:
            yield from self._tokens(request.sample, result)

    def _tokens(self, sample: Sample, result: Any) -> Iterator[Output]:
        job, [completion], reason = sample.job, result.outputs, None
        for token_id, entries in zip(completion.token_ids, completion.logprobs, strict=True):
            logprobs = _logprobs(entries)
            if not math.isfinite(logprob := logprobs.get(token_id, math.nan)):
                yield not_finite(job.id)
                return
            mask = None
            if job.decoding.return_sampling_mask:
                mask = sorted(each for each, value in logprobs.items() if value > -math.inf)
            may_be_cut = mask is not None and len(mask) >= self._logprobs_for_mask(job.decoding)
            # vLLM knows no end of a thought, and ends an answer in silence if its grammar passes a limit.
            is_ruled_out = sample.matcher is not None and not has(self._resampler.allowed(sample), token_id)
            is_thinking = constraints.is_thinking(sample)
            if may_be_cut or is_ruled_out or self._resampler.rejects(token_id):
                self.cancel(job.id, sample.index)
                self._continue(sample, resampled=True)
                return
            token = outputs.append_token(sample, token_id, logprob, logprobs.items(), result.num_cached_tokens or 0)
            token.sampling_mask, reason = mask, token.finish_reason
            yield token
            if is_thinking and reason is None and not constraints.is_thinking(sample):
                self.cancel(job.id, sample.index)
                self._continue(sample)
                return
        if result.finished and reason is None:
            yield Failure(job.id, outputs.ended_early("vLLM", completion.finish_reason))

    def _resample(self, sample: Sample, logprobs: dict[int, Any]) -> Iterator[Output]:
        logits = torch.full((1, self._vocab_size), -torch.inf, device="cpu")
        logits[0, list(logprobs)] = torch.tensor([entry.logprob for entry in logprobs.values()], device="cpu")
        may_hand_over = constraints.may_hand_over(sample)
        output = self._resampler.advance(sample, logits)
        if isinstance(output, Token) and output.finish_reason is None:
            if may_hand_over and constraints.take_back_first_token(sample):
                self._continue(sample, skips_markers=True)
                return
            self._continue(sample)
        yield output


def check_generation(job: GenerateJob, have: LogprobsMode) -> None:
    decoding = job.decoding
    check_ranges(job, "vllm", _RANGES)
    if decoding.min_p > 0 and decoding.top_p < 1:
        raise UnsupportedError("the vllm backend cannot take min_p with top_p, which it applies in the other order")
    if decoding.return_sampling_mask and not 0 < decoding.top_k <= MASK_IDS_PER_TOKEN:
        raise UnsupportedError(
            f"the vllm backend needs a top_k from 1 to {MASK_IDS_PER_TOKEN} for return_sampling_mask"
        )
    if job.min_tokens and len(decoding.stop_token_ids) > _MAX_STOP_IDS:
        raise UnsupportedError(f"the vllm backend takes at most {_MAX_STOP_IDS} stop_token_ids with min_tokens")
    for name in decoding.extras:
        if name != "suppress_tokens" or len(_logit_bias(decoding)) > _MAX_BIASED_IDS:
            raise UnsupportedError(
                f"the vllm backend cannot apply {name} from the checkpoint's generation config: "
                "remove it there, or start from RequestConfig.for_rollout(), which turns it off"
            )
    constraints.check(job, have)
    if setting := why_modes_differ(job, have):
        other: LogprobsMode = "raw" if have == "sampled" else "sampled"
        option = "raw_logprobs" if other == "raw" else "processed_logprobs"
        hint = "" if why_modes_differ(job, other) else f', or load the engine with logprobs_mode="{option}"'
        raise UnsupportedError(
            f"the vllm backend reports {have} logprobs, and cannot give logprobs_mode={decoding.logprobs_mode!r} "
            f"with {setting}: ask for logprobs_mode={have!r}{hint}"
        )


def check_scoring(job: ScoreJob, max_model_len: int) -> None:
    check_score_temperature(job, "vllm")
    if len(job.token_ids) >= max_model_len:
        raise UnsupportedError(f"the vllm backend scores at most max_model_len - 1 = {max_model_len - 1} tokens")


def to_sampling_params(job: GenerateJob, index: int, generated: int = 0) -> dict[str, Any]:
    """For what is left of one sample. Each is a request of its own, so that a stop string can end it alone."""
    decoding = job.decoding
    return {
        "max_tokens": job.max_tokens - generated,
        "min_tokens": max(job.min_tokens - generated, 0),
        "temperature": decoding.temperature,
        "top_k": decoding.top_k or -1,
        "top_p": decoding.top_p,
        "min_p": decoding.min_p,
        "repetition_penalty": decoding.repetition_penalty,
        "presence_penalty": decoding.presence_penalty,
        "frequency_penalty": decoding.frequency_penalty,
        "seed": _seed(job.seed, index, len(job.token_ids) + generated),
        "ignore_eos": True,
        "stop_token_ids": list(decoding.stop_token_ids),
        "logit_bias": _logit_bias(decoding) or None,
        "logprobs": decoding.top_logprobs,  # also when none are wanted, since only they show a NaN
    }


def whole_distribution(vocab_size: int) -> dict[str, Any]:
    """With nothing to reshape them, both kinds of logprobs are the raw ones."""
    return {"temperature": 0, "max_tokens": 1, "logprobs": vocab_size}


def _logit_bias(decoding: Decoding) -> dict[int, float]:
    return {**decoding.logit_bias, **dict.fromkeys(decoding.extras.get("suppress_tokens", ()), -math.inf)}


def _logprobs(entries: dict[int, Any]) -> dict[int, float]:
    return {token_id: entry.logprob for token_id, entry in entries.items()}


def _seed(*key: int) -> int:
    """The start is part of the key, or an answer that is continued would meet the noise of its beginning again."""
    return hashed_seed(repr(key)) >> 1

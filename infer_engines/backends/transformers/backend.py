"""Queues work for `model.generate` and runs it one batch at a time."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import transformers
from packaging.version import Version

from infer_engines import checks
from infer_engines.backends.base import Failure, GenerateJob, Job, ModelInfo, ModelRequest, Output, ScoreJob, Token
from infer_engines.backends.local import LocalBackend
from infer_engines.backends.local import probe as probe
from infer_engines.backends.stepper import Stepper
from infer_engines.backends.transformers import calls
from infer_engines.backends.transformers.agreement import Agreement, forward_whole_sequences_
from infer_engines.backends.transformers.batching import Batching
from infer_engines.backends.transformers.rope import RopeLengths, reset_dynamic_rope_
from infer_engines.errors import UnsupportedError, as_swiftlite_error
from infer_engines.lora import Adapter, Weight
from infer_engines.models.loading import load_model
from infer_engines.models.local import LocalModel
from infer_engines.models.time_steps import limit_time_steps_
from infer_engines.models.views import Views
from infer_engines.protocol import EngineStats
from infer_engines.sampling.extras import check_extras
from infer_engines.sampling.sampler import Sample, Sampler

DEFAULT_BATCH = 16
_BEAM_EXTRAS = (
    "early_stopping",
    "renormalize_logits",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
)

Work = Sample | Job  # a sample joins a batch; a beam search or a scoring runs alone


def load(request: ModelRequest, *, max_num_seqs: int = DEFAULT_BATCH) -> "TransformersBackend":
    max_num_seqs = checks.integer("max_num_seqs", max_num_seqs, low=1)
    return TransformersBackend(*load_model(request), max_num_seqs)


class TransformersBackend(LocalBackend):
    name = "transformers"

    def __init__(self, model: LocalModel, info: ModelInfo, max_num_seqs: int, *, is_native: bool = False) -> None:
        """A model that `is_native` has passed that backend's self-test, and may never need this one."""
        super().__init__(model, info, max_num_seqs)
        self._rope = RopeLengths(model.view().config.get_text_config(), info)
        self._agreement = Agreement(lambda: _prepare_(model.view()), info, self._rope.longest_like(1))
        if not is_native:
            self._agreement.run_trials()
        prepare_ = partial(_prepare_to_agree_, self._agreement)
        self._views = Views(model, prepare_)
        self._batching = Batching(lambda: prepare_(model.view()), info)
        self._sampler = Sampler(info, model.device)
        self._stepper: Stepper | None = None
        self._jobs: dict[int, dict[int, Work]] = {}  # unfinished work, by job id and sample index
        self._waiting: dict[Work, None] = {}  # dicts, as ordered sets
        self._running: dict[Work, None] = {}

    def check(self, job: Job) -> None:
        self._agreement.check(job)
        if not isinstance(job, GenerateJob):
            return
        decoding = job.decoding
        check_extras(job, self.name, _BEAM_EXTRAS if decoding.num_beams > 1 else ())
        self._rope.check_logprobs(job)
        if decoding.num_beams > 1:
            conflicts = {
                "a temperature above 0": not decoding.greedy,
                "presence_penalty": decoding.presence_penalty,
                "frequency_penalty": decoding.frequency_penalty,
                "logit_bias": decoding.logit_bias,
                "logprobs_mode='sampled'": decoding.logprobs_mode == "sampled",
                # Its result does not say where each beam ends.
                "a transformers before 4.50": Version(transformers.__version__) < Version("4.50"),
            }
            for option in filter(conflicts.get, conflicts):
                raise UnsupportedError(
                    f"the {self.name} backend, which runs beam search, cannot use {option} with num_beams"
                )

    def add(self, job: Job) -> None:
        work: list[Work] = [job]
        if isinstance(job, GenerateJob) and job.decoding.num_beams == 1:
            work = [Sample(job, index, self._decoder_start(job)) for index in range(job.decoding.n)]
        self._jobs[job.id] = dict(enumerate(work))
        self._waiting |= dict.fromkeys(work)

    def step(self) -> list[Output]:
        if not self._jobs:
            return []
        try:
            stepper = self._stepper or self._start_next()
            outputs = stepper.step()
        except Exception as error:
            outputs = [Failure(_job_of(work).id, as_swiftlite_error(error)) for work in self._running]
        for output in outputs:
            if isinstance(output, Token) and self._is_sampled(output.job_id):
                if output.finish_reason is not None:
                    self.cancel(output.job_id, output.index)
            else:
                self.cancel(output.job_id)
        if self._stepper is not None and self._stepper.finished:
            self._interrupt()  # the longest row reached the end of the context, or of its rotary embedding
        return outputs

    def cancel(self, job_id: int, index: int | None = None) -> None:
        unfinished = self._jobs.get(job_id, {})
        for key in [*unfinished] if index is None else [index]:
            if (work := unfinished.pop(key, None)) is not None:
                self._waiting.pop(work, None)
                self._running.pop(work, None)
        if not unfinished:
            self._jobs.pop(job_id, None)
        if not self._running:
            self._interrupt()

    def refresh(self, adapter: Adapter | None = None) -> None:
        self._interrupt()
        self._views.drop(adapter)
        self._sampler.clear()

    def sleep(self, *, discard: bool) -> None:
        self.refresh()
        self._model.offload(discard=discard)

    def wake_up(self) -> None:
        self._model.restore()

    def stats(self) -> EngineStats:
        return EngineStats(running=len(self._running), waiting=len(self._waiting))

    def close(self) -> None:
        self.refresh()
        self._jobs, self._waiting = {}, {}
        self._model.close()

    def read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        return self._views.read_back(adapter)

    def _interrupt(self) -> None:
        """End the call under way. Its unfinished samples go first in the next, from the tokens they have."""
        if self._stepper is not None:
            self._stepper.close()
            self._stepper = None
        if self._running:
            self._waiting, self._running = self._running | self._waiting, {}

    def _start_next(self) -> Stepper:
        first = next(iter(self._waiting))
        self._start([first])
        if self._rope.can_be_dynamic:
            self._views.drop()  # they would keep the frequencies of their longest input
        model = self._views.get(_job_of(first).adapter)
        if isinstance(first, Sample):
            fitting = (work for work in self._waiting if isinstance(work, Sample) and self._can_batch(first, work))
            batch = [first, *itertools.islice(fitting, self.max_num_seqs - 1)]
            self._start(batch[1:])
            wanted = max(sample.job.max_tokens - sample.generated for sample in batch)
            width = max(len(sample.token_ids) for sample in batch)
            # The next call computes the keys again, so ending this one is all that a change of embedding takes.
            room = min(self.info.max_model_len, self._rope.longest_like(width) + 1) - width
            steps, use_cache = min(wanted, room), self._agreement.can_cache
            work = partial(calls.sample_batch, model, self._sampler, self.info, batch, self._running, steps, use_cache)
        elif isinstance(first, ScoreJob):
            work = partial(calls.score_sequence, model, self.info, first)
        else:
            assert isinstance(first, GenerateJob)
            use_cache = self._agreement.can_cache and self._batching.can_cache_beams
            work = partial(calls.search_beams, model, self._sampler, self.info, self._rope, first, use_cache)
        self._stepper = Stepper(work, self._model.device)
        return self._stepper

    def _start(self, batch: list[Sample] | list[Work]) -> None:
        for work in batch:
            self._running[work] = self._waiting.pop(work)

    def _can_batch(self, first: Sample, other: Sample) -> bool:
        ours, theirs = len(first.token_ids), len(other.token_ids)
        if first.job.adapter is not other.job.adapter or self._rope.is_dynamic(ours) or not self._batching.can_batch:
            return False
        if self.info.is_encoder_decoder:
            if ours != theirs:
                return False
            ours, theirs = len(first.job.token_ids), len(other.job.token_ids)
        if ours == theirs:
            return True
        return self._rope.are_alike(ours, theirs) and self._agreement.can_cache and self._batching.can_pad

    def _is_sampled(self, job_id: int) -> bool:
        return any(isinstance(work, Sample) for work in self._jobs.get(job_id, {}).values())

    def _decoder_start(self, job: GenerateJob) -> list[int]:
        if not self.info.is_encoder_decoder:
            return list(job.token_ids)
        config = self.info.generation_config
        return [config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id]


def _prepare_(view: Any) -> Any:
    reset_dynamic_rope_(view)
    limit_time_steps_(view)
    view.generation_config = transformers.GenerationConfig()  # or `generate` would refill our settings from it
    return view


def _prepare_to_agree_(agreement: Agreement, view: Any) -> Any:
    if not agreement.can_cache:
        forward_whole_sequences_(view)
    return _prepare_(view)


def _job_of(work: Work) -> Job:
    return work.job if isinstance(work, Sample) else work

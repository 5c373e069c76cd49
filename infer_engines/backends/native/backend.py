"""The native backend and its step: schedule, execute, sample, update."""

from collections.abc import Iterator

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.base import Failure, GenerateJob, Job, ModelInfo, Output, ScoreJob, Token
from infer_engines.backends.local import LocalBackend
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache
from infer_engines.backends.native.routing import RoutingRecorder
from infer_engines.backends.native.runner import inference_on, scheduler_for
from infer_engines.backends.native.scheduler import Sequence, Span
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.backends.native.startup.memory import CacheBudget
from infer_engines.backends.native.vision.encoder import ImageEncoder
from infer_engines.backends.native.vision.image_embeddings import PromptImages
from infer_engines.backends.native.worker import ModelWorker
from infer_engines.errors import EngineError, UnsupportedError, as_swiftlite_error
from infer_engines.logs import logger
from infer_engines.lora import Adapter, Weight
from infer_engines.models.local import LocalModel
from infer_engines.protocol import Capability, EngineStats
from infer_engines.sampling.extras import check_extras
from infer_engines.sampling.sampler import Sample, Sampler, score

_IMAGES_AHEAD = 8  # requests

Result = tuple[Sequence, Output]


class NativeBackend(LocalBackend):
    name = "native"

    def __init__(
        self,
        model: LocalModel,
        info: ModelInfo,
        cache: KVCache,
        budget: CacheBudget,
        kernels: KernelSelection,
        max_num_seqs: int,
        max_batch_tokens: int,
    ) -> None:
        super().__init__(model, info, max_num_seqs)
        self._routing = self._record_routing(cache, max(max_batch_tokens, max_num_seqs))
        self.worker = ModelWorker(model, cache, budget, kernels, self._routing)
        self.scheduler = scheduler_for(cache, max_num_seqs, max_batch_tokens)
        self._sampler = Sampler(info, model.device)
        self._encoder = ImageEncoder(model, info, kernels.use_kernels_)
        self._sequences: dict[int, list[Sequence]] = {}  # by job id, in the order of the samples
        self._filled_device: torch.device | None = None
        self.worker.capture_graphs()

    @property
    def filled_device(self) -> torch.device | None:
        return self._filled_device

    def check(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            check_extras(job, self.name)

    def add(self, job: Job) -> None:
        if job.images:
            self._encoder.add(job)
        else:
            self._enqueue(job, None)

    def step(self) -> list[Output]:
        failures = [*self._encode_images(), *self._fail_too_long()]
        step = self.scheduler.schedule()
        if self._routing:
            self._routing.copy_blocks(step.copies)
        results: list[Result] = []
        for adapter, spans in step.by_adapter().items():  # one forward pass each
            try:
                with inference_on(self._model.device):
                    logits = self.worker.execute(adapter, spans, step)
                    if self._routing:
                        self._routing.store(spans)
                    results += self._sample(spans, logits)
            except BaseException as error:  # the requests that were not in this pass go on
                results += _fail(spans, error)
        self._update(results)
        return failures + [output for _, output in results]

    def cancel(self, job_id: int, index: int | None = None) -> None:
        if index is None:
            self._encoder.cancel(job_id)
            sequences = self._sequences.pop(job_id, [])
        else:
            sequences = self._sequences.get(job_id, [])[index : index + 1]
        for sequence in sequences:
            self.scheduler.remove(sequence)

    def stats(self) -> EngineStats:
        scheduler, allocator = self.scheduler, self.scheduler.allocator
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + self._encoder.waiting,
            kv_blocks_used=allocator.num_blocks - allocator.available,
            kv_blocks_total=allocator.num_blocks,
            preemptions=scheduler.preemptions,
        )

    def flush_cache(self) -> None:
        self.scheduler.flush()
        self._encoder.flush()

    def refresh(self, adapter: Adapter | None = None) -> None:
        self._drop_caches(adapter)
        self.worker.refresh(adapter)
        if adapter is None:
            self.worker.capture_graphs()

    def sleep(self, *, discard: bool) -> None:
        self._drop_caches(None)
        self._filled_device = None
        self.worker.sleep(discard=discard)

    def wake_up(self) -> None:
        self.worker.wake_up()
        self.scheduler.resize(self.worker.cache.num_blocks)
        self._filled_device = self._model.device if self.worker.budget.fills_device else None
        self.worker.capture_graphs()

    def shrink_cache(self) -> None:
        if self._filled_device is not None:
            self._filled_device = None
            self.worker.shrink_cache()
            self.scheduler.resize(blocks := self.worker.cache.num_blocks)
            self.worker.capture_graphs()  # those that went with a pool of states
            logger.info("The KV cache holds %d tokens until the next wake-up, to leave room.", blocks * BLOCK_SIZE)

    def close(self) -> None:
        self._drop_caches(None)
        self.worker.close()

    def read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        return self.worker.read_back(adapter)

    def _record_routing(self, cache: KVCache, max_tokens: int) -> RoutingRecorder | None:
        try:
            recorder = RoutingRecorder(self._model, cache, max_tokens)
        except UnsupportedError as reason:
            self.lacking = {Capability.ROUTED_EXPERTS: str(reason)}
            return None
        self.lacking, self.capabilities = {}, self.capabilities | {Capability.ROUTED_EXPERTS}
        return recorder

    def _drop_caches(self, adapter: Adapter | None) -> None:
        self.flush_cache()
        self._encoder.views.drop(adapter)

    def _encode_images(self) -> Iterator[Failure]:
        for job, encoded in self._encoder.step(self._wants_images):
            if isinstance(encoded, PromptImages):
                self._enqueue(job, encoded)
            else:
                yield Failure(job.id, as_swiftlite_error(encoded))

    def _fail_too_long(self) -> Iterator[Failure]:
        """Only while it is awake beside a trainer can an engine's cache be smaller than its context."""
        if (tokens := self.worker.cache.num_blocks * BLOCK_SIZE) < self.info.max_model_len:
            reason = (
                f"the request needs more than the {tokens} tokens that the KV cache holds while it leaves room for the "
                "trainer: call sleep() and wake_up() before generating, or load the engine with kv_cache_bytes"
            )
            for job_id in {sequence.job.id for sequence in self.scheduler.too_long()}:
                self.cancel(job_id)
                yield Failure(job_id, EngineError(reason))

    def _wants_images(self) -> bool:
        """Embeddings lie on the device until their request has run, so few are made ahead of the scheduler."""
        return len({sequence.job for sequence in self.scheduler.waiting if sequence.images}) < _IMAGES_AHEAD

    def _enqueue(self, job: Job, images: PromptImages | None) -> None:
        prompt = job.token_ids
        if isinstance(job, ScoreJob):
            sequences = [Sequence(list(prompt[:-1]), job.start - 1, job, images)]
        else:
            assert isinstance(job, GenerateJob)
            samples = (Sample(job, index, list(prompt)) for index in range(job.decoding.n))
            sequences = [Sequence(each.token_ids, len(prompt) - 1, job, images, each, prompt) for each in samples]
        self._sequences[job.id] = sequences
        for sequence in sequences:
            self.scheduler.add(sequence)

    def _sample(self, spans: list[Span], logits: Tensor) -> list[Result]:
        """Appends a token to each sequence that generates, and reads the logprobs of each that is being scored."""
        results: list[Result] = []
        sampled: list[tuple[int, Sequence, Sample]] = []
        row = 0
        for span in spans:
            count = span.end - span.logits_from
            for sequence in (span.sequence, *span.forks) if count else ():
                if sequence.sample is not None:
                    sampled.append((row, sequence, sequence.sample))
                elif isinstance(sequence.job, ScoreJob):
                    results.append((sequence, score(logits[row : row + count], sequence.job, span.logits_from + 1)))
            row += count
        if sampled:
            rows, sequences, samples = zip(*sampled, strict=True)
            logits = logits if rows == tuple(range(len(logits))) else logits[devices.send(rows, logits.device)]
            results += zip(sequences, self._sampler.advance(logits, samples), strict=True)
        return results

    def _update(self, results: list[Result]) -> None:
        """Frees the blocks of the sequences that have finished or failed."""
        failed = set()
        for sequence, output in results:
            if isinstance(output, Token):
                output.cached_tokens = sequence.cached_tokens or 0
                if self._routing and sequence.job.wants_routing:
                    output.routing = self._routing.routing_of(sequence)
                if output.finish_reason is not None:
                    self.scheduler.remove(sequence)
            elif isinstance(output, Failure):
                failed.add(output.job_id)
            elif sequence.computed == len(sequence.token_ids):  # the last chunk of its scores
                self.scheduler.remove(sequence)
        if failed:
            self.scheduler.flush()  # blocks were published that may hold NaN, or nothing at all
        for job_id in failed:
            self.cancel(job_id)


def _fail(spans: list[Span], error: BaseException) -> list[Result]:
    by_job = {sequence.job.id: sequence for span in spans for sequence in (span.sequence, *span.forks)}
    return [(sequence, Failure(job_id, as_swiftlite_error(error))) for job_id, sequence in by_job.items()]

"""The native engine's step: schedule, run, sample."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from infer_engines import checks, devices
from infer_engines.backends import local
from infer_engines.backends.base import (
    Backend,
    Failure,
    GenerateJob,
    Job,
    ModelInfo,
    ModelRequest,
    Output,
    ScoreJob,
    Token,
)
from infer_engines.backends.local import LocalBackend
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.cpu.linears import unpacked
from infer_engines.backends.native.graphs.runner import GraphRunner
from infer_engines.backends.native.runner import inference_on
from infer_engines.backends.native.scheduler import Scheduler, Sequence, Span, Step
from infer_engines.backends.native.startup import memory
from infer_engines.backends.native.startup.kernel_selection import (
    KernelOptions,
    KernelSelection,
    describe_kernels,
    select_kernels,
)
from infer_engines.backends.native.startup.model_support import NotNativeError, inspect_model
from infer_engines.backends.native.vision.encoder import ImageEncoder
from infer_engines.backends.native.vision.image_embeddings import PromptImages
from infer_engines.backends.transformers.backend import DEFAULT_BATCH, TransformersBackend
from infer_engines.errors import UnsupportedError, as_swiftlite_error
from infer_engines.logs import Notices
from infer_engines.lora import Adapter, Weight
from infer_engines.models.loading import load_model
from infer_engines.models.local import LocalModel
from infer_engines.models.views import Views
from infer_engines.protocol import EngineStats
from infer_engines.sampling.extras import check_extras
from infer_engines.sampling.sampler import Sample, score

logger = logging.getLogger("swiftlite")

DEFAULT_NUM_SEQS = 256
DEFAULT_BATCH_TOKENS = 1024
_IMAGES_AHEAD = 8  # requests


def load(
    request: ModelRequest,
    *,
    max_num_seqs: int | None = None,
    max_batch_tokens: int | None = None,
    kv_cache_bytes: int | None = None,
    kernels: bool | None = None,
    graphs: bool | None = None,
    pack_weights: bool | None = None,
) -> Backend:
    native_only = {"max_batch_tokens": max_batch_tokens, "kv_cache_bytes": kv_cache_bytes}
    for name, value in {"max_num_seqs": max_num_seqs, **native_only}.items():
        if value is not None:
            checks.integer(name, value, low=1)
    switches = {"kernels": kernels, "graphs": graphs, "pack_weights": pack_weights}
    for name, value in switches.items():
        if value is not None:
            checks.flag(name, value)
    model, info = load_model(request)
    try:
        shapes = inspect_model(model, info)
    except NotNativeError as reason:
        for name, value in (native_only | switches).items():
            if value:
                raise UnsupportedError(f"the native backend cannot use {name}, because {info.name} {reason}") from None
        logger.warning("%s %s, so it runs through model.generate, which is slower.", info.name, str(reason))
        return TransformersBackend(model, info, max_num_seqs or DEFAULT_BATCH)

    max_num_seqs = max_num_seqs or DEFAULT_NUM_SEQS
    path = select_kernels(model, info, shapes, KernelOptions(kernels, graphs, pack_weights))
    block_bytes = BLOCK_SIZE * sum(shape.bytes_per_token for shape in shapes)
    num_blocks = memory.count_blocks(request, model.device, info, block_bytes, max_num_seqs, kv_cache_bytes)
    info = memory.fit_context(info, num_blocks * BLOCK_SIZE, was_asked_for=request.max_model_len is not None)
    scheduler = Scheduler(
        BlockAllocator(num_blocks, BLOCK_SIZE), max_num_seqs, max_batch_tokens or DEFAULT_BATCH_TOKENS
    )
    return NativeBackend(model, info, scheduler, KVCache(shapes, num_blocks, model.device), path)


def probe() -> str:
    return f"{local.probe()}. {describe_kernels()}"


class NativeBackend(LocalBackend):
    name = "native"

    def __init__(
        self, model: LocalModel, info: ModelInfo, scheduler: Scheduler, cache: KVCache, path: KernelSelection
    ) -> None:
        super().__init__(model, info, Views(model, path.prepare_), scheduler.max_num_seqs)
        self._linears = path.linears
        self._runner = path.runner(cache, scheduler.max_num_seqs, info.max_model_len)
        self._scheduler = scheduler
        self._cache = cache
        self._sequences: dict[int, list[Sequence]] = {}  # by job id
        self._owners: dict[Sequence, Sample | ScoreJob] = {}
        self._beams = TransformersBackend(model, info, min(scheduler.max_num_seqs, DEFAULT_BATCH))
        self._encoder = ImageEncoder(model, info, path.use_kernels_)
        self._sights: dict[int, PromptImages] = {}  # by job id
        self._notices = Notices()
        self.wake_up()

    def check(self, job: Job) -> None:
        if _is_beam_search(job):
            self._beams.check(job)
        elif isinstance(job, GenerateJob):
            check_extras(job, self.name)

    def add(self, job: Job) -> None:
        if _is_beam_search(job):
            self._hand_over(job, "Beam search")
        elif job.images:
            self._encoder.add(job)
        else:
            self._schedule(job, None)

    def step(self) -> list[Output]:
        unseen = [*self._look()]
        step = self._scheduler.schedule()
        outputs = self._run(step)
        if failed := {output.job_id for output in outputs if isinstance(output, Failure)}:
            self._scheduler.flush()  # blocks were published that may hold NaN, or nothing at all
            for job_id in failed:
                self.cancel(job_id)
        return unseen + outputs + self._beams.step()

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self._beams.cancel(job_id, index)
        if index is None:
            self._encoder.cancel(job_id)
            self._sights.pop(job_id, None)
            sequences = self._sequences.pop(job_id, [])
        else:
            sequences = self._sequences.get(job_id, [])[index : index + 1]
        for sequence in sequences:
            self._retire(sequence)

    def refresh(self, adapter: Adapter | None = None) -> None:
        self._scheduler.flush()
        self._beams.refresh(adapter)
        self._encoder.refresh(adapter)
        self._views.drop(adapter)
        if adapter is None and self._linears:
            if self._linears.drop():  # before the new are made
                self._runner.release_weights()
            self._pack()
        if adapter is None:
            self._capture_ahead()

    def sleep(self, *, discard: bool) -> None:
        self._cache.free()
        self.refresh()
        if not self._model.shared:
            self._runner.release_weights()
        self._model.offload(discard=discard)

    def wake_up(self) -> None:
        self._model.restore()
        self._cache.allocate()
        self._pack()
        self._capture_ahead()

    def flush_cache(self) -> None:
        self._scheduler.flush()
        self._encoder.flush()

    def stats(self) -> EngineStats:
        scheduler, allocator, beams = self._scheduler, self._scheduler.allocator, self._beams.stats()
        return EngineStats(
            running=len(scheduler.running) + beams.running,
            waiting=len(scheduler.waiting) + beams.waiting + self._encoder.waiting,
            kv_blocks_used=allocator.num_blocks - allocator.available,
            kv_blocks_total=allocator.num_blocks,
            preemptions=scheduler.preemptions,
        )

    def close(self) -> None:
        self._cache.free()
        self.refresh()
        self._runner.release_weights()
        self._beams.close()

    def _pack(self) -> None:
        is_awake = bool(self._cache.layers)
        if self._linears and is_awake and self._model.is_on_device:
            self._linears.pack()

    def _capture_ahead(self) -> None:
        """Now, while the caller waits: CUDA lets no thread synchronise a device on which a capture is under way."""
        model = self._model
        is_idle = self._cache.layers and not self._scheduler.running
        if not (is_idle and devices.is_cuda(model.device) and not model.shared and model.is_on_device):
            return  # a trainer that shares its tensors waits for each request anyway
        if isinstance(self._runner, GraphRunner):
            with inference_on(model.device):
                self._runner.capture_all(self._views.get(None))

    def _read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        view = self._views.get(adapter)
        for weight in self._views.read_back(adapter):
            packed = unpacked(view, weight.name)
            yield weight if packed is None else replace(weight, tensor=packed)

    def _look(self) -> Iterator[Failure]:
        for job, seen in self._encoder.step(self._wants_images):
            if isinstance(seen, PromptImages):
                self._schedule(job, seen)
            elif isinstance(seen, NotNativeError):
                self._hand_over(job, f"{self.info.name} {seen}, so a request with images")
            else:
                yield Failure(job.id, as_swiftlite_error(seen))

    def _wants_images(self) -> bool:
        """ImageEmbeddings lie on the device until their request has run, so few are made ahead of the scheduler."""
        waiting = (_job_of(self._owners[sequence]).id for sequence in self._scheduler.waiting)
        return not self._sights or len(self._sights.keys() & waiting) < _IMAGES_AHEAD

    def _schedule(self, job: Job, sight: PromptImages | None) -> None:
        owners: dict[Sequence, Sample | ScoreJob] = {}
        new_sequence = partial(Sequence, adapter_id=job.adapter.id if job.adapter else 0)
        if sight:
            self._sights[job.id] = sight
            new_sequence = partial(new_sequence, images=sight.names, rotary_shift=sight.rotary_shift)
        if isinstance(job, ScoreJob):
            owners[new_sequence(list(job.token_ids[:-1]), logits_from=job.start - 1)] = job
        elif isinstance(job, GenerateJob):
            for index in range(job.decoding.n):
                sample = Sample(job, index, list(job.token_ids))
                owners[new_sequence(sample.token_ids, len(job.token_ids) - 1, prompt=job.token_ids)] = sample
        self._sequences[job.id] = [*owners]
        self._owners |= owners
        for sequence in owners:
            self._scheduler.add(sequence)

    def _run(self, step: Step) -> list[Output]:
        """One forward pass for each adapter in the step."""
        by_adapter: defaultdict[Adapter | None, list[Span]] = defaultdict(list)
        for span in step.spans:
            by_adapter[_job_of(self._owners[span.sequence]).adapter].append(span)
        outputs: list[Output] = []
        for adapter, spans in by_adapter.items():
            job_ids = {_job_of(self._owners[member]).id for span in spans for member in (span.sequence, *span.forks)}
            try:
                assert self._cache.layers, "a kernel would write to the freed cache"
                with inference_on(self._model.device):
                    if step.copies:
                        self._cache.copy_blocks(step.copies)
                        step.copies.clear()
                    outputs += [*self._read_logits(spans, self._forward(adapter, spans))]
            except BaseException as error:  # the requests that were not in this pass go on
                outputs += [Failure(job_id, as_swiftlite_error(error)) for job_id in job_ids]
        return outputs

    def _forward(self, adapter: Adapter | None, spans: list[Span]) -> Tensor:
        view = self._views.get(adapter)
        if self._sights and any(sights := [*map(self._sight_within, spans)]):
            return self._runner.run_with_images(view, spans, sights)
        return self._runner.run(view, spans, is_adapted=adapter is not None)

    def _sight_within(self, span: Span) -> PromptImages | None:
        sight = self._sights.get(_job_of(self._owners[span.sequence]).id)
        return sight if sight and span.start < sight.end else None

    def _read_logits(self, spans: list[Span], logits: Tensor) -> Iterator[Output]:
        sampled: list[tuple[int, Sequence, Sample]] = []
        row = 0
        for span in spans:
            count = span.end - span.logits_from
            for sequence in (span.sequence, *span.forks) if count else ():
                if isinstance(owner := self._owners[sequence], Sample):
                    sampled.append((row, sequence, owner))
                    continue
                yield score(logits[row : row + count], owner, first=span.logits_from + 1)
                if span.end == len(sequence.token_ids):
                    self._retire(sequence)
            row += count
        if not sampled:
            return
        rows, sequences, samples = zip(*sampled, strict=True)
        logits = logits if rows == tuple(range(len(logits))) else logits[devices.send(rows, logits.device)]
        for sequence, output in zip(sequences, self._sampler.advance(logits, samples), strict=True):
            if isinstance(output, Token):
                output.cached_tokens = sequence.cached_tokens or 0
                if output.finish_reason is not None:
                    self._retire(sequence)
            yield output

    def _retire(self, sequence: Sequence) -> None:
        if self._owners.pop(sequence, None) is not None:
            self._scheduler.remove(sequence)

    def _hand_over(self, job: Job, what: str) -> None:
        self._notices.log(f"{what} runs through model.generate, which is slower.")
        self._beams.add(job)


def _is_beam_search(job: Job) -> bool:
    return isinstance(job, GenerateJob) and job.decoding.num_beams > 1


def _job_of(owner: Sample | ScoreJob) -> Job:
    return owner.job if isinstance(owner, Sample) else owner

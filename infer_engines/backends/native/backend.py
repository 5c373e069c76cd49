"""The native backend and its step: schedule, execute, read the step before, and sample."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.base import Failure, GenerateJob, Job, ModelInfo, Output, ScoreJob, Scores, Token
from infer_engines.backends.local import LocalBackend
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache
from infer_engines.backends.native.graphs.runner import StepLimits
from infer_engines.backends.native.routing import PassRouting, RoutingRecorder
from infer_engines.backends.native.runner import inference_on, scheduler_for
from infer_engines.backends.native.scheduler import Sequence, Span, Step
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.backends.native.startup.memory import CacheBudget
from infer_engines.backends.native.vision.encoder import ImageEncoder
from infer_engines.backends.native.vision.image_embeddings import PromptImages
from infer_engines.backends.native.worker import DraftWeights, ModelWorker
from infer_engines.errors import EngineError, UnsupportedError, as_swiftlite_error
from infer_engines.logs import logger
from infer_engines.lora import Adapter, Weight
from infer_engines.models.local import LocalModel
from infer_engines.protocol import Capability, EngineStats
from infer_engines.sampling.extras import check_extras
from infer_engines.sampling.sampler import Draw, Sample, Sampler

_IMAGES_AHEAD = 8  # requests


@dataclass(slots=True)
class Pass:
    """One forward pass, from its launch until the host has read its tokens."""

    adapter: Adapter | None
    spans: list[Span]
    logits: Tensor | None = None  # until they are sampled
    error: BaseException | None = None  # in their place
    routing: PassRouting | None = None
    draw: Draw | None = None
    drawing: list[Sequence] = field(default_factory=list)  # for each row of the draw

    def sequences(self) -> list[Sequence]:
        return [sequence for span in self.spans for sequence in (span.sequence, *span.forks)]


class NativeBackend(LocalBackend):
    name = "native"

    def __init__(
        self,
        model: LocalModel,
        info: ModelInfo,
        cache: KVCache,
        budget: CacheBudget,
        kernels: KernelSelection,
        limits: StepLimits,
        *,
        overlap: bool,
        draft: DraftWeights | None = None,
    ) -> None:
        max_num_seqs, max_batch_tokens = budget.max_num_seqs, budget.max_batch_tokens
        super().__init__(model, info, max_num_seqs)
        self._routing = self._record_routing(cache, max(max_batch_tokens, max_num_seqs))
        self.worker = ModelWorker(model, cache, budget, kernels, limits, self._routing, draft)
        self.scheduler = scheduler_for(cache, max_num_seqs, max_batch_tokens)
        self._sampler = Sampler(info, model.device, kernels.sampling)
        self._encoder = ImageEncoder(model, info, kernels.use_kernels_)
        self._sequences: dict[int, list[Sequence]] = {}  # by job id, in the order of the samples
        self._filled_device: torch.device | None = None
        self._overlap = overlap
        self._unread: list[Pass] = []  # of the last step
        with self.worker.stream.joined():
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
        with self.worker.stream.current():
            outputs = [*self._encode_images(), *self._fail_too_long()]
            with inference_on(self._model.device):
                return outputs + self._advance()

    def drain(self) -> list[Output]:
        with self.worker.stream.current(), inference_on(self._model.device):
            outputs = self._read()
        self.worker.stream.wait()  # for a pass that had nothing to read
        return outputs

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self._forget(job_id, index)
        if self._unread and not self._sequences:  # no step may follow
            with contextlib.suppress(RuntimeError):  # the device's, which the next request will meet
                self.drain()

    def stats(self) -> EngineStats:
        scheduler, allocator = self.scheduler, self.scheduler.allocator
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + self._encoder.waiting,
            kv_blocks_used=allocator.num_blocks - allocator.available,
            kv_blocks_total=allocator.num_blocks,
            preemptions=scheduler.preemptions,
            forward_passes=self.worker.forward_passes,
            graph_replays=self.worker.graph_replays,
        )

    def flush_cache(self) -> None:
        self.scheduler.flush()
        self._encoder.flush()

    def refresh(self, adapter: Adapter | None = None) -> None:
        with self.worker.stream.joined():
            self._drop_caches(adapter)
            self.worker.refresh(adapter)
            self.worker.capture_graphs()

    def sleep(self, *, discard: bool) -> None:
        with self.worker.stream.joined():
            self._drop_caches(None)
            self._filled_device = None
            self.worker.sleep(discard=discard)

    def wake_up(self) -> None:
        with self.worker.stream.joined():
            self.worker.wake_up()
            self.scheduler.resize(self.worker.cache.num_blocks)
            self._filled_device = self._model.device if self.worker.budget.fills_device else None
            self.worker.capture_graphs()

    def shrink_cache(self) -> None:
        if self._filled_device is not None:
            self._filled_device = None
            with self.worker.stream.joined():
                self.worker.shrink_cache()
                self.scheduler.resize(blocks := self.worker.cache.num_blocks)
                self.worker.capture_graphs()  # those that went with a pool of states
            logger.info("The KV cache holds %d tokens until the next wake-up, to leave room.", blocks * BLOCK_SIZE)

    def close(self) -> None:
        self._unread = []
        with self.worker.stream.joined():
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
        self._sampler.clear()

    def _encode_images(self) -> Iterator[Failure]:
        for job, encoded in self._encoder.step(self._wants_images):
            if isinstance(encoded, PromptImages):
                self._enqueue(job, encoded)
            else:
                yield Failure(job.id, as_swiftlite_error(encoded))

    def _fail_too_long(self) -> Iterator[Output]:
        """Only while it is awake beside a trainer can an engine's cache be smaller than its context."""
        tokens = self.worker.cache.num_blocks * BLOCK_SIZE
        if tokens < self.info.max_model_len and self.scheduler.too_long():
            yield from self.drain()  # its last token may be a stop id
            reason = (
                f"the request needs more than the {tokens} tokens that the KV cache holds while it leaves room for the "
                "trainer: call sleep() and wake_up() before generating, or load the engine with kv_cache_bytes"
            )
            for job_id in {sequence.job.id for sequence in self.scheduler.too_long()}:
                self._forget(job_id)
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
            sequences = [Sequence(list(prompt), len(prompt) - 1, job, images, each, prompt) for each in samples]
        self._sequences[job.id] = sequences
        for sequence in sequences:
            self.scheduler.add(sequence)

    def _advance(self) -> list[Output]:
        """With overlap, it returns the tokens of the step before, and leaves the device at work on this one."""
        passes = self._execute(self.scheduler.schedule())
        outputs = self._read()  # before sampling, which so has every earlier id on the host
        outputs += self._sample(passes)
        return outputs if self._overlap else outputs + self._read()

    def _execute(self, step: Step) -> list[Pass]:
        """Launches a forward pass for each adapter. If one raises, the requests that are not in it go on."""
        if drawn := [each.draw.token_ids for each in self._unread if each.draw]:
            step.drawn = (torch.cat(drawn) if len(drawn) > 1 else drawn[0]).int()
        if self._routing:
            self._routing.begin(step)
        passes = [Pass(adapter, spans) for adapter, spans in step.by_adapter().items()]
        for each in passes:
            try:
                logits = self.worker.execute(each.adapter, each.spans, step)
                each.routing = self._routing.download(each.spans) if self._routing else None
                each.logits = logits if each is passes[-1] else logits.clone()  # the next may overwrite them
            except BaseException as error:
                each.error = error
        return passes

    def _sample(self, passes: list[Pass]) -> list[Output]:
        """Launches their draws, and returns their scores and failures."""
        outputs: list[Output] = []
        self._unread = passes
        for each in passes:
            try:
                outputs += self._launch_draw(each) if each.error is None else self._fail(each.sequences(), each.error)
            except BaseException as error:
                outputs += self._fail(each.sequences(), error)
            each.logits = each.error = None
        drawing = [sequence for each in passes for sequence in each.drawing]
        for index, sequence in enumerate(drawing, -len(drawing)):
            sequence.token_ids.append(index)
            if (sample := sequence.sample) and sample.generated + 1 >= sample.job.max_tokens:
                self.scheduler.remove(sequence)  # whatever its last token is, the next step can have its place
        return outputs

    def _launch_draw(self, forward: Pass) -> list[Output]:
        """For the sequences that generate. Those that are being scored get their logprobs at once."""
        logits = forward.logits
        assert logits is not None
        scores: list[Output] = []
        rows, drawing, samples = [], [], []
        row = 0
        for span in forward.spans:
            count = span.end - span.logits_from
            for sequence in (span.sequence, *span.forks) if count else ():
                if sequence.has_ended:
                    continue
                if sequence.sample is not None:
                    rows.append(row)
                    drawing.append(sequence)
                    samples.append(sequence.sample)
                elif isinstance(sequence.job, ScoreJob):
                    scores.append(self._sampler.score(logits[row : row + count], sequence.job, span.logits_from + 1))
                    if isinstance(scores[-1], Scores) and span.end == len(sequence.token_ids):
                        self._end(sequence)
            row += count
        if rows:
            logits = logits if rows == [*range(len(logits))] else logits[devices.send(rows, logits.device)]
            forward.draw, forward.drawing = self._sampler.launch(logits, samples), drawing
        return self._drop_failed(scores)

    def _read(self) -> list[Output]:
        """Waits for the tokens of the last step that was sampled. The next may have been launched."""
        outputs: list[Output] = []
        passes, self._unread = self._unread, []
        for each in passes:
            try:
                outputs += self._drop_failed(self._read_tokens(each))
            except BaseException as error:  # those that have started since may have reused its blocks
                running = [sequence for sequence in self.scheduler.running if sequence.job.adapter is each.adapter]
                outputs += self._fail([*each.sequences(), *running], error)
        return outputs

    def _read_tokens(self, forward: Pass) -> list[Output]:
        if self._routing and forward.routing:
            self._routing.store(forward.routing)
        outputs: list[Output] = []
        tokens = self._sampler.read(forward.draw) if forward.draw else ()
        for sequence, output in zip(forward.drawing, tokens, strict=True):
            if sequence.has_ended:
                if isinstance(output, Failure):  # past its end, so it fails nobody, but the pass may have left NaN
                    self.scheduler.flush()
                continue
            outputs.append(output)
            if isinstance(output, Token):
                output.cached_tokens = sequence.cached_tokens or 0
                if self._routing and forward.routing and sequence.job.wants_routing:
                    output.routing = self._routing.routing_of(forward.routing, sequence)
                self.scheduler.resolve(sequence, output.token_id)
                if output.finish_reason is not None:
                    self._end(sequence)
        return outputs

    def _fail(self, sequences: Iterable[Sequence], error: BaseException) -> list[Output]:
        self.scheduler.flush()  # even if all their jobs are gone
        job_ids = dict.fromkeys(sequence.job.id for sequence in sequences if sequence.job.id in self._sequences)
        return self._drop_failed([Failure(job_id, as_swiftlite_error(error)) for job_id in job_ids])

    def _drop_failed(self, outputs: list[Output]) -> list[Output]:
        """Forgets the jobs that fail among these outputs, and returns them all."""
        if failed := {output.job_id for output in outputs if isinstance(output, Failure)}:
            self.scheduler.flush()  # blocks were published that may hold NaN, or nothing at all
        for job_id in failed:
            self._forget(job_id)
        return outputs

    def _forget(self, job_id: int, index: int | None = None) -> None:
        if index is None:
            self._encoder.cancel(job_id)
            sequences = self._sequences.pop(job_id, [])
        else:
            sequences = self._sequences.get(job_id, [])[index : index + 1]
        for sequence in sequences:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.has_ended = True
        self.scheduler.remove(sequence)

"""Steps replayed from graphs, one for each bucket of sizes, captured at its first use.

A graph reads fixed addresses: the step's integers from one buffer, the cache through `KVCache.addresses`, and the
weights where they lie. So it outlives updates in place and a freed cache, and is captured again if a weight moves.
It also reads the pool of states, and must be dropped with that.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.attention.interface import AttentionKernel
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.attention.metadata import BatchMetadata, Bucket, GraphPacker
from infer_engines.backends.native.graphs.buckets import Buckets
from infer_engines.backends.native.graphs.host_reads import host_reads_refused
from infer_engines.backends.native.graphs.module_signature import hooks_of, signature_of
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Span
from infer_engines.backends.native.state import mixers
from infer_engines.errors import EngineError
from infer_engines.logs import logger
from infer_engines.models.lora_forward import lora_forward_of

Replay = Callable[[], object]

# Their hooks only cast, or serve training. Anybody else's may count or print, which a replay would skip.
_KNOWN_HOOKS = ("infer_engines.", "transformers.", "peft.")


class StepLimits(NamedTuple):
    max_num_seqs: int
    max_batch_tokens: int
    max_model_len: int
    unpadded: int = 0  # up to this many sequences that decode, each number has a graph of its own


class Recorder(Protocol):
    largest_batch: int
    largest_mixed_step: int  # tokens

    @staticmethod
    def waits_refused() -> contextlib.AbstractContextManager[None]:
        """Raises if the host waits for the device in the block."""

    def capture(self, step: Callable[[], None]) -> Replay: ...


class GraphRunner(Runner):
    """A bucket whose capture fails runs without a graph until the next view, or raises if graphs are `required`."""

    def __init__(
        self,
        cache: KVCache,
        kernel: AttentionKernel,
        recorder: type[Recorder],
        limits: StepLimits,
        *,
        required: bool = False,
    ) -> None:
        super().__init__(cache, kernel)
        self.failure: str | None = None  # the latest reason for which a step has had no graph
        self._new_recorder = recorder
        self._required = required
        self._max_model_len = limits.max_model_len
        # A mixer's Python depends on the length of each prefill chunk.
        tokens = 0 if cache.states else recorder.largest_mixed_step
        tokens = min(tokens, limits.max_batch_tokens, limits.max_num_seqs * limits.max_model_len)
        sequences = min(limits.max_num_seqs, recorder.largest_batch)
        self._buckets = Buckets(sequences, tokens, self.tile_tokens, limits.unpadded)
        self._code: object = None
        self._dry_runs: dict[Bucket, Tensor] = {}  # the logits of each, on the meta device. They hold for `_code`
        self.release_weights()

    def release_weights(self) -> None:
        self._graphs: dict[Bucket, Replay] = {}
        self._failures: dict[Bucket, str] = {}
        self._recorder: Recorder | None = None
        self._packer: GraphPacker | None = None
        self._logits: Tensor | None = None
        self._view: Any = None  # the graphs read its buffers
        self._addresses: list[int] | None = None
        self._hook: Any = None  # one that a replay must not skip
        self._pinned: list[Tensor] = []
        self._latest: Callable[[], Any] = lambda: None

    def run(self, view: Any, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        if (bucket := self._bucket_for(view, spans)) is None:
            return super().run(view, spans, drawn)
        with self.advancing_states(spans, bucket.spans) as is_padded:
            if not is_padded:
                return self.forward(view, spans, self.packer.pack(spans).feed_(drawn))
            batch = self._pad(spans, bucket).feed_(drawn)
            rows = sum([span.end - span.logits_from for span in spans])
            if bucket not in self._graphs:
                self._try_to_capture(bucket, batch)
            if self._has_failed(bucket):
                return self.forward(view, (), batch)[:rows]
            self._graphs[bucket]()
            self.replays += 1
            assert self._logits is not None
            return self._logits[:rows]

    def capture_all(self, view: Any) -> None:
        self._check_view(view)
        states = self.cache.states
        for bucket in self._buckets.all if self._hook is None else ():
            if bucket in self._graphs or bucket in self._failures:
                continue
            if states is None:
                self._try_to_capture(bucket, self._pad((), bucket))
            elif bucket.spans <= states.rows:
                with mixers.StateBatch(states, (), bucket.spans, for_graph=True).current():
                    self._try_to_capture(bucket, self._pad((), bucket))

    def _bucket_for(self, view: Any, spans: Sequence[Span]) -> Bucket | None:
        if (bucket := self._buckets.for_step(spans)) is None:
            return None
        if self.cache.states and not all(map(mixers.decodes, spans)):
            return None
        self._check_view(view)
        return bucket if self._hook is None and not self._has_failed(bucket) else None

    def _has_failed(self, bucket: Bucket) -> bool:
        if bucket in self._failures and self._required:
            raise EngineError(
                f"the engine has graphs=True, and no graph for {bucket.tokens} tokens: {self._failures[bucket]}"
            )
        return bucket in self._failures

    def _check_view(self, view: Any) -> None:
        """There is a new view after each update, and whenever a sharing engine has been idle."""
        if view is self._latest():
            return
        code, addresses = _view_signature(view)
        if code != self._code:
            self._code, self._dry_runs, self._addresses = code, {}, None
        if addresses != self._addresses or not _same_buffers(view, self._view):
            self.release_weights()
            self._view, self._addresses = view, addresses
            # Or a trainer that replaces a tensor under a running request would crash the process.
            self._pinned = [tensor.detach() for tensor in view.parameters() if tensor.is_cpu]
            self._hook = next((hook for hook in _hooks(view) if not _is_known(hook)), None)
            if self._hook is not None:
                self._report(f"the model has the hook {getattr(self._hook, '__name__', type(self._hook).__name__)}")
        self._latest, self._failures = weakref.ref(view), {}

    def _pad(self, spans: Sequence[Span], bucket: Bucket) -> BatchMetadata:
        self._packer = self._packer or GraphPacker(self.cache, self._buckets.all, self._max_model_len)
        return self._packer.pad(spans, bucket)

    def _try_to_capture(self, bucket: Bucket, batch: BatchMetadata) -> None:
        with contextlib.ExitStack() as restore:  # which may not fail unnoticed
            try:
                if states := self.cache.states:
                    restore.enter_context(states.kept(bucket.spans))  # each pass advances them
                self._graphs[bucket] = self._capture(bucket, batch)
            except RuntimeError as error:
                self._report(str(error))
                self._failures[bucket] = str(error)

    def _capture(self, bucket: Bucket, batch: BatchMetadata) -> Replay:
        view = self._view
        if bucket not in self._dry_runs:  # first, as a capture that fails half way can leave CUDA's state broken
            with self._new_recorder.waits_refused(), host_reads_refused():
                logits = self.forward(view, (), batch)
            self._dry_runs[bucket] = torch.empty_like(logits, device="meta")
            del logits
        if self._logits is None:
            like, rows = self._dry_runs[bucket], max(each.spans for each in self._buckets.all)
            self._logits = like.new_empty(rows, like.shape[1], device=self.cache.device)
        target = self._logits[: bucket.spans]

        def step() -> None:
            target.copy_(self.forward(view, (), batch))

        recorder, self._recorder = self._recorder or self._new_recorder(), None
        replay = recorder.capture(step)
        self._recorder = recorder  # after a failure, its pool of memory may take no other capture
        return replay

    def _report(self, reason: str) -> None:
        """Once for all the buckets of a view, and not again for the next if the reason stays."""
        if not self._failures and reason != self.failure:
            level = logging.WARNING if devices.is_cuda(self.cache.device) else logging.INFO  # a CPU loses little
            logger.log(level, "The native engine runs steps without graphs, which is slower: %s.", reason)
        self.failure = reason


def _hooks(view: Any) -> list[Any]:
    return [hook for module in view.modules() for hook in hooks_of(module)]


def _is_known(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_KNOWN_HOOKS)


def _view_signature(view: Any) -> tuple[object, list[int]]:
    """All that a graph has baked in: what decides the operators that run, and the addresses that they read."""
    modules, addresses = [], []
    for module in view.modules():
        stored = [t for name, t in module._buffers.items() if name not in module._non_persistent_buffers_set]
        loras = forward.loras if (forward := lora_forward_of(module)) else ()
        found = *module._parameters.values(), *stored, *(t for lora in loras for t in lora.tensors().values())
        tensors = [t for t in found if t is not None]
        layouts = [(t.shape, t.stride(), t.dtype) for t in tensors]
        modules.append((signature_of(module), layouts, [lora.scale for lora in loras]))
        addresses += [t.data_ptr() for t in tensors]
    return (modules, _hooks(view)), addresses


def _same_buffers(view: Any, other: Any) -> bool:
    """Each view has its own copies of those that are not saved, such as the rotary frequencies and DoRA's norms."""
    ours, theirs = _buffers(view), _buffers(other)
    return len(ours) == len(theirs) and all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def _buffers(view: Any) -> list[Tensor]:
    forwards = filter(None, map(lora_forward_of, view.modules()))
    return [*view.buffers(), *(scale for forward in forwards for scale in forward.output_scales if scale is not None)]

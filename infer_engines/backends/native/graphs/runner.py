"""Decode steps replayed from graphs, one for each bucket of batch sizes, captured at its first use.

A graph reads fixed addresses: the step's integers from one buffer, the cache through `KVCache.addresses`, and the
weights where they lie. So it outlives updates in place and a freed cache, and is captured again if a weight moves.
It also reads the pool of states, and must be dropped with that.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.attention.interface import AttentionKernel
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.attention.metadata import BatchMetadata, Bucket, GraphPacker
from infer_engines.backends.native.graphs.host_reads import host_reads_refused
from infer_engines.backends.native.graphs.module_signature import hooks_of, signature_of
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Span, bucket_of
from infer_engines.backends.native.state import mixers
from infer_engines.logs import logger
from infer_engines.models.lora_forward import lora_forward_of

Replay = Callable[[], object]

# Their hooks only cast, or serve training. Anybody else's may count or print, which a replay would skip.
_KNOWN_HOOKS = ("infer_engines.", "transformers.", "peft.")


class Recorder(Protocol):
    largest_batch: int

    def capture(self, step: Callable[[], None]) -> Replay: ...


class GraphRunner(Runner):
    def __init__(
        self, cache: KVCache, kernel: AttentionKernel, recorder: type[Recorder], max_num_seqs: int, max_model_len: int
    ) -> None:
        super().__init__(cache, kernel)
        self._new_recorder = recorder
        self._largest = min(bucket_of(max_num_seqs), recorder.largest_batch)
        self._max_model_len = max_model_len
        self.release_weights()

    def release_weights(self) -> None:
        self.disabled_reason: str | None = None
        self._replays: dict[int, Replay] = {}
        self._recorder: Recorder | None = None
        self._packer: GraphPacker | None = None
        self._logits: Tensor | None = None
        self._view: Any = None  # the graphs read its buffers
        self._signature: object = None
        self._pinned: list[Tensor] = []
        self._latest: Callable[[], Any] = lambda: None

    def run(self, view: Any, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        decodes = all(span.logits_from == span.start == span.end - 1 for span in spans)
        states = self.cache.states
        if not decodes or len(spans) > self._largest or (states and not all(map(mixers.decodes, spans))):
            return super().run(view, spans, drawn)
        self._check_view(view)
        with self.advancing_states(spans, None if self.disabled_reason else bucket_of(len(spans))) as is_padded:
            if not is_padded:
                return self.forward(view, spans, self.packer.pack(spans).feed_(drawn))
            batch = self._pad(spans, bucket_of(len(spans))).feed_(drawn)
            if (replay := self._graph_for(batch)) is None:
                return self.forward(view, (), batch)[: len(spans)]
            replay()
            assert self._logits is not None
            return self._logits[: len(spans)]

    def capture_all(self, view: Any) -> None:
        self._check_view(view)
        states = self.cache.states
        sizes = {bucket_of(count + 1) for count in range(self._largest)} - self._replays.keys()
        for size in sorted(sizes, reverse=True):
            if states is None:
                self._graph_for(self._pad((), size))
            elif size <= states.rows:
                with mixers.StateBatch(states, (), size, for_graph=True).current():
                    self._graph_for(self._pad((), size))

    def _check_view(self, view: Any) -> None:
        """There is a new view after each update, and whenever a sharing engine has been idle."""
        if view is not self._latest():
            if (signature := _view_signature(view)) != self._signature or not _same_buffers(view, self._view):
                self.release_weights()
                self._view, self._signature = view, signature
                # Or a trainer that replaces a tensor under a running request would crash the process.
                self._pinned = [tensor.detach() for tensor in view.parameters() if tensor.is_cpu]
            self._latest = weakref.ref(view)

    def _pad(self, spans: Sequence[Span], size: int) -> BatchMetadata:
        if self._packer is None:
            self._packer = GraphPacker(self.cache, [Bucket(self._largest, self._largest, 1)], self._max_model_len)
        return self._packer.pad(spans, Bucket(size, size, 1))

    def _graph_for(self, batch: BatchMetadata) -> Replay | None:
        size, states = len(batch.token_ids), self.cache.states
        if size not in self._replays and self.disabled_reason is None:
            try:
                with states.kept(size) if states else contextlib.nullcontext():  # each pass advances them
                    self._replays[size] = self._capture(batch)
            except RuntimeError as error:
                self.disabled_reason = str(error)
                level = logging.WARNING if devices.is_cuda(self.cache.device) else logging.INFO  # a CPU loses little
                logger.log(
                    level, "The native engine decodes without graphs, which is slower: %s.", self.disabled_reason
                )
        return self._replays.get(size)

    def _capture(self, batch: BatchMetadata) -> Replay:
        view = self._view
        if hook := next((hook for hook in _hooks(view) if not _is_known(hook)), None):
            raise RuntimeError(f"the model has the hook {getattr(hook, '__name__', type(hook).__name__)}")
        with host_reads_refused():  # first, as a capture that fails half way can leave CUDA's state broken
            logits = self.forward(view, (), batch)
        if self._logits is None:
            self._logits = logits.new_empty(self._largest, logits.shape[1])
        target = self._logits[: len(logits)]

        def step() -> None:
            target.copy_(self.forward(view, (), batch))

        self._recorder = self._recorder or self._new_recorder()
        return self._recorder.capture(step)


def _hooks(view: Any) -> list[Any]:
    return [hook for module in view.modules() for hook in hooks_of(module)]


def _is_known(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_KNOWN_HOOKS)


def _view_signature(view: Any) -> object:
    """All that a graph has baked in."""
    modules = []
    for module in view.modules():
        stored = [t for name, t in module._buffers.items() if name not in module._non_persistent_buffers_set]
        loras = forward.loras if (forward := lora_forward_of(module)) else ()
        tensors = [
            (t.data_ptr(), t.shape, t.stride(), t.dtype)
            for t in (*module._parameters.values(), *stored, *(t for lora in loras for t in lora.tensors().values()))
            if t is not None
        ]
        modules.append((signature_of(module), tensors, [lora.scale for lora in loras]))
    return modules, _hooks(view)


def _same_buffers(view: Any, other: Any) -> bool:
    """Each view has its own copies of those that are not saved, such as the rotary frequencies and DoRA's norms."""
    ours, theirs = _buffers(view), _buffers(other)
    return len(ours) == len(theirs) and all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def _buffers(view: Any) -> list[Tensor]:
    forwards = filter(None, map(lora_forward_of, view.modules()))
    return [*view.buffers(), *(scale for forward in forwards for scale in forward.output_scales if scale is not None)]

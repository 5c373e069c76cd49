"""Decoding steps replayed from CUDA graphs, one for each bucket of batch sizes, captured at its first use.

A graph reads fixed addresses: the step's integers from one buffer, the cache through `KVCache.addresses`, and the
weights where they lie. So it outlives updates in place and a freed cache, and is captured again if a weight moves.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from infer_engines.backends.native.attention import KVCache
from infer_engines.backends.native.packing import PackedSpans, buffer_for_decoding, pack
from infer_engines.backends.native.runner import AttentionKernel, Runner
from infer_engines.backends.native.scheduler import Span

logger = logging.getLogger("swiftlite")

Replay = Callable[[], object]

_LARGEST_BUCKET = 512  # past it, a step keeps a GPU busy for longer than its launches take
# Their hooks only cast, or serve training. Anybody else's may count or print, which a replay would skip.
_KNOWN_HOOKS = ("infer_engines.", "transformers.", "peft.")


class Recorder:
    """Captures graphs into one pool of memory, which they can share since they never run at once."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, step: Callable[[], None]) -> Replay:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # cuBLAS sets a stream up at its first use
        graph = torch.cuda.CUDAGraph()
        # By default a capture forbids some CUDA calls to every thread, the trainer's included.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            step()
        return graph.replay


class NotCapturableError(Exception):
    pass


class GraphRunner(Runner):
    is_on_trial = False  # then a capture that fails is an error, and otherwise a warning

    def __init__(self, cache: KVCache, kernel: AttentionKernel, max_num_seqs: int, max_model_len: int) -> None:
        super().__init__(cache, kernel)
        self._largest = min(bucket_of(max_num_seqs), _LARGEST_BUCKET)
        self._buffer = buffer_for_decoding(self._largest, -(-max_model_len // cache.block_size), cache.device)
        self.release_weights()

    def release_weights(self) -> None:
        self._has_failed = False
        self._replays: dict[int, Replay] = {}
        self._recorder: Recorder | None = None
        self._logits: Tensor | None = None
        self._view: Any = None  # the graphs read its buffers
        self._signature: object = None
        self._latest: Callable[[], Any] = lambda: None

    def run(self, view: Any, spans: Sequence[Span], *, is_adapted: bool = False) -> Tensor:
        decodes = all(span.logits_from == span.start == span.end - 1 for span in spans)
        if decodes and not is_adapted and len(spans) <= self._largest:
            self._follow(view)
            if (logits := self._replay(spans)) is not None:
                return logits
        return super().run(view, spans)

    def _follow(self, view: Any) -> None:
        """There is a new view after each update, and whenever a sharing engine has been idle."""
        if view is not self._latest():
            if (signature := _signature(view)) != self._signature or not _same_buffers(view, self._view):
                self.release_weights()
                self._view, self._signature = view, signature
            self._latest = weakref.ref(view)

    def _replay(self, spans: Sequence[Span]) -> Tensor | None:
        if self._has_failed:
            return None
        size = bucket_of(len(spans))
        padded = [*spans, *[spans[0]] * (size - len(spans))]  # a spare row stores the same keys in the same slot again
        packed = pack(padded, self.tile_tokens, self.cache.device, self._buffer)
        if size not in self._replays:
            try:
                self._replays[size] = self._capture(packed)
            except (NotCapturableError, RuntimeError) as error:
                if self.is_on_trial:
                    raise
                self._has_failed = True
                logger.warning("The native engine now decodes without CUDA graphs, which is slower: %s.", str(error))
                return None
        self._replays[size]()
        assert self._logits is not None
        return self._logits[: len(spans)]

    def _capture(self, packed: PackedSpans) -> Replay:
        view = self._view
        if hook := next((hook for hook in _hooks(view) if not _is_known(hook)), None):
            raise NotCapturableError(f"the model has the hook {getattr(hook, '__name__', type(hook).__name__)}")
        # A capture that fails half way can leave CUDA's state broken.
        with _HostReadsRefused():  # type: ignore[no-untyped-call]
            logits = self.forward(view, (), packed)
        if self._logits is None:
            self._logits = logits.new_empty(self._largest, logits.shape[1])
        target = self._logits[: len(logits)]

        def step() -> None:
            target.copy_(self.forward(view, (), packed))

        self._recorder = self._recorder or Recorder()
        return self._recorder.capture(step)


def bucket_of(sequences: int) -> int:
    """1, 2, 4, 8, then two sizes to a doubling."""
    power = 1 << (sequences - 1).bit_length()
    return power * 3 // 4 if 8 < sequences <= power * 3 // 4 else power


class _HostReadsRefused(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        is_masking = name.startswith("index") and any(_is_mask(each) for each in args if isinstance(each, list | tuple))
        if is_masking or name in _HOST_READS:
            raise NotCapturableError(f"the model reads its tensors on the host (in {name}), as experts' routing does")
        return operator(*args, **kwargs or {})


_HOST_READS = {
    *("item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "nonzero_numpy", "argwhere", "masked_select"),
    *("bincount", "_unique2", "unique_consecutive"),
}


def _is_mask(indices: Sequence[Any]) -> bool:
    return any(isinstance(index, Tensor) and index.dtype is torch.bool for index in indices)


def _hooks(view: Any) -> list[Any]:
    return [
        hook
        for module in view.modules()
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    ]


def _is_known(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_KNOWN_HOOKS)


def _signature(view: Any) -> object:
    """What a graph has baked in: where the tensors lie, and settings such as a LoRA's scale and whether it is on."""
    modules = []
    for module in view.modules():
        stored = [t for name, t in module._buffers.items() if name not in module._non_persistent_buffers_set]
        tensors = [
            (t.data_ptr(), t.shape, t.stride(), t.dtype)
            for t in (*module._parameters.values(), *stored)
            if t is not None
        ]
        settings = {name: repr(value) for name, value in vars(module).items() if _is_setting(value)}
        modules.append((type(module), tensors, settings))
    return modules, [id(hook) for hook in _hooks(view)]


def _is_setting(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)


def _same_buffers(view: Any, other: Any) -> bool:
    """Each view has its own copies of those that are not saved, such as the rotary frequencies."""
    ours, theirs = list(view.buffers()), list(other.buffers())
    return len(ours) == len(theirs) and all(a is b or torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))

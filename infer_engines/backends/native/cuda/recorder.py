"""A step recorded as a CUDA graph."""

import contextlib
import ctypes
import gc
import re
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from infer_engines import devices
from infer_engines.backends.native.graphs.host_reads import HostReadError

_NON_BLOCKING = 1  # or the trainer could not use its default stream during a capture
_WAITED = "called a synchronizing CUDA operation"

_one_at_a_time = threading.Lock()  # torch allows a process one capture, and has one debug mode
_idle_streams: defaultdict[int, list[Any]] = defaultdict(list)  # by device. torch's allocator may refer to them


class CudaRecorder:
    """Its graphs have one pool of memory, which they can share since they never run at once.

    Destroying a graph frees the cuBLAS workspaces of its stream, which the stream's other graphs use. So a recorder has
    a stream to itself, and its graphs go together.
    """

    # Past these, a step keeps a GPU busy for longer than its launches take.
    largest_batch = 512
    largest_mixed_step = 2048  # tokens

    def __init__(self) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._warm_thread: threading.Thread | None = None
        self._idle = _idle_streams[torch.cuda.current_device()]
        self._stream: Any = None
        with _one_at_a_time:
            self._stream = self._idle.pop() if self._idle else _new_stream()
        self._pool = torch.cuda.graph_pool_handle()

    def __del__(self) -> None:
        self._graphs.clear()
        if self._stream is not None:
            self._idle.append(self._stream)

    @staticmethod
    @contextlib.contextmanager
    def waits_refused() -> Iterator[None]:
        """torch's debug mode holds for every thread. So it only warns, and this thread alone makes that an error."""
        filters: Any = warnings.filters
        with _one_at_a_time, contextlib.ExitStack() as undo:
            mode = torch.cuda.get_sync_debug_mode()
            patterns = [("ignore", re.compile(f"{_WAITED}|Synchronization debug mode"))] if mode == 0 else []
            for action, pattern in (*patterns, ("error", _WaitOfThisThread())):
                filters.insert(0, entry := (action, pattern, UserWarning, None, 0))
                undo.callback(_discard, filters, entry)
            undo.callback(torch.cuda.set_sync_debug_mode, mode)
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                yield
            except UserWarning as warning:
                if not str(warning).startswith(_WAITED):
                    raise
                raise HostReadError("an operation that waits for the GPU") from warning

    def capture(self, step: Callable[[], None]) -> Callable[[], object]:
        """Without `torch.cuda.graph`, which waits for the trainer's streams too and frees sleep's pinned memory."""
        with _one_at_a_time:
            if self._warm_thread is not threading.current_thread():
                self._warm_up(step)
            torch.cuda.empty_cache()  # a capture cannot, if it runs short
            self._graphs.append(torch.cuda.CUDAGraph())  # and it stays if it fails
            with torch.cuda.stream(self._stream), _collector_paused():
                # By default a capture forbids some CUDA calls to every thread, the trainer's included.
                self._graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    self._graphs[-1].capture_end()
        return partial(self._replay, len(self._graphs) - 1)

    def _replay(self, index: int) -> None:
        self._graphs[index].replay()

    def _warm_up(self, step: Callable[[], None]) -> None:
        """cuBLAS sets each thread and each stream up at its first use."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                step()
        finally:
            current.wait_stream(self._stream)
        self._warm_thread = threading.current_thread()


class _WaitOfThisThread:
    """Takes the place of the regular expression in a filter of warnings."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread and message.startswith(_WAITED)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold anybody's graph, and CUDA ends a capture in which its thread destroys one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _discard(filters: list[object], entry: object) -> None:
    with contextlib.suppress(ValueError):  # another thread has reset them
        filters.remove(entry)


def _new_stream() -> Any:
    """From the driver, since `torch.cuda.Stream` hands the same 32 to everybody in turn."""
    if torch.version.hip:
        create = ctypes.CDLL("libamdhip64.so").hipStreamCreateWithPriority
    else:
        create = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuStreamCreateWithPriority
    handle = ctypes.c_void_p()
    # A replayed kernel has the priority of the stream that captured it, and not of the one that replays it.
    if status := create(ctypes.byref(handle), _NON_BLOCKING, devices.STREAM_PRIORITY):
        raise RuntimeError(f"the driver gives no stream (error {status})")
    return torch.cuda.ExternalStream(handle.value)

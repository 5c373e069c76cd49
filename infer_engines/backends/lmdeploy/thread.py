"""The thread that LMDeploy runs on, and the lock between the PyTorch engines of one process."""

import asyncio
import contextlib
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar, overload

import torch

from infer_engines import cpu, devices
from infer_engines.engine.futures import SafeFuture
from infer_engines.errors import EngineError

T = TypeVar("T")
_one_engine = threading.Lock()


class EventThread:
    """Its event loop runs only during a call, so the PyTorch engine stands still between our steps.

    LMDeploy's coroutines stay suspended inside inference mode and a CUDA stream, which belong to a thread. So the loop
    cannot move between threads, nor run on a caller's.
    """

    def __init__(
        self, device: torch.device, lock: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    ) -> None:
        self._process_lock = lock
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, args=[device], name="swiftlite-lmdeploy", daemon=True)
        self._thread.start()

    @overload
    def call(self, function: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    def call(self, function: Callable[[], T]) -> T: ...
    def call(self, function: Callable[[], Any]) -> Any:
        future = SafeFuture[Any]()
        with self._lock:
            if self._closed:
                raise EngineError("the engine is closed")
            self._calls.put((function, future))
        cpu.release_workers()
        return future.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._calls.put(None)
        self._thread.join()

    def _serve(self, device: torch.device) -> None:
        with devices.activate(device):
            runner = asyncio.Runner()
            while call := self._calls.get():
                with self._process_lock():
                    _answer(*call, runner.get_loop())
                del call  # it may hold a bucket of weights
            with self._process_lock():
                runner.close()  # which cancels what is left


def _answer(function: Callable[[], Any], future: Future[Any], loop: asyncio.AbstractEventLoop) -> None:
    try:
        result = function()
        future.set_result(loop.run_until_complete(result) if inspect.isawaitable(result) else result)
    except BaseException as error:
        future.set_exception(error)


class ProcessLock:
    """The PyTorch engine keeps its current step, device and ranks once for a whole process.

    This lets one engine run at a time, with those contexts as it left them.
    """

    def __init__(self) -> None:
        from lmdeploy.pytorch.devices.device_manager import DeviceManager
        from lmdeploy.pytorch.distributed import DistManager
        from lmdeploy.pytorch.model_inputs import StepCtxMgrApi

        self._managers = [StepCtxMgrApi(), DistManager(), DeviceManager()]
        self._own: list[Any] | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with _one_engine:
            outside = self._swap_in(self._own)
            try:
                yield
            finally:
                self._own = self._swap_in(outside)

    def _swap_in(self, contexts: list[Any] | None) -> list[Any]:
        before = [manager.current_context() for manager in self._managers]
        for manager, context in zip(self._managers, contexts or before, strict=True):
            manager.set_context(context)
        return before

"""The engine's one thread, and the commands that other threads send it."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

from infer_engines import cpu
from infer_engines.errors import EngineError, as_swiftlite_error

T = TypeVar("T")

# Waits are cut into slices: an untimed one does not see Ctrl-C on Windows or in some notebook kernels.
POLL_SECONDS = 0.1

# The engine thread that the running code is part of. A backend's helper threads inherit it with their context.
_serving: ContextVar[threading.Thread | None] = ContextVar("serving", default=None)


class EngineThread:
    """Calls `step` and then the queued commands, in turn. After a step that returns False it waits for a command."""

    def __init__(self, step: Callable[[], bool], on_exit: Callable[[], None]) -> None:
        self._commands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._closed = False
        self._busy_since: float | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(step, on_exit), name="swiftlite-engine", daemon=True)
        self._thread.start()

    @property
    def pulse(self) -> float:
        """The last time that the thread was known not to be stuck."""
        return self._busy_since or time.monotonic()

    def call(self, command: Callable[[], T]) -> T:
        """Run `command` between two steps and wait for its result."""
        return result_of(self.send(command))

    def send(self, command: Callable[[], T]) -> Future[T]:
        """For a caller that will wait for what the command starts."""
        self.check_open()
        if _serving.get() is self._thread:
            raise EngineError("the engine cannot be called from inside its own forward pass")
        cpu.release_workers()
        return self.post(command)

    def post(self, command: Callable[[], T]) -> Future[T]:
        """Never raises and takes no lock, so a finalizer may call it."""
        future: Future[T] = Future()
        self._commands.put((command, future))
        if self._closed:  # the thread may have emptied the queue for the last time
            self._refuse_commands()
        return future

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("an engine cannot be used in a forked process: load one there")
        if self._closed:
            raise EngineError("the engine is closed")

    def close(self, *, wait: bool = True) -> None:
        self.post(lambda: setattr(self, "_closed", True))
        if wait and _serving.get() is not self._thread:
            self._thread.join()

    def abandon(self) -> None:
        """For a garbage collection, which may run on a daemon thread that closing has to wait for."""
        self.close(wait=not threading.current_thread().daemon)

    def _run(self, step: Callable[[], bool], on_exit: Callable[[], None]) -> None:
        _serving.set(self._thread)
        try:
            while not self._closed:
                self._busy_since = time.monotonic()
                self._run_commands(block=not step())
        finally:
            self._closed = True
            self._refuse_commands()
            on_exit()

    def _run_commands(self, *, block: bool) -> None:
        if block:
            cpu.release_workers()
        # Only those already queued, so that a stream of commands cannot starve the steps.
        for _ in range(max(self._commands.qsize(), block)):
            if self._closed:
                return
            self._busy_since = None
            command, future = self._commands.get()
            self._busy_since = time.monotonic()
            try:
                future.set_result(command())
            except BaseException as error:
                future.set_exception(as_swiftlite_error(error))

    def _refuse_commands(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._commands.get_nowait()[1].set_exception(EngineError("the engine is closed"))


def is_engine_thread() -> bool:
    """Whether the running code is part of any engine's thread."""
    return _serving.get() is not None


def result_of(future: Future[T]) -> T:
    while not future.done():
        wait([future], timeout=POLL_SECONDS)
    return future.result()

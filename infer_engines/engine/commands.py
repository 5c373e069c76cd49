"""The engine's one thread, and the commands that other threads send it."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from infer_engines import cpu
from infer_engines.engine.futures import SafeFuture, check_not_forked
from infer_engines.errors import EngineError, as_swiftlite_error

T = TypeVar("T")

# The engine thread that the running code is part of. A backend's helper threads inherit it with their context.
_serving: ContextVar[threading.Thread | None] = ContextVar("serving", default=None)


class EngineThread:
    """Calls `step` and then the queued commands, in turn. After a step that returns False it waits for a command."""

    def __init__(self, step: Callable[[], bool], on_exit: Callable[[], None], name: str = "swiftlite-engine") -> None:
        self._commands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._closed = False
        self._busy_since: float | None = None
        self._pid = os.getpid()
        self._ended = SafeFuture[None]()
        self._thread = threading.Thread(target=self._run, args=(step, on_exit), name=name, daemon=True)
        self._thread.start()

    @property
    def pulse(self) -> float:
        """The last time that the thread was known not to be stuck."""
        return self._busy_since or time.monotonic()

    def call(self, command: Callable[[], T]) -> T:
        """Run `command` between two steps and wait for its result."""
        return self.send(command).result()

    def send(self, command: Callable[[], T], future: SafeFuture[T] | None = None) -> SafeFuture[T]:
        """For a caller that will wait for what the command starts."""
        self.check_open()
        if _serving.get() is self._thread:
            raise EngineError("the engine cannot be called from inside its own forward pass")
        cpu.release_workers()
        return self.post(command, future)

    def post(self, command: Callable[[], T], future: SafeFuture[T] | None = None) -> SafeFuture[T]:
        """Never raises and takes no lock, so a finalizer may call it. Pass a `future` that has callbacks."""
        future = future or SafeFuture()
        if not self._closed:
            self._commands.put((command, future))
        if self._closed:  # the thread may have emptied the queue for the last time
            _refuse(future)
        return future

    def poster(self, command: Callable[[], object]) -> Callable[[], None]:
        """For one use. It is a single call into C, so no interrupt can keep it from running first in a `finally`."""
        return partial(self._commands.put, (command, Future()))

    def check_not_forked(self) -> None:
        check_not_forked(self._pid)

    def check_open(self) -> None:
        self.check_not_forked()
        if self._closed:
            raise EngineError("the engine is closed")

    def close(self, *, wait: bool = True) -> None:
        # Not through `post`, which could see the flag and refuse this very command while it runs.
        self._commands.put((lambda: setattr(self, "_closed", True), Future()))
        if wait and _serving.get() is not self._thread and os.getpid() == self._pid:
            self._ended.result()  # after an interrupt, `join` takes a running thread for one that has ended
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
            try:
                on_exit()
            finally:
                self._ended.set_result(None)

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
                _refuse(self._commands.get_nowait()[1])


def _refuse(future: Future[Any]) -> None:
    with contextlib.suppress(InvalidStateError):  # it has been run or refused already
        future.set_exception(EngineError("the engine is closed"))


def is_engine_thread() -> bool:
    """Whether the running code is part of any engine's thread."""
    return _serving.get() is not None

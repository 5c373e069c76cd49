"""Waits that Ctrl-C may interrupt at any point.

Python raises an interrupt as a function begins, after a call into C, and at the end of a loop's body. `with lock:` is
safe from that, since a lock's methods are C. A `Future`, `Event`, `Condition` or thread pool takes its lock in Python
and can be left holding it, so a thread that may be the main one shares none of those with another.
"""

import _thread
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, cast

from infer_engines.errors import EngineError

T = TypeVar("T")

# Waits are cut into slices: an untimed one does not see Ctrl-C on Windows or in some notebook kernels.
POLL_SECONDS = 0.1


class SafeFuture(Future[T]):
    """`done`, `result` and `exception` take no lock that the setter needs. Add callbacks before it is shared."""

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()
        self._outcome: tuple[T | None, BaseException | None] | None = None
        self._unset = threading.Lock()
        self._unset.acquire()
        self.add_done_callback(lambda done: cast("SafeFuture[T]", done)._publish())  # noqa: SLF001

    def done(self) -> bool:
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> T:
        value, error = self._wait(timeout)
        if error is None:
            return cast("T", value)
        try:
            raise error
        finally:
            del self, error  # a cycle through the traceback would keep the callers' tensors until a collection

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return self._wait(timeout)[1]

    def _publish(self) -> None:
        error = super().exception()
        self._outcome = super().result() if error is None else None, error
        self._unset.release()

    def _wait(self, timeout: float | None) -> tuple[T | None, BaseException | None]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._outcome is None:
            check_not_forked(self._pid)
            if time.monotonic() > deadline:
                raise TimeoutError
            self._unset.acquire(timeout=POLL_SECONDS)
        return self._outcome


class SafeThread(SafeFuture[T]):
    """A daemon thread that begins at once, and the result of its work."""

    def __init__(self, name: str, work: Callable[[], T]) -> None:
        super().__init__()
        self._thread = threading.Thread(target=self._run, args=[work], name=name, daemon=True)
        _thread.start_new_thread(self._start, ())  # `Thread.start` shares an `Event` with the new thread

    def join(self) -> None:
        """Returns at once on the thread itself, and in a forked process, which does not have it."""
        if os.getpid() == self._pid and threading.current_thread() is not self._thread:
            self.exception()  # after an interrupt, `Thread.join` takes a running thread for one that has ended
            if self._thread.is_alive():
                self._thread.join()

    def _start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self.set_exception(error)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self.set_result(work())
        except BaseException as error:
            self.set_exception(error)


def check_not_forked(pid: int) -> None:
    """A forked process has none of the threads that would answer."""
    if os.getpid() != pid:
        raise EngineError("an engine cannot be used in a forked process: load one there")

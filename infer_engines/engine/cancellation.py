"""The cancellation of a weight update, which counts only if it comes before the first write."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from infer_engines.errors import WeightSyncError

T = TypeVar("T")


class Cancellation:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_cancelled = self._is_writing = False
        self._callbacks: list[Callable[[], object]] = []

    async def run_in_thread(self, update: Callable[[], T]) -> T:
        """A task that is cancelled too late waits for the update's end, and only then raises."""
        running = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, update)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError as cancelled:
            if self.cancel():
                running.cancel()
                raise
            while not running.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            raise cancelled from running.exception()

    def cancel(self) -> bool:
        """Whether it came in time. Any thread may call it."""
        with self._lock:
            self._is_cancelled = not self._is_writing
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()
        return self._is_cancelled

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """For ending a wait that the update is about to begin. Raises if it has been cancelled already."""
        with self._lock:
            self.check()
            if not self._is_writing:
                self._callbacks.append(callback)

    def begin_writing(self) -> None:
        """Raises if the update has been cancelled. Otherwise it no longer can be."""
        with self._lock:
            self.check()
            self._is_writing, self._callbacks = True, []

    def check(self) -> None:
        if self._is_cancelled:
            raise WeightSyncError("the update was cancelled before its first write")

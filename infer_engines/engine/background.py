"""An event loop on a thread of its own, for calls that go on while their caller does something else."""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from infer_engines.engine.futures import SafeFuture, SafeThread

T = TypeVar("T")


class BackgroundLoop:
    """Ctrl-C may interrupt any of its methods. Dropping it closes it."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[SafeFuture[Any], asyncio.Task[Any]] = {}  # used on the loop alone
        closing = asyncio.Event()
        self._stop = partial(_call_soon, self._loop, closing.set)
        weakref.finalize(self, self._stop).atexit = False
        self._thread = SafeThread(name, partial(_run, self._loop, closing, self._tasks))

    def submit(self, work: Coroutine[Any, Any, T], on_done: Callable[[], object] = lambda: None) -> SafeFuture[T]:
        """`on_done` is called on the loop's thread."""
        if self._thread.done():
            self._thread.result()  # raises what has ended it
        future = SafeFuture[T]()
        future.add_done_callback(lambda _: on_done())
        self._loop.call_soon_threadsafe(_start, work, future, self._tasks)
        return future

    def cancel(self, future: SafeFuture[Any]) -> None:
        tasks = self._tasks
        _call_soon(self._loop, lambda: future in tasks and tasks[future].cancel())

    def close(self) -> None:
        """Cancels the calls, and so their requests. A garbage collection may call it, on any thread."""
        self._stop()
        if not sys.is_finalizing():
            self._thread.join()


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(callback)


def _start(
    work: Coroutine[Any, Any, T], future: SafeFuture[T], tasks: dict[SafeFuture[Any], asyncio.Task[Any]]
) -> None:
    def settle(_: object) -> None:
        try:
            future.set_result(tasks.pop(future).result())
        except BaseException as error:
            future.set_exception(error)

    tasks[future] = asyncio.create_task(work)
    tasks[future].add_done_callback(settle)


def _run(
    loop: asyncio.AbstractEventLoop, closing: asyncio.Event, tasks: dict[SafeFuture[Any], asyncio.Task[Any]]
) -> None:
    async def serve() -> None:
        await closing.wait()
        for task in tasks.values():  # these first, since they may want the tasks that they have started to finish
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(serve())

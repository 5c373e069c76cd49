"""Runs a coroutine for a blocking call, on the caller's thread where it can, since environments may need that."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from infer_engines.engine.background import BackgroundLoop

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T], on_interrupt: Callable[[], None] = lambda: None) -> T:
    """Ctrl-C cancels the work. Where that has to wait for running code, `on_interrupt` is called at once."""
    if not _in_event_loop():
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # leaves the thread's own loop as it is
            return _run_task(runner.get_loop().create_task(work), on_interrupt)

    # As in a notebook, where this thread's loop is busy calling us.
    with contextlib.closing(BackgroundLoop("swiftlite-episodes")) as loop:
        return loop.submit(work).result()


def _run_task(task: asyncio.Task[T], on_interrupt: Callable[[], None]) -> T:
    """The first Ctrl-C cancels the task between two callbacks, and a second one raises at once.

    `Runner.run` cancels in the middle of one, and can leave its handler behind, after which Ctrl-C may hang a loop.
    """
    loop, is_interrupted = task.get_loop(), False

    def handler(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loop.call_soon_threadsafe(task.cancel)
        on_interrupt()

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handler)
    try:
        return loop.run_until_complete(task)
    finally:
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_interrupted:
            raise KeyboardInterrupt


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True

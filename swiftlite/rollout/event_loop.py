"""Runs a coroutine for a blocking call, on the caller's thread where it can, since environments may need that."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from infer_engines.engine.background import BackgroundLoop

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    if not _in_event_loop():
        return _run_here(work)

    # As in a notebook, where this thread's loop is busy calling us.
    with contextlib.closing(BackgroundLoop("swiftlite-episodes")) as loop:
        return loop.submit(work).result()


def _run_here(work: Coroutine[Any, Any, T]) -> T:
    """The first Ctrl-C cancels the work between two callbacks, and a second one raises at once.

    `Runner.run` cancels in the middle of one, and can leave its handler behind, after which Ctrl-C may hang a loop.
    """
    loop, is_interrupted = asyncio.new_event_loop(), False

    def on_interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if not loop.is_closed():
            loop.call_soon_threadsafe(lambda: task.cancel())  # which may not exist yet

    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, on_interrupt)
    try:
        with asyncio.Runner(loop_factory=lambda: loop):  # leaves the thread's own loop as it is
            return loop.run_until_complete(task := loop.create_task(work))
    finally:
        if signal.getsignal(signal.SIGINT) is on_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_interrupted:
            raise KeyboardInterrupt from None


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True

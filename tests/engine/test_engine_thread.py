"""The engine's thread as it closes, and what its futures keep alive."""

import contextlib
import gc
import threading
import weakref
from types import SimpleNamespace

from infer_engines.engine.commands import EngineThread
from infer_engines.engine.futures import SafeFuture
from tests.support.engines import PATIENCE


def test_thread_that_closes_before_its_caller_runs_again_ends_without_an_error(monkeypatch):
    errors, is_closed, is_posted = [], threading.Event(), threading.Event()
    monkeypatch.setattr(threading, "excepthook", errors.append)

    class Preempted(EngineThread):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "_closed" and value:
                is_closed.set()
                is_posted.wait(PATIENCE)

    thread = Preempted(step=lambda: False, on_exit=lambda: None)
    commands = thread._commands

    def put(item):
        commands.put(item)
        is_closed.wait(PATIENCE)

    thread._commands = SimpleNamespace(put=put, get=commands.get, get_nowait=commands.get_nowait, qsize=commands.qsize)
    thread.close(wait=False)
    is_posted.set()
    thread.close()
    assert not errors


def test_error_of_a_future_frees_the_locals_of_its_caller_without_a_collection():
    def failed():
        future = SafeFuture()
        future.set_exception(ValueError())
        return future

    def caller():
        held = set()
        with contextlib.suppress(ValueError):
            failed().result()
        return weakref.ref(held)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()

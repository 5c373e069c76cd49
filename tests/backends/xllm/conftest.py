import contextlib
import signal

import pytest

import tests.backends.xllm.target  # noqa: F401, as it puts the stand-in on the path
from infer_engines.backends.xllm import loading
from swiftlite import load_engine


@pytest.fixture
def here(monkeypatch):
    """Runs the backend in this process, where it starts at once and a test can reach the stand-in."""
    monkeypatch.setattr(loading, "in_child", lambda _, start, request, options: start(request, **options))
    monkeypatch.setattr(signal, "signal", lambda *_: None)


@pytest.fixture
def start(here):
    """An engine, and xLLM's master under it."""
    import xllm_export

    with contextlib.ExitStack() as engines:

        def start(model, **options):
            engine = engines.enter_context(load_engine(model, "xllm", **{"block_size": 16} | options))
            return engine, xllm_export.masters.pop()

        yield start

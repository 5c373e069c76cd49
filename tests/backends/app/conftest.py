import contextlib
import os
import shutil
import socket
import threading
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from swiftlite import RequestConfig, load_engine
from swiftlite.app.models import EngineModel
from swiftlite.app.page import Page, PageOptions
from swiftlite.app.server import Server
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.cli.app import private_gradio
from swiftlite.server.origins import HostPolicy
from swiftlite.templates.prompting import Prompting
from tests.backends.app.tabs import Tab
from tests.support import models
from tests.support.engines import PATIENCE, wait_until

QUIET_BROWSER = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="session")
def browser():
    if not (program := os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("These tests need Chromium: `apt-get install chromium`, or set CHROMIUM to it.", pytrace=False)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET_BROWSER)


@pytest.fixture
def open_tab(browser):
    """No tab may have asked another host for anything, or tried to."""
    tabs = []

    def open_tab(url):
        tabs.append(Tab(browser, url))
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.close()
    assert [request for tab in tabs for request in tab.foreign] == []


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """Its context is so long that an answer which is not stopped outlasts any test."""
    folder = models.save(models.tiny(max_position_embeddings=2**18), tmp_path_factory.mktemp("long"))
    with load_engine(folder, device="cpu", dtype="float32", kv_cache_bytes=2**29) as engine:
        yield engine


@dataclass
class Site:
    url: str
    uploads: Path
    asked: list = field(default_factory=list)  # each request that reached the engine, with its config


@pytest.fixture
def show():
    """A model's page, from a thread of this process."""
    with contextlib.ExitStack() as stack:

        def show(model, *, takes_images=False, allowed_hosts=()):
            uploads = stack.enter_context(private_gradio())
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            page = Page(model, PageOptions("tiny", takes_images), uploads)
            server = Server(page, uploads, HostPolicy(allowed=allowed_hosts))
            thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
            thread.start()
            stack.callback(thread.join, PATIENCE)
            stack.callback(setattr, server, "should_exit", True)
            wait_until(lambda: server.started)
            return Site(f"http://127.0.0.1:{listener.getsockname()[1]}", uploads)

        yield show


@pytest.fixture
def serve(show, monkeypatch):
    """An engine's page, which notes what the engine is asked."""

    def serve(engine, *, takes_images=False, system=None, allowed_hosts=(), **settings):
        def stream_async(request, config, **options):
            site.asked.append((request, config))
            return engine.stream(request, config, **options)

        monkeypatch.setattr(engine, "stream_async", stream_async)
        runner = BatchRunner(engine, RequestConfig(**settings), Prompting(system=system))
        site = show(EngineModel(runner, "tiny"), takes_images=takes_images, allowed_hosts=allowed_hosts)
        return site

    return serve

"""Servers on a free loopback port: a real `swift deploy`, or an engine of the test's own on a thread."""

import contextlib
import os
import select
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from typing import IO

from swiftlite import RequestConfig
from swiftlite.server.models import Model, Models
from swiftlite.server.running import Server, listen, url_of
from swiftlite.server.service import Service
from swiftlite.server.settings import Settings
from tests.support.engines import PATIENCE
from tests.support.programs import SWIFT


@dataclass
class Deployed:
    url: str
    process: subprocess.Popen
    stderr: IO[bytes]

    def log(self):
        return os.pread(self.stderr.fileno(), 2**24, 0).decode(errors="replace")


@contextlib.contextmanager
def deployed(model, *flags, variables=None):
    command = [SWIFT, "deploy", "--model", model, "--port", "0", *flags]
    with tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            env=os.environ | (variables or {}),
        )
        server = Deployed("", process, stderr)
        with process:
            try:
                ready = process.stdout.readline() if select.select([process.stdout], [], [], 3 * PATIENCE)[0] else ""
                assert ready.startswith("Serving"), server.log()
                server.url = ready.split()[-1]
                yield server
            finally:
                process.terminate()
                try:
                    process.wait(PATIENCE)
                finally:
                    process.kill()


@dataclass
class Served:
    url: str
    service: Service
    server: Server
    thread: threading.Thread


@contextlib.contextmanager
def served(engine, *adapters, base=None, defaults=None, **settings):
    """The model is called `tiny`. The engine stays open, unless a request outlasts the shutdown."""
    models = Models(engine, base or Model("tiny"), *adapters)
    service = Service(engine, models, Settings(**{"shutdown_timeout": 10} | settings), defaults or RequestConfig())
    started = threading.Event()
    server = Server(service, started.set)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            assert started.wait(PATIENCE)
            yield Served(url_of(listener), service, server, thread)
        finally:
            server.handle_exit()
            thread.join(PATIENCE)
            assert not thread.is_alive()

"""Servers on a free loopback port: a real `swift deploy`, or an engine of the test's own on a thread."""

import contextlib
import json
import os
import select
import socket
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from typing import IO

import httpx
from prometheus_client.parser import text_string_to_metric_families

from swiftlite import RequestConfig
from swiftlite.server.models import Model, Models
from swiftlite.server.running import Server, listen, url_of
from swiftlite.server.service import Service
from swiftlite.server.settings import Settings
from tests.support.engines import PATIENCE
from tests.support.programs import SWIFT

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}

_http = httpx.Client(timeout=PATIENCE, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


@dataclass
class Address:
    url: str

    def get(self, path, **options):
        return _http.get(self.url + path, **options)

    def post(self, path, body=None, **options):
        return _http.post(self.url + path, json=body, **options)

    def begin(self, path, body, *, withheld=0, key="none"):
        """A socket on which a request has been sent but for its last `withheld` bytes, and nothing read."""
        data, address = json.dumps(body).encode(), httpx.URL(self.url)
        connection = socket.create_connection((address.host, address.port), PATIENCE)
        headers = [f"Host: {address.host}", f"Authorization: Bearer {key}", f"Content-Length: {len(data)}"]
        head = "\r\n".join([f"POST {path} HTTP/1.1", *headers, "", ""])
        connection.sendall(head.encode() + data[: len(data) - withheld])
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"swiftlite_{name}"]
        assert samples or labels, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def is_idle(self):
        held = ("requests_admitted", "sequences_running", "sequences_waiting", "kv_blocks_used")
        return not any(map(self.metric, held))


def refusal(response):
    """The status and code of an error, which must have OpenAI's shape."""
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


def events_of(text):
    *events, last = [event.removeprefix("data: ") for event in text.removesuffix("\n\n").split("\n\n")]
    assert last == "[DONE]"
    return [*map(json.loads, events)]


@dataclass
class Deployed(Address):
    process: subprocess.Popen
    stderr: IO[bytes]
    last_log: str = ""

    def log(self):
        if not self.stderr.closed:
            self.last_log = os.pread(self.stderr.fileno(), 2**24, 0).decode(errors="replace")
        return self.last_log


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
                    server.log()


@dataclass
class Served(Address):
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

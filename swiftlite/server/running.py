"""Runs the app on a socket until a signal comes, and then drains it."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from infer_engines import checks
from swiftlite.server.app import create_app
from swiftlite.server.service import Service

_POLL_SECONDS = 0.02
_FAREWELL_SECONDS = 3  # for clients to read the end of an answer that was cut short
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none sends on one that is closing


def listen(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads. Connections wait in its queue until the server starts."""
    checks.integer("--port", port, low=0, high=65535)
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # Only if the socket knows that it is TCP does asyncio turn off Nagle's delay, which would hold tokens back.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, service: Service, on_start: Callable[[], object] = lambda: None) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            access_log=False,
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._on_start = on_start
        self._deadline = float("inf")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_start()

    def handle_exit(self, sig: int = signal.SIGTERM, frame: FrameType | None = None) -> None:
        """A second signal ends the wait. Unlike uvicorn's own, this does not raise the signal again afterwards."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._service.settings.shutdown_timeout)
        self._service.admission.draining = self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open meanwhile, so that a new request is told why it is refused."""
        closing = asyncio.create_task(self._close_engine_at_deadline())
        while self._service.admission.admitted and time.monotonic() < self._deadline:
            await asyncio.sleep(_POLL_SECONDS)
        await super().shutdown(sockets)
        closing.cancel()

    async def _close_engine_at_deadline(self) -> None:
        """That ends each answer with the reason `abort`. Then only clients that neither send nor read are left."""
        while time.monotonic() < self._deadline:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.to_thread(self._service.engine.close)
        await asyncio.sleep(_FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(_FAREWELL_SECONDS)  # a request ends by itself once its connection has
        for task in self.server_state.tasks:
            task.cancel()

"""Admits requests while there is room, and ends the work of a client that has left."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from swiftlite.server.bodies import read_json
from swiftlite.server.errors import HttpError
from swiftlite.server.settings import Settings

Answer = Callable[[dict[str, Any]], Awaitable[Response]]

_RETRY_SOON = {"Retry-After": "1"}


class Gate:
    """Used only on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self.admitted = 0
        self.draining = False
        self._settings = settings

    def admit(self, answer: Answer) -> Response:
        """What a route returns. `answer` gets the JSON body, and is cancelled if the client disconnects."""
        return _Admitted(self, answer, self._settings.max_body_bytes)

    def check_open(self) -> None:
        if self.draining:
            raise HttpError(503, "shutting_down", "the server is shutting down", headers=_RETRY_SOON)

    @contextlib.contextmanager
    def slot(self) -> Iterator[None]:
        self.check_open()
        if self.admitted >= self._settings.max_requests:
            message = f"the server already has its limit of {self._settings.max_requests} requests: try again"
            raise HttpError(429, "queue_full", message, headers=_RETRY_SOON)
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1


class _Admitted(Response):
    """A response, and not a step before one, so that a single block holds the slot until the last byte is sent."""

    def __init__(self, gate: Gate, answer: Answer, body_limit: int) -> None:
        super().__init__()
        self._gate, self._answer, self._body_limit = gate, answer, body_limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(body: dict[str, Any]) -> None:
            await (await self._answer(body))(scope, receive, send)

        with self._gate.slot():
            work = asyncio.create_task(respond(await read_json(Request(scope, receive), self._body_limit)))
            leaving = asyncio.ensure_future(receive())  # after the body, the only message left is the disconnect
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                work.cancel()
                await asyncio.wait([work])
            if not work.cancelled():
                work.result()

"""Admits requests while there is room, and ends the work of a client that has left."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from swiftlite.server.bodies import read_json
from swiftlite.server.errors import HttpError
from swiftlite.server.settings import Settings

Handler = Callable[[dict[str, Any]], Awaitable[Response]]

RETRY_SOON = {"Retry-After": "1"}


class Admission:
    """Used only on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self.admitted = 0
        self.draining = False
        self._settings = settings

    def admit(self, handler: Handler) -> Response:
        """What a route returns. `handler` gets the JSON body, and is cancelled if the client disconnects."""
        return _Admitted(self, handler, self._settings.max_body_bytes)

    def check_open(self) -> None:
        if self.draining:
            raise HttpError(503, "shutting_down", "the server is shutting down", headers=RETRY_SOON)

    def take(self, wanted: int) -> int:
        """As many of the slots as are free. Raises if none is."""
        self.check_open()
        if (free := self._settings.max_requests - self.admitted) < 1:
            message = f"the server already has its limit of {self._settings.max_requests} requests: try again"
            raise HttpError(429, "queue_full", message, headers=RETRY_SOON)
        self.admitted += (taken := min(wanted, free))
        return taken

    def release(self, count: int) -> None:
        self.admitted -= count


class _Admitted(Response):
    """A response, and not a step before one, so that a single block holds the slot until the last byte is sent."""

    def __init__(self, admission: Admission, handler: Handler, body_limit: int) -> None:
        super().__init__()
        self._admission, self._handler, self._body_limit = admission, handler, body_limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(body: dict[str, Any]) -> None:
            await (await self._handler(body))(scope, receive, send)

        with contextlib.ExitStack() as slot:
            slot.callback(self._admission.release, self._admission.take(1))
            work = asyncio.create_task(respond(await read_json(Request(scope, receive), self._body_limit, dict)))
            leaving = asyncio.ensure_future(receive())  # after the body, the only message left is the disconnect
            try:
                await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                work.cancel()
                await asyncio.wait([work])
            if not work.cancelled():
                work.result()

"""Server-sent events."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from infer_engines.errors import SwiftliteError
from infer_engines.logs import logger
from swiftlite.server import bodies
from swiftlite.server.errors import HttpError, as_http_error

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class _NotRead(Exception):
    """The client has stopped reading but not left, and must not keep its slot."""


class EventStream(Response):
    """Sends each list of JSON texts in one write. The status waits for the first, so an early error has its own."""

    def __init__(self, batches: AsyncGenerator[list[str], None]) -> None:
        super().__init__()
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(_NotRead):
            await self._stream(send)

    async def _stream(self, send: Send) -> None:
        async def write(events: list[str], *, more: bool = True) -> None:
            body = "".join(f"data: {event}\n\n" for event in events).encode()
            try:
                async with asyncio.timeout(bodies.SILENCE_SECONDS):
                    await send({"type": "http.response.body", "body": body, "more_body": more})
            except TimeoutError:
                raise _NotRead from None

        async with contextlib.aclosing(self._batches) as batches:
            first: list[str] = await anext(batches, [])
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await write(first)
            last = ["[DONE]"]
            try:
                async for batch in batches:
                    await write(batch)
            except _NotRead:
                raise
            except Exception as error:
                if not isinstance(error, HttpError | SwiftliteError):
                    logger.exception("A stream failed.")
                last.insert(0, json.dumps(as_http_error(error).body()))
        await write(last, more=False)

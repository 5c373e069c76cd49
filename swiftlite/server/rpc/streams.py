"""Answers as lines of JSON. While the engine shows signs of life, empty lines tell the client to go on waiting."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from infer_engines.backends.remote.http import HEARTBEAT_HEADER
from infer_engines.backends.remote.transport import (
    MAX_TIMEOUT,
    BusyError,
    GoneError,
    Message,
    UploadLostError,
    report_of,
)
from infer_engines.errors import SwiftliteError
from infer_engines.logs import logger
from swiftlite.server.errors import HttpError, as_http_error
from swiftlite.server.rpc.operations import Host
from swiftlite.server.rpc.stream_writer import Outlet

_HEADERS = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
_STATUSES: dict[type, int] = {BusyError: 429, GoneError: 410, UploadLostError: 409}
_SHORTEST_BEAT = 0.05
_POLL_SECONDS = 0.25
_GATHER_SECONDS = 0.005  # between two writes to a feed, since each takes time from the engine's thread


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def http_error(error: Exception) -> HttpError:
    if isinstance(error, SwiftliteError) and (status := _STATUSES.get(type(error))):
        headers = {"Retry-After": "1"} if status == 429 else None
        return HttpError(status, report_of(error)["code"], str(error), headers=headers)
    if not isinstance(error, HttpError | SwiftliteError):
        logger.error("A remote client's call failed.", exc_info=error)
    return as_http_error(error)


def heartbeat_of(request: Request) -> float:
    """The seconds between beats. A client that asks for none, such as curl, gets each error under its own status."""
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(request.headers.get(HEARTBEAT_HEADER, MAX_TIMEOUT))) <= MAX_TIMEOUT:
            return max(seconds, _SHORTEST_BEAT)
    raise HttpError(400, "invalid_value", f"{HEARTBEAT_HEADER} must be a number of seconds, up to {MAX_TIMEOUT}")


class _Writer:
    def __init__(self, send: Send, host: Host, beat: float) -> None:
        self.has_started = False
        self._send, self._host, self._beat = send, host, beat
        self._clock = asyncio.get_running_loop().time
        self._due, self._pulse = self._clock() + beat, host.pulse

    async def write(self, lines: bytes, *, more: bool = True) -> None:
        if not self.has_started:
            self.has_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._send({"type": "http.response.body", "body": lines, "more_body": more})
        self._due = self._clock() + self._beat

    async def wait(self, *events: asyncio.Future[Any]) -> None:
        """For a short while at most."""
        timeout = min(max(self._due - self._clock(), _SHORTEST_BEAT / 2), _POLL_SECONDS)
        done, _ = await asyncio.wait(events, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not done and self._clock() >= self._due and (pulse := self._host.pulse) != self._pulse:
            self._pulse = pulse
            await self.write(b"\n")


class Answer(Response):
    """One line. The work goes on if the client leaves, as a call on an engine would."""

    def __init__(self, host: Host, beat: float, work: Callable[[], Awaitable[bytes]]) -> None:
        super().__init__()
        self._host, self._beat, self._work = host, beat, work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, work = _Writer(send, self._host, self._beat), asyncio.ensure_future(self._work())
        while not work.done():
            await writer.wait(work)
        try:
            line = work.result()
        except Exception as error:
            if not writer.has_started:
                raise http_error(error) from None
            line = encode(http_error(error).body())
        await writer.write(line, more=False)


class Feed(Response):
    """An outlet's messages, until it ends, the client leaves, or `check` raises. `on_written` gets each batch."""

    def __init__(
        self,
        host: Host,
        beat: float,
        opened: contextlib.AbstractContextManager[Outlet],
        check: Callable[[], None],
        on_written: Callable[[list[Message]], None] = lambda messages: None,
    ) -> None:
        super().__init__()
        self._host, self._beat, self._opened, self._check, self._on_written = host, beat, opened, check, on_written

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = _Writer(send, self._host, self._beat)
        leaving = asyncio.ensure_future(receive())  # after the body, the only message left is the disconnect
        try:
            with self._opened as outlet:
                await self._relay(outlet, writer, leaving)
        except Exception as error:
            if not writer.has_started:
                raise http_error(error) from None
            await writer.write(encode(http_error(error).body()))
        finally:
            leaving.cancel()
        await writer.write(b"", more=False)

    async def _relay(self, outlet: Outlet, writer: _Writer, leaving: asyncio.Future[Any]) -> None:
        loop = asyncio.get_running_loop()
        while not leaving.done():
            news = loop.create_future()
            outlet.on_news = partial(_wake, news)
            is_last = outlet.ended
            if messages := outlet.take():
                await writer.write(b"".join(map(encode, messages)))
                self._on_written(messages)
                await asyncio.sleep(_GATHER_SECONDS)
            elif is_last:
                return
            else:
                self._check()
                await writer.wait(news, leaving)


def _wake(news: asyncio.Future[Any]) -> None:
    with contextlib.suppress(RuntimeError):  # the event loop has closed
        news.get_loop().call_soon_threadsafe(lambda: None if news.done() else news.set_result(None))

"""Replies as lines of JSON. While the engine makes progress, empty lines tell the client to go on waiting."""

import asyncio
import contextlib
import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from infer_engines.backends.remote.errors import BusyError, ErrorInfo, GoneError, UploadLostError
from infer_engines.backends.remote.http import HEARTBEAT_HEADER
from infer_engines.backends.remote.messages import MAX_TIMEOUT
from infer_engines.errors import SwiftliteError
from infer_engines.logs import logger
from swiftlite.server.admission import RETRY_SOON
from swiftlite.server.errors import HttpError, as_http_error

_HEADERS = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
_STATUSES: dict[type, int] = {BusyError: 429, GoneError: 410, UploadLostError: 409}
_SHORTEST_BEAT = 0.05
_POLL_SECONDS = 0.25
_GATHER_SECONDS = 0.005  # between two writes to a stream, since each takes time from the engine's thread


def encode(reply: BaseModel) -> bytes:
    return reply.model_dump_json(warnings=False).encode() + b"\n"  # the client checks the types


class StreamWriter:
    """Any thread puts replies, and the event loop takes them. That closes it once the client has left."""

    slots = 0  # that its jobs hold. A server that is draining ends a stream with none

    def __init__(self, on_close: Callable[[], object] = lambda: None) -> None:
        self.on_news: Callable[[], object] = lambda: None  # called when it stops being empty
        self.ended = False  # nothing will follow what is there now
        self._on_close = on_close
        self._lock = threading.RLock()
        self._replies: list[BaseModel] = []

    def put(self, reply: BaseModel, *, is_last: bool = False) -> None:
        with self._lock:
            self._replies.append(reply)
            self.ended |= is_last
            if len(self._replies) == 1:
                self.on_news()

    def take(self) -> list[BaseModel]:
        with self._lock:
            replies, self._replies = self._replies, []
        return replies

    def written(self, replies: list[BaseModel]) -> None:
        """They have gone out."""

    def close(self) -> None:
        self.ended = True
        self._on_close()


class _Lines(Response, ABC):
    """The status waits for the first line, so a client that asks for no heartbeats, such as curl, gets an error's."""

    def __init__(self, request: Request, pulse: Callable[[], float]) -> None:
        super().__init__()
        self._interval, self._pulse = _heartbeat_of(request), pulse
        self._clock = asyncio.get_running_loop().time
        self._due, self._last_pulse = self._clock() + self._interval, pulse()
        self._has_started = False

    @abstractmethod
    async def _respond(self, receive: Receive) -> bytes:
        """Returns the last line."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            last = await self._respond(receive)
        except Exception as error:
            if not self._has_started:
                raise _http_error(error) from None
            last = json.dumps(_http_error(error).body()).encode() + b"\n"
        await self._write(last, more=False)

    async def _write(self, lines: bytes, *, more: bool = True) -> None:
        if not self._has_started:
            self._has_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._send({"type": "http.response.body", "body": lines, "more_body": more})
        self._due = self._clock() + self._interval

    async def _wait(self, *events: asyncio.Future[Any]) -> None:
        """For a short while at most."""
        timeout = min(max(self._due - self._clock(), _SHORTEST_BEAT / 2), _POLL_SECONDS)
        done, _ = await asyncio.wait(events, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not done and self._clock() >= self._due and (pulse := self._pulse()) != self._last_pulse:
            self._last_pulse = pulse
            await self._write(b"\n")


class CallResponse(_Lines):
    """One line. The work goes on if the client leaves, as a call on an engine would."""

    def __init__(self, request: Request, pulse: Callable[[], float], work: Callable[[], Awaitable[bytes]]) -> None:
        super().__init__(request, pulse)
        self._work = work

    async def _respond(self, receive: Receive) -> bytes:
        work = asyncio.ensure_future(self._work())
        while not work.done():
            await self._wait(work)
        return work.result()


class StreamResponse(_Lines):
    """A writer's replies, until it ends, the client leaves, or `check_open` raises."""

    def __init__(
        self,
        request: Request,
        pulse: Callable[[], float],
        open_writer: Callable[[], StreamWriter],
        check_open: Callable[[], None],
    ) -> None:
        super().__init__(request, pulse)
        self._open_writer, self._check_open = open_writer, check_open

    async def _respond(self, receive: Receive) -> bytes:
        self._check_open()
        writer = self._open_writer()
        leaving = asyncio.ensure_future(receive())  # after the body, the only message left is the disconnect
        try:
            while not leaving.done():
                news = asyncio.get_running_loop().create_future()
                writer.on_news = partial(_wake, news)
                is_last = writer.ended
                if replies := writer.take():
                    await self._write(b"".join(map(encode, replies)))
                    writer.written(replies)
                    await asyncio.sleep(_GATHER_SECONDS)
                elif is_last:
                    break
                else:
                    if not writer.slots:
                        self._check_open()
                    await self._wait(news, leaving)
        finally:
            leaving.cancel()
            writer.close()
        return b""


def _heartbeat_of(request: Request) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(request.headers.get(HEARTBEAT_HEADER, MAX_TIMEOUT))) <= MAX_TIMEOUT:
            return max(seconds, _SHORTEST_BEAT)
    raise HttpError(400, "invalid_value", f"{HEARTBEAT_HEADER} must be a number of seconds, up to {MAX_TIMEOUT}")


def _http_error(error: Exception) -> HttpError:
    if isinstance(error, SwiftliteError) and (status := _STATUSES.get(type(error))):
        return HttpError(status, ErrorInfo.of(error).code, str(error), headers=RETRY_SOON if status == 429 else None)
    if not isinstance(error, HttpError | SwiftliteError):
        logger.error("A remote client's call failed.", exc_info=error)
    return as_http_error(error)


def _wake(news: asyncio.Future[Any]) -> None:
    with contextlib.suppress(RuntimeError):  # the event loop has closed
        news.get_loop().call_soon_threadsafe(lambda: None if news.done() else news.set_result(None))

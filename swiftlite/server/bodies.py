"""Reads a request's body within limits on size, time and nesting."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any, NoReturn

from fastapi import Request

from swiftlite.server.errors import HttpError

MAX_NESTING = 64
SILENCE_SECONDS = 60.0  # a client that stalls halfway must not keep its slot
_QUICK_BYTES = 2**14  # parsed in less time than a thread takes to wake


async def body_pieces(request: Request, limit: int, advice: str = "") -> AsyncIterator[bytes]:
    """Counts what arrives, since a chunked body declares no length."""
    too_large = HttpError(413, "request_too_large", f"the request's body is over the limit of {limit:,} bytes{advice}")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    pieces, size = request.stream(), 0
    while True:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                piece = await anext(pieces, None)
        except TimeoutError:
            raise HttpError(408, "request_timeout", f"no more of the body came in {SILENCE_SECONDS:g} s") from None
        if piece is None:
            return
        if (size := size + len(piece)) > limit:
            raise too_large
        yield piece


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    pieces = body_pieces(request, limit, ": send less, or raise the server's --max_body_bytes")
    data = b"".join([piece async for piece in pieces])
    return _parse(data) if len(data) < _QUICK_BYTES else await asyncio.to_thread(_parse, data)


def _parse(data: bytes) -> dict[str, Any]:
    try:
        body = load_json(data)
    except ValueError as error:
        raise HttpError(400, "invalid_json", f"the body is not usable JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "invalid_json", "the body must be a JSON object")
    return body


def load_json(text: str | bytes) -> Any:
    too_deep = ValueError(f"it nests deeper than the limit of {MAX_NESTING} levels")
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return value
    raise too_deep


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")

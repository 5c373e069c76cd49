"""Reads a request's body within limits on size, time and nesting."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from fastapi import Request

from swiftlite.server.errors import HttpError

T = TypeVar("T")

MAX_NESTING = 64
SILENCE_SECONDS = 60.0  # a client that stalls halfway must not keep its slot
_QUICK_BYTES = 2**14  # parsed in less time than a thread takes to wake


async def read_bytes(request: Request, limit: int, advice: str = "") -> bytes:
    """Counts what arrives, since a chunked body declares no length."""
    too_large = HttpError(413, "request_too_large", f"the request's body is over the limit of {limit:,} bytes{advice}")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    stream, pieces, size = request.stream(), list[bytes](), 0
    while True:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                piece = await anext(stream, None)
        except TimeoutError:
            raise HttpError(408, "request_timeout", f"no more of the body came in {SILENCE_SECONDS:g} s") from None
        if piece is None:
            return b"".join(pieces)
        if (size := size + len(piece)) > limit:
            raise too_large
        pieces.append(piece)


async def read_json(request: Request, limit: int, convert: Callable[[dict[str, Any]], T], if_empty: bytes = b"") -> T:
    data = await read_bytes(request, limit, ": send less, or raise the server's --max_body_bytes") or if_empty
    return _parse(data, convert) if len(data) < _QUICK_BYTES else await asyncio.to_thread(_parse, data, convert)


def _parse(data: bytes, convert: Callable[[dict[str, Any]], T]) -> T:
    try:
        body = load_json(data)
    except ValueError as error:
        raise HttpError(400, "invalid_json", f"the body is not usable JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "invalid_json", "the body must be a JSON object")
    return convert(body)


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

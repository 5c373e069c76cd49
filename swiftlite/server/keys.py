"""Bearer keys."""

import secrets
from typing import Any

from fastapi import Depends, Request

from swiftlite.server.errors import HttpError


def needs_key(name: str, *keys: str) -> Any:
    """A dependency of routes that passes a request with any one of `keys`. It runs before the body is read."""

    async def check(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.strip().encode(), key.encode()) for key in keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = f"the {name} is missing or wrong: send it as `Authorization: Bearer KEY`"
            raise HttpError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})

    return Depends(check)

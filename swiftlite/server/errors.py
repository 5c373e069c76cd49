"""Every failure as OpenAI reports one: a status, and `{"error": {"message", "type", "param", "code"}}`."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from infer_engines import errors

CLIENT_LEFT = 499  # nginx's status for it. Only the metrics ever see it

# The first that fits.
_KINDS: dict[type[Exception], tuple[int, str]] = {
    errors.ContextFullError: (400, "context_length_exceeded"),
    errors.InvalidRequestError: (400, "invalid_value"),
    errors.UnsupportedError: (400, "unsupported_parameter"),
    errors.WeightSyncError: (409, "weight_sync_error"),
    errors.BackendUnavailableError: (503, "backend_unavailable"),
    errors.SwiftliteError: (500, "engine_error"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    for kind, (status, code) in _KINDS.items():
        if isinstance(error, kind):
            return HttpError(status, code, str(error))
    if isinstance(error, HTTPException):
        code = HTTPStatus(error.status_code).name.lower()
        return HttpError(error.status_code, code, str(error.detail), headers=error.headers)
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        return HttpError(400, "invalid_value", f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}")
    if isinstance(error, ClientDisconnect):
        return HttpError(CLIENT_LEFT, "client_closed_request", "the client left before it had sent its request")
    return HttpError(500, "internal_error", "the server failed, and its log says why")


def error_response(error: HttpError) -> Response:
    return Response(json.dumps(error.body()), error.status, error.headers, "application/json")


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return error_response(as_http_error(error))

    for kind in (HttpError, errors.SwiftliteError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)

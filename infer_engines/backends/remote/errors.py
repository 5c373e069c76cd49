"""The errors between a client and its server, and the form in which any error travels."""

from typing import Self

from pydantic import BaseModel

from infer_engines import errors
from infer_engines.errors import EngineError, SwiftliteError


class BusyError(EngineError):
    """The server has no room now."""


class GoneError(EngineError):
    """The session or the update has ended."""


class UploadLostError(EngineError):
    """The server has dropped an uploaded adapter to make room for others."""


class TransportError(EngineError):
    """The server cannot be reached, or has fallen silent. It may or may not have acted on the request."""


# By the codes of the server's errors. An error travels under the first that fits.
_KINDS: dict[str, type[SwiftliteError]] = {
    "context_length_exceeded": errors.ContextFullError,
    "invalid_value": errors.InvalidRequestError,
    "request_too_large": errors.InvalidRequestError,
    "invalid_api_key": errors.InvalidRequestError,
    "unsupported_parameter": errors.UnsupportedError,
    "not_found": errors.UnsupportedError,
    "weight_sync_error": errors.WeightSyncError,
    "backend_unavailable": errors.BackendUnavailableError,
    "server_restarted": errors.ServerRestartedError,
    "queue_full": BusyError,
    "gone": GoneError,
    "upload_lost": UploadLostError,
}


class ErrorInfo(BaseModel):
    code: str
    message: str

    @classmethod
    def of(cls, error: SwiftliteError) -> Self:
        code = next((code for code, kind in _KINDS.items() if isinstance(error, kind)), "engine_error")
        return cls(code=code, message=str(error).encode(errors="backslashreplace").decode())  # a lone surrogate

    def exception(self) -> SwiftliteError:
        return _KINDS.get(self.code, EngineError)(self.message)


class ErrorReply(BaseModel):
    """May take the place of any reply, also in the middle of a stream."""

    error: ErrorInfo

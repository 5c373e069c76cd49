"""How a front talks to the host of its engine: named operations, and messages of plain data."""

import secrets
import time
from collections.abc import Mapping
from typing import Any, Protocol

from infer_engines import errors
from infer_engines.errors import EngineError, SwiftliteError

FORMAT = 1  # of the messages. A host and a client with different ones refuse each other
MAX_TIMEOUT = 86_400

Message = Mapping[str, Any]


class BusyError(EngineError):
    """The host has no room now."""


class GoneError(EngineError):
    """The session or the update has ended."""


class UploadLostError(EngineError):
    """The host has dropped an uploaded adapter to make room for others."""


class LinkError(EngineError):
    """The host cannot be reached, or has fallen silent. It may or may not have acted on the message."""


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
    "queue_full": BusyError,
    "gone": GoneError,
    "upload_lost": UploadLostError,
}


def report_of(error: SwiftliteError) -> Message:
    code = next((code for code, kind in _KINDS.items() if isinstance(error, kind)), "engine_error")
    return {"code": code, "message": str(error)}


def error_from(reported: Message) -> SwiftliteError:
    return _KINDS.get(str(reported.get("code")), EngineError)(str(reported.get("message")))


class Feed(Protocol):
    """Messages that the host sends as things happen. Closing it ends the work that it reports on."""

    address: str  # ours, on the way to the host

    def read(self) -> Message:
        """Waits for as long as the host shows signs of life. The feed's end is an error."""

    def close(self) -> None:
        """From any thread."""


class Link(Protocol):
    place: str
    host_name: str
    timeout: float
    may_administer: bool
    instance: str | None  # once set, a host that has restarted refuses us

    def call(self, operation: str, message: Message | bytes | None = None, *, patient: bool = True) -> Message:
        """A patient call waits out a `BusyError`, for `timeout` at most."""

    def watch(self, operation: str, message: Message | None = None) -> Feed: ...

    def close(self) -> None:
        """Ends every call and feed under way."""


class Backoff:
    """When to try again after a refusal, and when to give up."""

    FIRST_SECONDS, LONGEST_SECONDS = 0.02, 1.0

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._since: float | None
        self.reset()

    def reset(self) -> None:
        self._delay, self._since, self._due = self.FIRST_SECONDS, None, 0.0

    def forgive(self) -> None:
        """The refusals so far do not count towards giving up."""
        self._since = None

    @property
    def seconds_left(self) -> float:
        return max(self._due - time.monotonic(), 0)

    def refused(self, error: BusyError) -> None:
        now = time.monotonic()
        self._since = self._since or now
        if now - self._since > self._timeout:
            self.reset()
            raise EngineError(f"{error}. It has had no room for timeout={self._timeout:g} s")
        self._due = now + self._delay * (1 + secrets.randbelow(100) / 100)  # or all ranks come back together
        self._delay = min(2 * self._delay, self.LONGEST_SECONDS / 2)

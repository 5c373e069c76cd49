"""Every error that swiftlite raises on purpose."""

import difflib
import traceback
from collections.abc import Collection


class SwiftliteError(Exception):
    """The base of our errors. `request_id` is set when the error belongs to one request."""

    request_id: str | None = None


class InvalidRequestError(SwiftliteError, ValueError):
    """A request, setting or argument is wrong on any backend."""


class ContextFullError(InvalidRequestError):
    """The prompt leaves no room for an answer."""


class UnsupportedError(SwiftliteError):
    """A valid option that this backend or model cannot honour."""


class WeightSyncError(SwiftliteError):
    """An update was refused, or failed part-way and left the engine waiting for a complete one."""


class BackendUnavailableError(SwiftliteError):
    """The backend or device is unknown, not installed or not usable here."""


class EngineError(SwiftliteError):
    """The engine failed while it ran a request, or is closed."""


class ServerRestartedError(EngineError):
    """A remote engine's server is another process now, without the weights that were sent to it."""


def as_swiftlite_error(error: BaseException) -> SwiftliteError:
    """A new error with `error` as its cause. Each waiter needs its own, since raising one changes it."""
    # The frames' locals would keep the model's tensors alive for as long as a caller keeps the error.
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, SwiftliteError):
        wrapped = type(error)(*error.args)
    else:
        wrapped = EngineError(f"generation failed with {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped


def name_choices(unknown: str, known: Collection[str]) -> str:
    """The end of a message about a name that does not exist."""
    if close := difflib.get_close_matches(unknown, known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(sorted(known))}"

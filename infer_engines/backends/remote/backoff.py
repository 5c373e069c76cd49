"""When to try again after a server has had no room, and when to give up."""

import secrets
import time

from infer_engines.backends.remote.errors import BusyError
from infer_engines.errors import EngineError


class Backoff:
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

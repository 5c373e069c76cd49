"""Messages for the user that would otherwise come at every request or update, or from every replica."""

import contextlib
import logging
import threading
from collections.abc import Iterator

logger = logging.getLogger("swiftlite")


class Notices:
    """Logs each message the first time only."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, message: str, level: int = logging.WARNING) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.log(level, message)


@contextlib.contextmanager
def held_back() -> Iterator[list[str]]:
    """Collects this thread's warnings, for a process whose log the user does not read."""
    warnings: list[str] = []
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        if is_held := record.levelno == logging.WARNING and threading.get_ident() == thread:
            warnings.append(record.getMessage())
        return not is_held

    logger.addFilter(passes)
    try:
        yield warnings
    finally:
        logger.removeFilter(passes)

"""Messages for the user that would otherwise come at every request or update."""

import logging

logger = logging.getLogger("swiftlite")


class Notices:
    """Logs each message the first time only."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, message: str, level: int = logging.WARNING) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.log(level, message)

"""A remote client's places at the gate: one for each job, held until its ending has been written."""

import contextlib

from swiftlite.server.admission import Gate
from swiftlite.server.errors import HttpError


class Slots:
    """Used only on the event loop."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._held: list[contextlib.ExitStack] = []

    def __len__(self) -> int:
        return len(self._held)

    def take(self, wanted: int) -> int:
        """As many as are free. Raises the gate's refusal if none is."""
        for taken in range(wanted):
            try:
                (slot := contextlib.ExitStack()).enter_context(self._gate.slot())
            except HttpError:
                if taken:
                    return taken
                raise
            self._held.append(slot)
        return wanted

    def release(self, count: int) -> None:
        for _ in range(min(count, len(self._held))):
            self._held.pop().close()

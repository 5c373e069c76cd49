"""Which of the earlier keys a query sees."""

from collections.abc import Iterable
from typing import NamedTuple

UNLIMITED = 2**30  # tokens. It fits the kernels' 32-bit positions


class Window(NamedTuple):
    """A query sees those of the last `sliding` keys that lie in its own `chunk` of the sequence."""

    sliding: int = UNLIMITED
    chunk: int = UNLIMITED

    @property
    def size(self) -> int:
        return min(self.sliding, self.chunk)

    def blocks(self, block_size: int) -> int:
        """The most that the queries in one block read, with their own."""
        return -(-(self.size - 1) // block_size) + 1

    def first_key(self, position: int) -> int:
        return max(position - self.sliding + 1, position // self.chunk * self.chunk)


FULL = Window()


def covering(windows: Iterable[Window]) -> Window | None:
    """One window for all those that are not `FULL`, if there are any."""
    limited = set(windows) - {FULL}
    return Window(sliding=max(window.size for window in limited)) if len(limited) > 1 else next(iter(limited), None)

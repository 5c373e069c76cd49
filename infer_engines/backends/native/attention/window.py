"""Which of the earlier keys a query sees."""

from typing import NamedTuple

UNLIMITED = 2**30  # tokens. It fits the kernels' 32-bit positions


class Window(NamedTuple):
    """A query sees those of the last `sliding` keys that lie in its own `chunk` of the sequence."""

    sliding: int = UNLIMITED
    chunk: int = UNLIMITED

    def first_key(self, position: int) -> int:
        return max(position - self.sliding + 1, position // self.chunk * self.chunk)


FULL = Window()

"""The receiving end of one weight update."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from infer_engines.lora import Weight


class WeightWriter(ABC):
    """Called on one thread: `begin`, `write` for each tensor, and then `commit` or `abort`."""

    is_staging = False  # the engine's own weights have not been touched yet
    lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()  # which `write_all` holds throughout

    def begin(self) -> None:
        """The first tensor is about to come."""

    @abstractmethod
    def write(self, weight: Weight) -> None:
        """Take one checked tensor. The source may use its memory again as soon as this returns."""

    def destination(self, blank: Weight) -> Tensor | None:
        """The engine's own contiguous tensor, for one like `blank` that arrives in pieces. `write` is then given it."""
        return None

    @abstractmethod
    def commit(self) -> int:
        """Write what is left, and return the bytes copied."""

    def abort(self) -> None:
        """Let go of what `begin` took, also after it or `commit` has raised. What was written may stay."""


class InPlaceWriter(WeightWriter):
    """For a backend that can take each tensor by itself."""

    def __init__(self, write_weights: Callable[[list[tuple[str, Tensor]]], int]) -> None:
        self._write_weights = write_weights
        self._copied = 0

    def write(self, weight: Weight) -> None:
        self._copied += self._write_weights([(weight.name, weight.tensor)])

    def commit(self) -> int:
        return self._copied


def write_all(writer: WeightWriter, weights: Iterable[Weight], *, even_if_none: bool = False) -> int:
    """Returns the bytes copied. It begins at the first tensor, so a source that fails at once changes nothing."""
    has_begun = False
    with writer.lock:
        try:
            for weight in weights:
                if not has_begun:
                    has_begun = True
                    writer.begin()
                writer.write(weight)
            if even_if_none and not has_begun:
                has_begun = True
                writer.begin()
            return writer.commit() if has_begun else 0
        except BaseException:
            if has_begun:
                writer.abort()
            raise

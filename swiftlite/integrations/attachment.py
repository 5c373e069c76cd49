"""What `attach` returns."""

import contextlib
import threading
from collections.abc import Callable
from typing import Self

from infer_engines.errors import EngineError
from infer_engines.protocol import InferEngine


class Attachment:
    def __init__(self, current_engine: Callable[[], InferEngine], undo: contextlib.ExitStack) -> None:
        self._current_engine, self._undo = current_engine, undo
        self._detached = threading.Event()  # the model holds `undo`, and must not keep its trainer alive through us
        undo.callback(self._detached.set)

    @property
    def engine(self) -> InferEngine:
        """Awake, and with the target's current weights."""
        if self._detached.is_set():
            raise EngineError("this handle has been detached: call attach again")
        return self._current_engine()

    def detach(self) -> None:
        """Gives the target its own generation back, and closes an engine that `attach` has started."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.detach()

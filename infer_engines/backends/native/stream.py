"""The CUDA stream of an engine with a private copy of the weights, so that no token waits behind a trainer's queue."""

import contextlib
from collections.abc import Iterator
from typing import Any

from infer_engines import devices
from infer_engines.models.local import LocalModel


class EngineStream:
    """An engine that shares a trainer's tensors stays on the default stream, in order with what writes to them.

    What the engine allocates belongs to this stream, so torch gives it to nobody else while a step may still use it.
    What it was given at load, or while it shared, is freed only inside `joined`.
    """

    def __init__(self, model: LocalModel) -> None:
        self._model = model
        self._own = devices.new_stream(model.device)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """For a step, which is in no order with any other stream."""
        return devices.on_stream(self._model.device, self._stream)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """For an update, sleep or wake-up. It follows the steps and the caller's queue, and is done when it ends."""
        self.wait()
        if self._stream is not None:
            self._stream.wait_stream(devices.current_stream(self._model.device))
        try:
            with self.current():
                yield
        finally:
            self.wait()

    def unreachable_bytes(self) -> int:
        """Of the memory that counts as free."""
        return 0 if self._stream is None else devices.fragmented_bytes(self._model.device)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    @property
    def _stream(self) -> Any:
        return None if self._model.shared else self._own  # an update can end the sharing

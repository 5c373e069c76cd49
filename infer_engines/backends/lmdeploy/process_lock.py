"""The PyTorch engine keeps its current step, device and ranks once for a whole process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()


class Turns:
    """Lets one engine run at a time, with those contexts as it left them."""

    def __init__(self) -> None:
        from lmdeploy.pytorch.devices.device_manager import DeviceManager
        from lmdeploy.pytorch.distributed import DistManager
        from lmdeploy.pytorch.model_inputs import StepCtxMgrApi

        self._managers = [StepCtxMgrApi(), DistManager(), DeviceManager()]
        self._own: list[Any] | None = None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with _lock:
            outside = self._swap_in(self._own)
            try:
                yield
            finally:
                self._own = self._swap_in(outside)

    def _swap_in(self, contexts: list[Any] | None) -> list[Any]:
        before = [manager.current_context() for manager in self._managers]
        for manager, context in zip(self._managers, contexts or before, strict=True):
            manager.set_context(context)
        return before

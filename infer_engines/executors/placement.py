"""Which accelerators replicas take, and how much of their memory."""

import contextlib
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Set
from typing import Any

from torch import nn

from infer_engines import checks, devices
from infer_engines.backends.base import ModelRequest
from infer_engines.errors import InvalidRequestError
from infer_engines.executors.environment import physical_device

_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "tp", "dp", "tp_size", "pp_size")
_DEVICE_LISTS = ("devices", "draft_devices", "device_ids")
_SHARE_BESIDE_A_TRAINER = 1 / 3


def devices_each(options: dict[str, Any]) -> int:
    """How many a replica needs, by the options of its backend."""
    listed = {name: options[name] for name in _DEVICE_LISTS if options.get(name)}
    lists = [given.split(",") if isinstance(given, str) else given for given in listed.values()]
    numbers = {str(each).strip().rpartition(":")[2] for given in lists for each in given} - {"auto"}
    if numbers != set(map(str, range(len(numbers)))):
        raise InvalidRequestError(
            f"Ray picks each replica's devices and numbers them from 0, so it has no others for {listed}: "
            f"list {[*range(len(numbers))]}"
        )
    return len(numbers) or math.prod(checks.integer(name, options.get(name, 1), low=1) for name in _PARALLEL_SIZES)


def trainer_devices(request: ModelRequest, kind: str) -> set[str]:
    """The physical devices on which this process works. Ray does not know of them, and may hand them out."""
    indices = devices.indices_in_use(kind)
    if not indices and isinstance(request.model, nn.Module):
        indices = [0]  # where a trainer will move it
    return {physical_device(kind, index) for index in indices}


class MemoryShares:
    def __init__(self, fraction: float, trainer_devices: Set[str]) -> None:
        """`fraction` is how much of a device Ray counts for each replica."""
        self._fraction, self._trainer_devices = min(fraction, 1), trainer_devices
        self._loading: defaultdict[frozenset[str], threading.Lock] = defaultdict(threading.Lock)

    @contextlib.contextmanager
    def loading_on(self, assigned: Set[str]) -> Iterator[float]:
        """A replica's share. Those on one device load in turn, since each measures the memory that is free."""
        with self._loading[frozenset(assigned)]:
            yield self._fraction * (_SHARE_BESIDE_A_TRAINER if assigned & self._trainer_devices else 1)

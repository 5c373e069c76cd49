"""A process group of two, a trainer and a server, that carries the buckets of one update.

It is made without `init_process_group`, so neither side's own groups know of it, and it carries only bytes.
"""

import contextlib
import importlib
import json
import math
import socket
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, distributed

from infer_engines import checks, devices
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.lora import Weight
from infer_engines.weights.transfer.buckets import BucketTransport
from infer_engines.weights.transfer.serialization import MAX_HEADER_BYTES, dtype_name, dtype_named

Collective = Literal["gloo", "nccl", "hccl"]
DEVICE_KINDS: dict[Collective, str] = {"gloo": "cpu", "nccl": "cuda", "hccl": "npu"}
SENDER, RECEIVER = 0, 1

c10d: Any = distributed  # much of what a group is made from has no static types
_ALIGNMENT = 16  # so that any stretch of a bucket can be viewed in any dtype


def device_for(transport: Collective, device: str | torch.device, side: str) -> torch.device:
    """Where the buckets lie. Raises if this process cannot take part."""
    kind = DEVICE_KINDS[transport]
    resolved = devices.resolve_device("cpu" if kind == "cpu" else device)
    if resolved.type != kind or not distributed.is_available() or not distributed.is_backend_available(transport):
        raise UnsupportedError(f"transport={transport!r} needs a {kind} device and torch's {transport} on the {side}")
    return resolved


def open_store(address: str, timeout: float) -> Any:
    """Where the two meet. Left to itself, a store would listen on every interface."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    limit = timedelta(seconds=timeout)
    return c10d.TCPStore(address, port, 2, True, limit, False, master_listen_fd=listener.detach())


def join_store(host: str, port: int, timeout: float) -> Any:
    return c10d.TCPStore(host, port, 2, False, timedelta(seconds=timeout))


class _TensorInfo(NamedTuple):
    name: str
    shape: list[int]
    dtype: str
    adapted: bool


class BroadcastTransport(BucketTransport):
    """Posts only the names and shapes. It refuses a bucket of more than `max_bytes`."""

    def __init__(
        self,
        transport: Collective,
        store: Any,
        rank: int,
        address: str,
        device: torch.device,
        timeout: float,
        max_bytes: float = math.inf,
    ) -> None:
        self._store, self._device, self._max_bytes = store, device, max_bytes
        self._timeout = timedelta(seconds=timeout)
        with devices.activate(device):
            self._group = _new_group(transport, store, rank, address, self._timeout)
        self._wait(self._start(torch.zeros(1, dtype=torch.uint8, device=device)))  # NCCL connects at its first use

    def send(self, bucket: list[Weight], post: Callable[[bytes], None]) -> None:
        header = [_TensorInfo(w.name, [*w.tensor.shape], dtype_name(w.tensor.dtype), w.adapted) for w in bucket]
        flat, places = self._allocate(header)
        for place, weight in zip(places, bucket, strict=True):
            place.tensor.copy_(weight.tensor)
        work = self._start(flat)
        post(json.dumps(header).encode())
        self._wait(work)

    def receive(self, posted: bytes) -> list[Weight]:
        try:
            flat, weights = self._allocate(_TensorInfo(*info) for info in json.loads(posted[:MAX_HEADER_BYTES]))
        except (ValueError, TypeError) as error:
            raise WeightSyncError(f"the bucket is not the list of names and shapes expected: {error}") from None
        self._wait(self._start(flat))
        return weights

    def close(self) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):  # not every group has it in every release
            self._group.abort()
        self._group = self._store = None

    def _start(self, tensor: Tensor) -> Any:
        options = c10d.BroadcastOptions()
        options.rootRank = SENDER
        with devices.activate(self._device):
            return self._group.broadcast([tensor], options)

    def _wait(self, work: Any) -> None:
        with devices.activate(self._device):
            work.wait(self._timeout)
        devices.synchronize(self._device)

    def _allocate(self, header: Iterable[_TensorInfo]) -> tuple[Tensor, list[Weight]]:
        places, end = [], 0
        for info in header:
            elements = math.prod(checks.integer("a size", side, low=0) for side in info.shape)
            size = elements * dtype_named(info.dtype).itemsize
            places.append((info, slice(end, end + size)))
            end += size + -size % _ALIGNMENT
        if end > self._max_bytes:
            raise WeightSyncError(f"a bucket of {end:,} bytes is over the limit of {self._max_bytes:,}")
        flat = torch.zeros(end, dtype=torch.uint8, device=self._device)
        return flat, [
            Weight(info.name, flat[stretch].view(dtype_named(info.dtype)).view(info.shape), adapted=info.adapted)
            for info, stretch in places
        ]


def _new_group(transport: Collective, store: Any, rank: int, address: str, timeout: timedelta) -> Any:
    if transport == "gloo":
        options = c10d.ProcessGroupGloo._Options()  # noqa: SLF001
        options._devices, options._timeout = [c10d.ProcessGroupGloo.create_device(hostname=address)], timeout  # noqa: SLF001
        return c10d.ProcessGroupGloo(store, rank, 2, options)
    if transport == "nccl":
        kind = c10d.ProcessGroupNCCL
    else:
        kind = importlib.import_module("torch_npu._C._distributed_c10d").ProcessGroupHCCL
    options = kind.Options()
    options._timeout = 4 * timeout  # past this its watchdog ends the process, so our own wait must give up first  # noqa: SLF001
    return kind(store, rank, 2, options)

"""A process group of two, a trainer and a server, that carries the buckets of one update.

It is made without `init_process_group`, so neither side's own groups know of it, and it carries only bytes.

Gloo, NCCL and HCCL take a connection from whoever comes first, and only the store is private to the two sides. So
they share a secret through the store, and no weight is sent until part of it has arrived by broadcast. That settles
who is on gloo's one connection. NCCL and HCCL spread a bucket over many, so there each has a keyed checksum too.
"""

import contextlib
import hashlib
import importlib
import json
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, distributed

from infer_engines import checks, devices
from infer_engines.errors import SwiftliteError, UnsupportedError, WeightSyncError
from infer_engines.lora import Weight
from infer_engines.weights.transfer.buckets import BucketTransport
from infer_engines.weights.transfer.serialization import MAX_HEADER_BYTES, dtype_name, dtype_named

Collective = Literal["gloo", "nccl", "hccl"]
DEVICE_KINDS: dict[Collective, str] = {"gloo": "cpu", "nccl": "cuda", "hccl": "npu"}
SENDER, RECEIVER = 0, 1

c10d: Any = distributed  # much of what a group is made from has no static types
_ALIGNMENT = 16  # so that any stretch of a bucket can be viewed in any dtype
_SECRET, _CONFIRMED = "swiftlite/secret", "swiftlite/confirmed"  # keys in the store
_PASSWORD_BYTES = 32
_BLOCK_WORDS = 1024  # of 32 bits, in a block of the checksum
_BLOCKS_AT_ONCE = 4096  # which take 32 MiB as int64
_ONE_CONNECTION = ("gloo",)


def device_for(transport: Collective, device: str | torch.device, side: str) -> torch.device:
    """Where the buckets lie. Raises if this process cannot take part."""
    kind = DEVICE_KINDS[transport]
    resolved = devices.resolve_device("cpu" if kind == "cpu" else device)
    if resolved.type != kind or not distributed.is_available() or not distributed.is_backend_available(transport):
        raise UnsupportedError(f"transport={transport!r} needs a {kind} device and torch's {transport} on the {side}")
    if transport == "nccl" and os.environ.get("NCCL_COMM_ID"):
        raise UnsupportedError(f"unset NCCL_COMM_ID on the {side}: it makes NCCL's id public, so anyone could join")
    return resolved


def checksum(flat: Tensor, key: Tensor) -> str:
    """A multilinear hash of each block, on its device. Without `key`, a change passes once in 2**32 tries at most."""
    blocks = flat.view(torch.int32).view(-1, len(key))
    sums = torch.cat([(part.long() * key).sum(1) for part in blocks.split(_BLOCKS_AT_ONCE)])  # modulo 2**64
    return hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest()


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
        self._group: Any = None
        if rank == SENDER:
            store.set(_SECRET, secrets.token_bytes(32))
        derived = bytearray(hashlib.shake_256(store.get(_SECRET)).digest(_PASSWORD_BYTES + 8 * _BLOCK_WORDS))
        password = torch.frombuffer(derived[:_PASSWORD_BYTES], dtype=torch.uint8).to(device)
        key = torch.frombuffer(derived[_PASSWORD_BYTES:], dtype=torch.int64)
        self._key = None if transport in _ONE_CONNECTION else key.to(device)
        with self._connecting(transport):
            with devices.activate(device):
                self._group = _new_group(transport, store, rank, address, self._timeout)
            self._confirm_peer(rank, password)

    def send(self, bucket: list[Weight], post: Callable[[bytes], None]) -> None:
        header = [_TensorInfo(w.name, [*w.tensor.shape], dtype_name(w.tensor.dtype), w.adapted) for w in bucket]
        flat, places = self._allocate(header)
        for place, weight in zip(places, bucket, strict=True):
            place.tensor.copy_(weight.tensor)
        posted = json.dumps([header, self._checksum(flat)]).encode()
        work = self._start(flat)
        post(posted)
        self._wait(work)

    def receive(self, posted: bytes) -> list[Weight]:
        try:
            header, expected = json.loads(posted[:MAX_HEADER_BYTES])
            flat, weights = self._allocate(_TensorInfo(*info) for info in header)
        except (ValueError, TypeError) as error:
            raise WeightSyncError(f"the bucket is not the list of names and shapes expected: {error}") from None
        self._wait(self._start(flat))
        if self._checksum(flat) != expected:
            raise WeightSyncError("a bucket that came by broadcast is not the one that the trainer sent")
        return weights

    def close(self) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):  # not every group has it in every release
            self._group.abort()
        self._group = self._store = None

    @contextlib.contextmanager
    def _connecting(self, transport: Collective) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, SwiftliteError) or not isinstance(error, RuntimeError):
                raise
            raise WeightSyncError(
                f"the trainer and the server did not reach each other by {transport}, so no weight was sent. "
                f'Send the update again, or load the engine with transport="http". The cause: {error}'
            ) from error

    def _confirm_peer(self, rank: int, password: Tensor) -> None:
        """Both sides return only if the receiver has got the sender's password."""
        arrived = password if rank == SENDER else torch.zeros_like(password)
        self._wait(self._start(arrived))
        if rank == SENDER:
            self._store.get(_CONFIRMED)
        elif torch.equal(arrived, password):
            self._store.set(_CONFIRMED, "yes")
        else:
            raise RuntimeError("another program has connected in the trainer's place")

    def _checksum(self, flat: Tensor) -> str | None:
        return None if self._key is None else checksum(flat, self._key)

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
        flat = torch.zeros(end + -end % (4 * _BLOCK_WORDS), dtype=torch.uint8, device=self._device)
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

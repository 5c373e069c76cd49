"""The end of an update at which a server or a worker gets buckets, and makes tensors of them again."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.errors import WeightSyncError
from infer_engines.lora import Weight
from infer_engines.weights.transfer import broadcast
from infer_engines.weights.transfer.buckets import Piece, Transport, unpack_message
from infer_engines.weights.transfer.cuda_ipc import CudaIpcTransport, GpuHandle
from infer_engines.weights.transfer.serialization import dtype_named
from infer_engines.weights.transfer.shared_memory import MemoryHandle, SharedMemoryTransport

TransportName = Literal["cuda_ipc", "shared_memory", "broadcast", "messages"]
Destination = Callable[[Weight], Tensor | None]  # as `WeightWriter.destination`


@dataclass(frozen=True)
class Offer:
    """The ways that a sender has. A receiver takes the best that works for it."""

    slot_bytes: int
    memory: MemoryHandle | None = None
    gpu_memory: GpuHandle | None = None
    group: str | None = None


@dataclass(frozen=True)
class Choice:
    transport: TransportName
    gpu: str | None = None  # as `nccl_gpu` gives it


class Receiver:
    """For one update, on one thread. `groups` are those that this process has joined, by their ids."""

    def __init__(self, groups: Mapping[str, broadcast.Group], max_bytes: float = math.inf) -> None:
        self._groups, self._max_bytes = groups, max_bytes
        self._transport = Transport()
        self._group: broadcast.Group | None = None
        self._count = 0
        self._arriving: list[tuple[int, list[Piece], memoryview]] = []
        self._unfinished: tuple[Piece, Tensor] | None = None  # the last piece, and the tensor that it went into

    def attach(self, offer: Offer) -> Choice:
        """The last call before the first bucket counts. Without one, buckets come in the messages."""
        if self._count:
            raise WeightSyncError("the transport cannot change in the middle of an update")
        self._transport.close()
        device = broadcast.device_in_use()
        name, self._transport = self._choose(offer, device)
        return Choice(name, broadcast.nccl_gpu(device))

    def receive(self, message: bytes, destination: Destination) -> Iterator[Weight]:
        """The weights that are whole by now, each valid until the next. A broadcast's come one message later."""
        number, pieces, payload = unpack_message(message, self._max_bytes)
        if number != self._count:
            raise WeightSyncError(f"bucket {number!r} came in the place of bucket {self._count}")
        self._count += 1
        self._transport.start(number, sum(piece.nbytes for piece in pieces))
        self._arriving.append((number, pieces, payload))
        while len(self._arriving) > self._transport.is_asynchronous:
            yield from self._unpack(*self._arriving.pop(0), destination)

    def finish(self, destination: Destination) -> Iterator[Weight]:
        """The weights that are left after the last message."""
        while self._arriving:
            yield from self._unpack(*self._arriving.pop(0), destination)
        if self._unfinished is not None:
            raise WeightSyncError(f"the update ended in the middle of {self._unfinished[0].name}")
        self._group = None

    def close(self) -> None:
        """Unless it has finished, it leaves its group, whose members may be at different buckets."""
        if self._group is not None:
            self._group.close()
        self._transport.close()
        self._transport, self._group, self._arriving, self._unfinished = Transport(), None, [], None

    def _choose(self, offer: Offer, device: torch.device) -> tuple[TransportName, Transport]:
        self._group = None
        with contextlib.suppress(OSError):
            if offer.memory is not None:
                shared = SharedMemoryTransport.open(offer.memory, offer.slot_bytes)
                with contextlib.suppress(OSError):  # a GPU's handle means nothing on another machine
                    if offer.gpu_memory is not None and devices.is_cuda(device):
                        return "cuda_ipc", CudaIpcTransport(offer.slot_bytes, device, offer.gpu_memory)
                return "shared_memory", shared
        if (group := self._groups.get(offer.group or "")) and group.is_usable:
            self._group = group
            return "broadcast", broadcast.BroadcastTransport(offer.slot_bytes, group)
        return "messages", Transport()

    def _unpack(
        self, number: int, pieces: list[Piece], payload: memoryview, destination: Destination
    ) -> Iterator[Weight]:
        bucket, offset = self._transport.finish(number, sum(piece.nbytes for piece in pieces), payload), 0
        for piece in pieces:
            if (whole := self._assemble(piece, piece.view(bucket, offset), destination)) is not None:
                yield Weight(piece.name, whole, adapted=bool(piece.adapted))
            offset += piece.nbytes

    def _assemble(self, piece: Piece, values: Tensor, destination: Destination) -> Tensor | None:
        """The tensor, if this is its last piece."""
        last, whole = self._unfinished or (piece._replace(stop=0), None)
        if piece != last._replace(start=last.stop, stop=piece.stop):
            raise WeightSyncError(f"the pieces of {last.name} do not follow each other")
        is_last = piece.stop == math.prod(piece.shape)
        if whole is None:
            if is_last:
                return values.view(piece.shape)
            blank = torch.empty(piece.shape, dtype=dtype_named(piece.dtype), device="meta")
            whole = destination(Weight(piece.name, blank))
            whole = _allocate(blank, values.device) if whole is None else whole
        with torch.inference_mode():  # also permits writing to tensors that were made in that mode
            whole.view(-1)[piece.start : piece.stop].copy_(values)
        self._unfinished = None if is_last else (piece, whole)
        return whole if is_last else None


def _allocate(blank: Tensor, device: torch.device) -> Tensor:
    try:
        return torch.empty_like(blank, device=device)
    except torch.OutOfMemoryError:  # an engine's KV cache may fill its GPU
        return torch.empty_like(blank, device="cpu")

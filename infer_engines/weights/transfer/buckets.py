"""Tensors go to another process in buckets: flat buffers of one size, each with a message that lists its pieces.

A tensor that is larger than a bucket is cut into pieces. Nothing is ever unpickled.
"""

import json
import math
from typing import NamedTuple

import torch
from torch import Tensor

from infer_engines import checks
from infer_engines.errors import WeightSyncError
from infer_engines.weights.transfer.serialization import MAX_HEADER_BYTES, dtype_named

BUCKET_BYTES = 16 << 20
SLOTS = 3  # while one bucket is filled, the one before travels, and the one before that is written
PAGE_BYTES = 4096  # a slot's size is a multiple of this

_ALIGNMENT = 16  # so that any piece can be viewed in any dtype
_LENGTH_BYTES = 8


class Piece(NamedTuple):
    """The elements of a flattened tensor from `start` to `stop`."""

    name: str
    shape: list[int]
    dtype: str
    adapted: bool
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        """With the padding that follows it."""
        return round_up((self.stop - self.start) * dtype_named(self.dtype).itemsize, _ALIGNMENT)

    def view(self, bucket: Tensor, offset: int) -> Tensor:
        return bucket[offset : offset + self.nbytes].view(dtype_named(self.dtype))[: self.stop - self.start]


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def pack_message(number: int, pieces: list[Piece], payload: bytes | memoryview) -> bytes:
    header = json.dumps([number, pieces]).encode()
    return b"".join([len(header).to_bytes(_LENGTH_BYTES, "little"), header, payload])


def unpack_message(message: bytes, max_bytes: float) -> tuple[int, list[Piece], memoryview]:
    """It refuses a tensor of more than `max_bytes`."""
    end = _LENGTH_BYTES + min(int.from_bytes(message[:_LENGTH_BYTES], "little"), MAX_HEADER_BYTES)
    try:
        number, listed = json.loads(message[_LENGTH_BYTES:end])
        pieces = [Piece(*fields) for fields in listed]
        for piece in pieces:
            checks.label("a name", piece.name)
            elements = math.prod(checks.integer("a size", side, low=0) for side in piece.shape)
            checks.integer("a piece's end", piece.stop, checks.integer("its start", piece.start, low=0), elements)
            if (size := elements * dtype_named(piece.dtype).itemsize) > max_bytes:
                raise WeightSyncError(f"a tensor of {size:,} bytes is over the limit of {max_bytes:,}")
    except (ValueError, TypeError) as error:
        raise WeightSyncError(f"the bucket is not the list of names and shapes expected: {error}") from None
    return number, pieces, memoryview(message)[end:]


class Transport:
    """One end of the way that one update's buckets take. They are numbered from 0, and take the slots in turn.

    In this plain one, a bucket's bytes are part of its message.
    """

    is_asynchronous = False  # whether a bucket is still on its way when `start` returns

    def __init__(self, slot_bytes: int = 0, device: torch.device | None = None) -> None:
        self.slot_bytes, self.device = slot_bytes, device or torch.device("cpu")
        self._slots: dict[int, Tensor] = {}

    def slot(self, number: int) -> Tensor:
        """The bytes of this bucket at this end."""
        return self._allocated(0)

    def send(self, number: int, size: int) -> bytes | memoryview:
        """Sends the first `size` bytes of the slot. Returns what its message must bring to `start` and `finish`."""
        return self.slot(number)[:size].numpy().data

    def start(self, number: int, size: int) -> None:
        """Begins to receive a bucket."""
        if self.slot_bytes and size > self.slot_bytes:
            raise WeightSyncError(f"a bucket of {size:,} bytes is over the limit of {self.slot_bytes:,}")

    def finish(self, number: int, size: int, payload: memoryview) -> Tensor:
        """The bucket, once it has arrived. It is valid until the next call."""
        if len(payload) != size:
            raise WeightSyncError(f"a bucket has {len(payload):,} bytes, and its tensors have {size:,}")
        return torch.frombuffer(bytearray(payload or b"\0"), dtype=torch.uint8)

    def close(self) -> None:
        self._slots = {}

    def _allocated(self, index: int) -> Tensor:
        if index not in self._slots:
            self._slots[index] = torch.zeros(self.slot_bytes, dtype=torch.uint8, device=self.device)
        return self._slots[index]

"""Tensors go to another process in buckets, since a message for each would cost more than its copy."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch

from infer_engines.lora import Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer.serialization import pack_bucket, unpack_bucket
from infer_engines.weights.transfer.writer import WeightWriter


class BucketWriter(WeightWriter):
    """A bucket holds copies in the engine's dtype, on `device`. A tensor over the limit goes alone."""

    def __init__(self, layout: Layout, bucket_bytes: int, device: torch.device) -> None:
        self._layout, self._bucket_bytes, self._device = layout, bucket_bytes, device
        self._bucket: list[Weight] = []
        self._size = 0

    @abstractmethod
    def send(self, bucket: list[Weight]) -> None: ...

    def write(self, weight: Weight) -> None:
        dtype = self._layout.specs[weight.name].dtype
        if self._size + weight.tensor.numel() * dtype.itemsize > self._bucket_bytes:
            self.flush()
        tensor = weight.tensor.detach().to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)
        self._bucket.append(replace(weight, tensor=tensor))
        self._size += tensor.nbytes

    def flush(self) -> None:
        if self._bucket:
            self.send(self._bucket)
            self._bucket, self._size = [], 0


class BucketTransport(ABC):
    """Carries buckets between two processes. What `send` gives to `post` must reach the other's `receive`."""

    @abstractmethod
    def send(self, bucket: list[Weight], post: Callable[[bytes], None]) -> None: ...

    @abstractmethod
    def receive(self, posted: bytes) -> list[Weight]: ...

    def close(self) -> None:  # noqa: B027
        """Let go of any connection of its own."""


class SafetensorsTransport(BucketTransport):
    """Posts the bucket itself."""

    def send(self, bucket: list[Weight], post: Callable[[bytes], None]) -> None:
        post(pack_bucket(bucket))

    def receive(self, posted: bytes) -> list[Weight]:
        return unpack_bucket(posted)

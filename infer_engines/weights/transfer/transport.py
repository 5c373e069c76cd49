"""How a bucket gets from one process to another that it can already post bytes to."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from infer_engines.lora import Weight
from infer_engines.weights.transfer.serialization import pack_bucket, unpack_bucket


class BucketTransport(ABC):
    """Each side has one. The bytes that `send` gives to `post` must reach the other's `receive`."""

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

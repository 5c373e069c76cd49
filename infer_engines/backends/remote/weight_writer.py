"""The trainer's end of one update. Until it is committed, closing it makes the host give the update up."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from infer_engines.backends.remote.transport import Feed, Link, LinkError, Message
from infer_engines.errors import WeightSyncError
from infer_engines.lora import Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer import broadcast, serialization
from infer_engines.weights.transfer.buckets import BucketWriter
from infer_engines.weights.transfer.writer import write_all


@dataclass(frozen=True)
class Route:
    """How buckets travel."""

    collective: str | None  # a backend of torch.distributed, or None for safetensors over the link
    device: torch.device
    bucket_bytes: int


class _Buckets(BucketWriter):
    def __init__(self, layout: Layout, route: Route, send: Callable[[list[Weight]], None]) -> None:
        super().__init__(layout, route.bucket_bytes, route.device)
        self._send = send

    def send(self, bucket: list[Weight]) -> None:
        self._send(bucket)

    def commit(self) -> int:
        self.flush()
        return 0


class Sending:
    """Of the ranks that read one sharded source together, the first to arrive leads, and the others send nothing."""

    def __init__(self, link: Link, feed: Feed, route: Route, exits: contextlib.ExitStack) -> None:
        self._link, self._feed, self._route = link, feed, route
        self._pair: broadcast.Pair | None = None
        opening = feed.read()
        self._id, self._leads = opening["update"], opening["leads"]
        if not self._leads:
            return
        if (port := opening.get("port")) is not None:
            assert route.collective is not None
            store = broadcast.join_store(link.host_name, port, link.timeout)
            self._pair = broadcast.Pair(
                route.collective, store, broadcast.SENDER, feed.address, route.device, link.timeout
            )
            exits.callback(self._pair.close)
        feed.read()  # it is ready, having dealt with the requests in flight

    def send_weights(self, weights: Iterable[Weight], layout: Layout) -> None:
        if not self._leads:
            for _ in weights:  # its shards are part of what the leader gathers
                pass
            return
        write_all(_Buckets(layout, self._route, self._send_bucket), weights)

    def _send_bucket(self, bucket: list[Weight]) -> None:
        if self._pair is None:
            self.send_packed(serialization.pack_bucket(bucket))
        else:
            manifest, work = self._pair.send(bucket)
            self._link.call("admin/announce", {"update": self._id, "manifest": manifest})
            self._pair.wait(work)

    def send_packed(self, packed: bytes) -> None:
        if self._leads:
            self._link.call(f"admin/bucket/{self._id}", packed)

    def commit(self, repeated: Iterable[str] = ()) -> Message:
        if self._leads:
            self._link.call("admin/commit", {"update": self._id, "repeated": [*repeated]})
        while "version" not in (outcome := self._feed.read()):
            pass
        return outcome


@contextlib.contextmanager
def sending(link: Link, route: Route, terms: Message) -> Iterator[Sending]:
    try:
        with contextlib.ExitStack() as exits:
            feed = link.watch("admin/update", {**terms, "timeout": link.timeout})
            exits.callback(feed.close)
            yield Sending(link, feed, route, exits)
    except LinkError as error:
        raise WeightSyncError(
            f"{error}. The server has wholly the old weights or the new, or refuses to generate: send the update again"
        ) from None

"""Sends the buckets of one update to workers."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from infer_engines.errors import SwiftliteError
from infer_engines.executors.executor import Executor
from infer_engines.executors.replica import Replica, WorkerLostError
from infer_engines.executors.worker import Args, Method, Reply, Worker
from infer_engines.lora import Weight
from infer_engines.weights.layout import WeightSpec
from infer_engines.weights.transfer.broadcast import Invitation, Progress
from infer_engines.weights.transfer.receiver import Choice, Offer
from infer_engines.weights.transfer.sender import BucketWriter, Sender

Replies = Callable[[dict[Replica, Future[Any]]], list[Any]]  # as `ReplicaGroup.replies`

_SMALL_BYTES = 1 << 16  # of a message that is cheaper to send to each worker than to share


class _PeerLostError(Exception):
    """Not a `SwiftliteError`, which the sender would take for a network that does not let the broadcast through."""

    def __init__(self, replica: Replica, sent: Future[Any]) -> None:
        self.replica, self.sent = replica, sent


@dataclass(frozen=True)
class _WorkerPeer:
    replica: Replica
    find_address: Callable[[], str] = field(compare=False)

    def attach(self, offer: Offer) -> Choice:
        return self._call(Worker.attach, offer)

    def join(self, invitation: Invitation) -> None:
        self._call(Worker.join, invitation, self.find_address)

    def exchange(self, group: str, entries: dict[str, str]) -> Progress:
        return self._call(Worker.exchange, group, entries)

    def _call(self, method: Method[*Args, Reply], *args: *Args) -> Reply:
        sent = self.replica.send(method, *args)
        try:
            return self.replica.reply(sent)
        except WorkerLostError:
            raise _PeerLostError(self.replica, sent) from None


class WorkerWriter(BucketWriter[_WorkerPeer]):
    """`replies` waits for the workers, and decides whether the update goes on without one that fails."""

    def __init__(
        self,
        executor: Executor,
        sender: Sender,
        specs: Mapping[str, WeightSpec],
        replicas: Sequence[Replica],
        replies: Replies,
    ) -> None:
        super().__init__(sender, specs)
        self.behind: list[Replica] = []  # after the commit, those that a broken broadcast has left with a part
        self._executor, self._replicas, self._replies = executor, [*replicas], replies

    def begin(self) -> None:
        self._replies(pending := {replica: replica.send(Worker.begin_write) for replica in self._replicas})
        self._replicas, find_address = _answering_none(pending), self._executor.find_address
        while self._replicas and not self._transports:
            try:
                self.connect([_WorkerPeer(replica, find_address) for replica in self._replicas], find_address())
            except _PeerLostError as lost:
                self.disconnect(has_failed=True)
                self._replies({lost.replica: lost.sent})
                self._replicas.remove(lost.replica)

    def write(self, weight: Weight) -> None:
        if self._replicas:
            super().write(weight)

    def post(self, messages: list[tuple[bytes, list[_WorkerPeer]]]) -> Callable[[], object]:
        pending: dict[Replica, Future[SwiftliteError | None]] = {}
        for message, peers in messages:
            shared = self._executor.share(message) if len(message) > _SMALL_BYTES else message
            pending |= {peer.replica: peer.replica.send(Worker.write, shared) for peer in peers}
        return partial(self._replies, pending)

    def commit(self) -> int:
        self.drain()
        pending = {replica: replica.send(Worker.commit_write) for replica in self._replicas}
        copied = self._replies(pending)
        self.behind = _answering_none(pending)
        self.disconnect(has_failed=False)
        return max(filter(None, copied), default=0)

    def abort(self) -> None:
        for replica in self._replicas:
            replica.send(Worker.abort_write)
        self.disconnect(has_failed=True)


def _answering_none(pending: Mapping[Replica, Future[Any]]) -> list[Replica]:
    return [replica for replica, reply in pending.items() if not reply.exception() and reply.result() is None]

"""The trainer's end of one update. Until it is committed, closing its stream makes the server give the update up."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from infer_engines.backends.remote import messages
from infer_engines.backends.remote.http import HttpTransport, ReplyStream
from infer_engines.engine.commands import result_of
from infer_engines.lora import LoraUpdate, Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer.broadcast import Invitation, Progress
from infer_engines.weights.transfer.receiver import Choice, Offer
from infer_engines.weights.transfer.sender import BucketWriter, Sender
from infer_engines.weights.transfer.serialization import pack_adapter


class ServerPeer:
    """The server as a receiver of buckets. It stays in a broadcast's group while the stream from `join` is open."""

    def __init__(self, transport: HttpTransport) -> None:
        self.transport = transport
        self.update = ""  # the id of the one that is being sent
        self._membership: ReplyStream | None = None

    def attach(self, offer: Offer) -> Choice:
        return self.transport.call(messages.ATTACH, messages.Attach(update=self.update, offer=offer)).choice

    def join(self, invitation: Invitation) -> None:
        self.leave()
        _, self._membership = self.transport.open(messages.JOIN, messages.Join(invitation=invitation))

    def exchange(self, group: str, entries: dict[str, str]) -> Progress:
        return self.transport.call(messages.EXCHANGE, messages.Exchange(group=group, entries=entries)).progress

    def leave(self) -> None:
        if self._membership is not None:
            self._membership.close()


class RemoteWriter(BucketWriter[ServerPeer]):
    """Of the ranks that read one sharded source together, the first to arrive leads, and the others send nothing."""

    def __init__(
        self,
        server: ServerPeer,
        sender: Sender,
        request: messages.BeginUpdate,
        layout: Layout,
        repeated: Sequence[str] = (),  # read at the commit
        lora: LoraUpdate | None = None,
    ) -> None:
        super().__init__(sender, layout.specs)
        self.version: int | None = None  # the server's, once committed
        self._server, self._transport = server, server.transport
        self._request, self._repeated, self._lora = request, repeated, lora
        self._exits = contextlib.ExitStack()
        self._poster = ThreadPoolExecutor(1, "swiftlite-buckets")  # so that the next bucket is gathered meanwhile

    def begin(self) -> None:
        self._opened, self._stream = self._transport.open(messages.UPDATE, self._request)
        self._exits.callback(self._stream.close)
        if self._opened.leads:
            if self._lora is not None:
                self.send(pack_adapter(self._lora.adapter))
            self._stream.read(messages.Reply)  # the server has dealt with the requests in flight

    def write(self, weight: Weight) -> None:
        if self._opened.leads:
            if not self._transports:
                self._server.update = self._opened.update
                self.connect([self._server], self._stream.address)
            super().write(weight)

    def post(self, messages: list[tuple[bytes, list[ServerPeer]]]) -> Callable[[], None]:
        [(message, _)] = messages
        return partial(result_of, self._poster.submit(self.send, message))

    def send(self, data: bytes) -> None:
        if self._opened.leads:
            self._transport.call(messages.bucket_of(self._opened.update), data)

    def commit(self) -> int:
        if self._opened.leads:
            self.drain()
            base = self._lora.base if self._lora else {}
            commit = messages.Commit(update=self._opened.update, repeated=[*self._repeated], base=base)
            self._transport.call(messages.COMMIT, commit)
        result = self._stream.read(messages.UpdateResult)
        self.version = result.version
        self._exits.close()
        self._poster.shutdown()
        self.disconnect(has_failed=False)
        return result.bytes

    def abort(self) -> None:
        self._exits.close()
        self._poster.shutdown(wait=False, cancel_futures=True)
        self._server.leave()
        self.disconnect(has_failed=True)

"""The trainer's end of one update. Until it is committed, closing its stream makes the server give the update up."""

from collections.abc import Callable, Sequence

from infer_engines.backends.remote import messages
from infer_engines.backends.remote.http import HttpTransport, ReplyStream
from infer_engines.engine.cancellation import Cancellation
from infer_engines.engine.commands import EngineThread
from infer_engines.lora import LoraUpdate, Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer.broadcast import Invitation, Progress
from infer_engines.weights.transfer.receiver import Choice, Offer
from infer_engines.weights.transfer.sender import BucketWriter, Sender
from infer_engines.weights.transfer.serialization import pack_adapter


class ServerPeer:
    """The server as a receiver of buckets. It stays in a broadcast's group while the stream from `join` is open."""

    def __init__(self, transport: HttpTransport, thread: EngineThread) -> None:
        self.transport, self.thread = transport, thread
        self.update = ""  # the id of the one that is being sent
        self._membership: ReplyStream | None = None

    def attach(self, offer: Offer) -> Choice:
        return self.transport.call(messages.ATTACH, messages.Attach(update=self.update, offer=offer)).choice

    def join(self, invitation: Invitation) -> None:
        self.leave()
        self._membership = ReplyStream(self.transport)
        self.transport.open(messages.JOIN, messages.Join(invitation=invitation), self._membership)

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
        cancellation: Cancellation,
        repeated: Sequence[str] = (),  # read at the commit
        lora: LoraUpdate | None = None,
    ) -> None:
        super().__init__(sender, layout.specs)
        self.version: int | None = None  # the server's, once committed
        self._server, self._transport = server, server.transport
        self._request, self._repeated, self._lora = request, repeated, lora
        self._cancellation = cancellation
        self._stream = ReplyStream(server.transport)
        self._is_aborted = False

    def begin(self) -> None:
        self._opened, _ = self._transport.open(messages.UPDATE, self._request, self._stream)
        self._cancellation.on_cancel(self._stream.close)
        if self._opened.leads:
            if self._lora is not None:
                self.send(pack_adapter(self._lora.adapter))
            self._stream.read(messages.Reply)  # the server has dealt with the requests in flight

    def write(self, weight: Weight) -> None:
        self._cancellation.begin_writing()
        if self._opened.leads:
            if not self._transports:
                self._server.update = self._opened.update
                self.connect([self._server], self._stream.address)
            super().write(weight)

    def post(self, messages: list[tuple[bytes, list[ServerPeer]]]) -> Callable[[], None]:
        [(message, _)] = messages
        return self._server.thread.post(lambda: self.send(message)).result  # the next bucket is gathered meanwhile

    def send(self, data: bytes) -> None:
        if self._opened.leads and not self._is_aborted:
            self._transport.call(messages.bucket_of(self._opened.update), data)

    def commit(self) -> int:
        self._cancellation.begin_writing()
        if self._opened.leads:
            self.drain()
            base = self._lora.base if self._lora else {}
            commit = messages.Commit(update=self._opened.update, repeated=[*self._repeated], base=base)
            self._transport.call(messages.COMMIT, commit)
        result = self._stream.read(messages.UpdateResult)
        self.version = result.version
        self._stream.close()
        self.disconnect(has_failed=False)
        return result.bytes

    def abort(self) -> None:
        self._is_aborted = True
        self._stream.close()
        self._server.leave()
        self.disconnect(has_failed=True)

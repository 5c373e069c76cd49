"""How a client reaches its server. Only `http.py` knows how the messages travel."""

from typing import Protocol

from infer_engines.backends.remote.messages import Operation, ReplyT, RequestT


class ReplyStream(Protocol):
    """Replies that the server sends as things happen. Closing it, from any thread, ends the work that it reports on."""

    address: str  # ours, on the way to the server

    def read(self, kind: type[ReplyT]) -> ReplyT:
        """Waits for as long as the server sends heartbeats. The stream's end is an error."""

    def close(self) -> None: ...


class Transport(Protocol):
    url: str
    hostname: str
    timeout: float
    may_administer: bool
    server_id: str | None  # once set, a server that has restarted refuses us

    def call(self, operation: Operation[RequestT, ReplyT], request: RequestT, *, retry: bool = True) -> ReplyT:
        """With `retry` it waits out a `BusyError`, for `timeout` at most."""

    def open(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> tuple[ReplyT, ReplyStream]:
        """The first reply, and the stream of those that follow."""

    def close(self) -> None:
        """Ends every call and stream under way."""

"""The store at which the two sides of a broadcast meet. It lies in the server's memory, behind the admin key."""

import base64
from collections.abc import Sequence
from datetime import timedelta

from infer_engines.backends.remote import messages
from infer_engines.backends.remote.http import HttpTransport
from infer_engines.weights.transfer.broadcast import c10d


class RemoteStore(c10d.Store):  # type: ignore[misc]
    """Has what a process group calls. A `TCPStore` in its place would listen on a port that anyone can use."""

    def __init__(self, transport: HttpTransport, update: str) -> None:
        super().__init__()
        self._transport, self._update = transport, update
        self._known: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        entry = messages.StoreSet(update=self._update, key=key, base64=base64.b64encode(data).decode())
        self._transport.call(messages.STORE_SET, entry)
        self._known[key] = data

    def get(self, key: str) -> bytes:
        """Waits for the server to set it, and raises the update's error if that fails first."""
        if key not in self._known:
            value = self._transport.call(messages.STORE_GET, messages.StoreGet(update=self._update, key=key))
            self._known[key] = base64.b64decode(value.base64)
        return self._known[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        """Asks nothing of the server, since NCCL's monitor polls this from a thread of its own."""
        return all(key in self._known for key in keys)

"""The host's end of a feed."""

import threading
from collections.abc import Callable

from infer_engines.backends.remote.transport import Message


class Outlet:
    """Any thread puts, and the transport takes. The transport closes it once the client has left."""

    def __init__(self) -> None:
        self.on_news: Callable[[], object] = lambda: None  # called when it stops being empty
        self.ended = False  # nothing will follow what is there now
        self._lock = threading.RLock()
        self._messages: list[Message] = []

    def put(self, message: Message, *, is_last: bool = False) -> None:
        with self._lock:
            self._messages.append(message)
            self.ended |= is_last
            if len(self._messages) == 1:
                self.on_news()

    def take(self) -> list[Message]:
        with self._lock:
            messages, self._messages = self._messages, []
        return messages

    def close(self) -> None:
        self.ended = True

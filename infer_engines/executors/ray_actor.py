"""What runs in a replica's process. This file imports quickly, so that a slow node is not taken for a full cluster."""

import os
import queue
import threading
from typing import Any


class Actor:
    """Ray calls it, and a worker wants to ask for its next message, so the worker has a thread of its own."""

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ping(self) -> None:
        """Returns as soon as Ray has found it a place."""

    def begin(self, threads: int | None) -> None:
        import torch

        from infer_engines.executors.worker import Worker

        def serve() -> None:
            try:
                if threads:
                    torch.set_num_threads(threads)
                Worker(self._messages.get, self._replies.put).serve()
            finally:
                os._exit(1)  # or Ray would wait for ever for its reply

        threading.Thread(target=serve, name="swiftlite-engine", daemon=True).start()

    def answer(self, *message: Any) -> Any:
        self._messages.put(message)
        return self._replies.get()

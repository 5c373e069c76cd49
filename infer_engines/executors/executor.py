"""What a child process and Ray have in common."""

import contextlib
import threading
from abc import ABC, abstractmethod
from typing import Any

from infer_engines.executors.backend_spec import BackendSpec
from infer_engines.executors.replica import WorkerHandle
from infer_engines.weights.transfer.sender import BroadcastOptions


class Executor(ABC):
    """Starts the processes in which workers run."""

    restarts = False  # whether a lost worker is replaced
    broadcast: BroadcastOptions | None = None  # for workers on other machines

    @abstractmethod
    def start(self, given_up: threading.Event) -> WorkerHandle:
        """It may wait for room, until the event is set."""

    def loading(self, handle: WorkerHandle, spec: BackendSpec) -> contextlib.AbstractContextManager[BackendSpec]:
        """Surrounds a worker's load, and gives the spec as it is for that worker."""
        return contextlib.nullcontext(spec)

    @staticmethod
    def find_address() -> str:
        """That of the process which calls it, as the other machines reach it. It is pickled by reference."""
        return "127.0.0.1"

    def share(self, data: bytes) -> Any:
        """What to put in a message for a worker to get `data`, sent once for any number of them."""
        return data

    def close(self) -> None:  # noqa: B027
        """Called once every worker has ended. An update on another thread may still call `share`."""

"""Our end of one worker."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from infer_engines.backends.base import Job
from infer_engines.engine.commands import result_of
from infer_engines.errors import EngineError, SwiftliteError
from infer_engines.executors.worker import Cancel, with_adapter
from infer_engines.lora import Adapter, AdapterWeights


class LostError(EngineError):
    """A worker's process is gone."""


class Handle(Protocol):
    def send(self, *message: Any) -> Future[Any]:
        """Does not wait. The future fails only if the worker is lost."""

    def close(self) -> None:
        """Ends the worker, whatever it is doing, and fails what it has not answered."""


class Site(Protocol):
    """Where workers run."""

    restarts: bool  # whether one that is lost is replaced

    def start(self, given_up: threading.Event) -> Handle:
        """It may wait for room, until the event is set."""

    def share(self, data: bytes) -> Any:
        """What to put in a message for a worker to get `data`, sent once for any number of them."""

    def close(self) -> None:
        """Called once every worker has ended. An update on another thread may still call `share`."""


class Replica:
    def __init__(self, handle: Handle, name: str) -> None:
        self.name = name
        self.handle = handle
        self.turns: deque[tuple[Future[Any], int]] = deque()  # under way, each with the version of its weights
        self.adapters: WeakKeyDictionary[Adapter, AdapterWeights] = WeakKeyDictionary()  # as the worker has them
        self._ping: Future[Any] | None = None
        self._jobs: list[Job] = []
        self._cancels: list[Cancel] = []
        self._lock = threading.RLock()

    def add(self, job: Job) -> None:
        self._jobs.append(job)

    def cancel(self, job_id: int, index: int | None) -> None:
        with self._lock:
            if index is None and any(job.id == job_id for job in self._jobs):  # it has not been sent yet
                self._jobs = [job for job in self._jobs if job.id != job_id]
            self._cancels.append((job_id, index))

    def begin_turn(self, version: int) -> None:
        with self._lock:
            jobs = [(with_adapter(job, None), job.adapter and job.adapter.id) for job in self._jobs]
            adapters = {adapter.id for adapter in self.adapters}
            self.turns.append((self.handle.send("turn", jobs, self._cancels, adapters), version))
            self._jobs, self._cancels = [], []

    def flush(self) -> None:
        """Cancels usually go with the next turn."""
        with self._lock:
            if self._cancels and not self._jobs:
                self.handle.send("cancel", self._cancels)
                self._cancels = []

    def check_alive(self) -> None:
        """Reads the answer to the last time that it asked, and so never waits."""
        if self._ping is not None:
            if not self._ping.done():
                return
            self.reply(self._ping)
        self._ping = self.handle.send("call", "check_alive")

    def send(self, *message: Any) -> Future[Any]:
        with self._lock:
            self.flush()
            return self.handle.send(*message)

    def reply(self, sent: Future[Any]) -> Any:
        try:
            reply = result_of(sent)
        except Exception as error:
            raise LostError(f"{self.name} has ended: {str(error).strip().splitlines()[0]}") from None
        if isinstance(reply, SwiftliteError):
            raise reply
        return reply

    def call(self, *message: Any) -> Any:
        return self.reply(self.send(*message))

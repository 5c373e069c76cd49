"""The engine's end of one worker."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import Protocol
from weakref import WeakKeyDictionary

from infer_engines.backends.base import Job, Output, with_adapter
from infer_engines.engine.futures import SafeFuture
from infer_engines.errors import EngineError, SwiftliteError
from infer_engines.executors.worker import Args, Cancel, Method, Reply, Worker
from infer_engines.lora import Adapter, AdapterWeights


class WorkerLostError(EngineError):
    """A worker's process is gone."""


class WorkerHandle(Protocol):
    def send(self, method: Method[*Args, Reply], *args: *Args) -> SafeFuture[Reply | SwiftliteError]:
        """Does not wait. The future fails only if the worker is lost."""

    def close(self) -> None:
        """Ends the worker, whatever it is doing, and fails what it has not answered."""


class Replica:
    """It holds jobs and cancels back, to send them with the next step."""

    def __init__(self, handle: WorkerHandle, name: str) -> None:
        self.handle, self.name = handle, name
        self.steps: deque[tuple[Future[list[Output] | SwiftliteError], int]] = deque()  # unread, with weight versions
        self.adapters: WeakKeyDictionary[Adapter, AdapterWeights] = WeakKeyDictionary()  # as the worker has them
        self._ping: Future[SwiftliteError | None] | None = None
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

    def send_step(self, version: int) -> None:
        with self._lock:
            jobs = [(with_adapter(job, None), job.adapter.id if job.adapter else None) for job in self._jobs]
            adapters = {adapter.id for adapter in self.adapters}
            self.steps.append((self.handle.send(Worker.step, jobs, self._cancels, adapters), version))
            self._jobs, self._cancels = [], []

    def send_drain(self, version: int) -> None:
        self.steps.append((self.send(Worker.drain), version))

    def send_cancels(self) -> None:
        with self._lock:
            if self._cancels and not self._jobs:
                self.handle.send(Worker.cancel, self._cancels)
                self._cancels = []

    def check_alive(self) -> None:
        """Reads the reply to the previous ping, and so never waits."""
        if self._ping is not None:
            if not self._ping.done():
                return
            self.reply(self._ping)
        self._ping = self.handle.send(Worker.check_alive)

    def send(self, method: Method[*Args, Reply], *args: *Args) -> Future[Reply | SwiftliteError]:
        with self._lock:
            self.send_cancels()
            return self.handle.send(method, *args)

    def reply(self, sent: Future[Reply | SwiftliteError]) -> Reply:
        try:
            reply = sent.result()
        except Exception as error:
            raise WorkerLostError(f"{self.name} has ended: {str(error).strip().splitlines()[0]}") from None
        if isinstance(reply, SwiftliteError):
            raise reply
        return reply

    def call(self, method: Method[*Args, Reply], *args: *Args) -> Reply:
        return self.reply(self.send(method, *args))

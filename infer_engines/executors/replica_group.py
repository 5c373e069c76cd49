"""Keeps a set of replicas alike: it sends each change to all, and brings a new one up to date before it joins."""

import contextlib
import itertools
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from infer_engines.backends.base import Job, Output, with_adapter
from infer_engines.engine.commands import result_of
from infer_engines.errors import EngineError, SwiftliteError
from infer_engines.executors.backend_spec import BackendSpec
from infer_engines.executors.worker import Args, BackendInfo, Cancel, Method, Reply, Worker
from infer_engines.logs import logger
from infer_engines.lora import Adapter, AdapterWeights, Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.rotary import Frequencies
from infer_engines.weights.transfer import serialization
from infer_engines.weights.transfer.buckets import BucketWriter

BUCKET_BYTES = 64 << 20
WATCH_SECONDS = 1.0

_RETRY_SECONDS = (0, 5, 30, 120)  # the last goes on


class WorkerLostError(EngineError):
    """A worker's process is gone."""


class WorkerHandle(Protocol):
    def send(self, method: Method[*Args, Reply], *args: *Args) -> Future[Reply | SwiftliteError]:
        """Does not wait. The future fails only if the worker is lost."""

    def close(self) -> None:
        """Ends the worker, whatever it is doing, and fails what it has not answered."""


class Executor(ABC):
    """Starts the processes in which workers run."""

    restarts = False  # whether a lost worker is replaced

    @abstractmethod
    def start(self, given_up: threading.Event) -> WorkerHandle:
        """It may wait for room, until the event is set."""

    def loading(self, handle: WorkerHandle, spec: BackendSpec) -> contextlib.AbstractContextManager[BackendSpec]:
        """Surrounds a worker's load, and gives the spec as it is for that worker."""
        return contextlib.nullcontext(spec)

    def share(self, data: bytes) -> Any:
        """What to put in a message for a worker to get `data`, sent once for any number of them."""
        return data

    def close(self) -> None:  # noqa: B027
        """Called once every worker has ended. An update on another thread may still call `share`."""


class Replica:
    """The engine's end of one worker. It holds jobs and cancels back, to send them with the next step."""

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
            reply = result_of(sent)
        except Exception as error:
            raise WorkerLostError(f"{self.name} has ended: {str(error).strip().splitlines()[0]}") from None
        if isinstance(reply, SwiftliteError):
            raise reply
        return reply

    def call(self, method: Method[*Args, Reply], *args: *Args) -> Reply:
        return self.reply(self.send(method, *args))


class ReplicaGroup:
    def __init__(self, executor: Executor, spec: BackendSpec) -> None:
        self.executor, self._spec = executor, spec
        self.live: tuple[Replica, ...] = ()
        self.lost: list[tuple[Replica, SwiftliteError]] = []  # whose jobs the engine's thread has yet to take back
        self.changing = threading.Lock()  # no replica joins while the others change
        self.written: dict[str, Any] = {}  # each updated tensor's latest shared bucket, for a replica that joins
        self.checksum: str | None = None  # of the checkpoint, while any of its weights is in use
        self._frequencies: Frequencies = {}  # a trainer's, where they are not the config's
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._started: list[Replica] = []
        self._threads: list[threading.Thread] = []
        self._last_loss = ""
        self._asleep: bool | None = None  # whether it has discarded its weights, or None when awake

    def start(self, names: Sequence[str]) -> BackendInfo:
        with ThreadPoolExecutor(len(names), thread_name_prefix="swiftlite-replica") as pool:
            try:
                loading = [pool.submit(self._load, name) for name in names]
                infos = [result_of(future)[1] for future in as_completed(loading)]
            except BaseException:
                self._end_all()  # or the pool would wait for the others to load
                raise
        for warning in dict.fromkeys(warning for info in infos for warning in info.warnings):
            logger.warning("%s", warning)
        self.checksum = infos[0].checksum
        if any(info.checksum != self.checksum for info in infos):
            raise EngineError(f"the replicas have found different weights at {self._spec.request.model}")
        self.live = tuple(future.result()[0] for future in loading)
        self._in_background(self._watch)
        return min(infos, key=lambda each: each.model.max_model_len)

    def check_live(self) -> None:
        if not self.live:
            after = "Others are being started" if self.executor.restarts else "Load a new engine"
            raise EngineError(f"{'no replica is left: ' * self.executor.restarts}{self._last_loss}. {after}")

    def lose(self, replica: Replica, cause: SwiftliteError) -> None:
        with self._lock:
            if replica not in self.live or self._closed.is_set():
                return
            self._last_loss = str(cause).rstrip(".")
            self.live = tuple(other for other in self.live if other is not replica)
            self.lost.append((replica, cause))  # second, or its jobs might be given straight back to it
            self._in_background(lambda: self._replace(replica))
        if self.executor.restarts:
            logger.warning("%s. Its requests go to the others, and a new one is being started.", self._last_loss)

    def on_all(self, method: Method[*Args, Reply], *args: *Args) -> list[Reply]:
        return self.replies({replica: replica.send(method, *args) for replica in self.live})

    def on_any(self, method: Method[*Args, Reply], *args: *Args) -> Reply:
        while True:
            self.check_live()
            for replica in self.live[:1]:
                try:
                    return replica.call(method, *args)
                except WorkerLostError as error:
                    self.lose(replica, error)
                    self._check_open()

    def replies(self, pending: dict[Replica, Future[Reply | SwiftliteError]]) -> list[Reply]:
        """Of those that are not lost. An error is raised once all have answered."""
        replies, errors = [], []
        for replica, future in pending.items():
            try:
                replies.append(replica.reply(future))
            except WorkerLostError as error:
                self.lose(replica, error)
            except SwiftliteError as error:
                errors.append((replica, error))
        for replica, refusal in errors:
            if not (self.executor.restarts and (replies or isinstance(refusal, EngineError))):
                raise refusal
            self.lose(replica, refusal)  # its process lives, and its backend is broken
        self._check_open()
        self.check_live()
        return replies

    def set_frequencies(self, frequencies: Frequencies) -> None:
        with self.changing:
            self._frequencies |= frequencies
            self.on_all(Worker.set_frequencies, frequencies)

    def sleep(self, *, discard: bool) -> None:
        with self.changing:
            self._asleep = discard
            if discard:
                self.written, self.checksum = {}, None
            self.on_all(Worker.sleep, discard)

    def wake_up(self) -> None:
        with self.changing:
            self.on_all(Worker.wake_up)
            self._asleep = None

    def close(self) -> None:
        self._end_all()
        for thread in self._threads:
            thread.join()
        self.written = {}
        self.executor.close()

    def _end_all(self) -> None:
        with self._lock:
            self._closed.set()
            started, self._started, self.live = self._started, [], ()
        _in_parallel(replica.handle.close for replica in started)

    def _in_background(self, work: Callable[[], None]) -> None:
        (thread := threading.Thread(target=work, name="swiftlite-replica", daemon=True)).start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _watch(self) -> None:
        """Finds those that die while idle. It stops when Python exits, since Ray then shuts itself down."""
        while not self._closed.wait(WATCH_SECONDS) and threading.main_thread().is_alive():
            for replica in self.live:
                try:
                    replica.check_alive()
                except SwiftliteError as error:
                    self.lose(replica, error)

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise EngineError("the engine is closed")

    def _load(self, name: str) -> tuple[Replica, BackendInfo]:
        replica = Replica(self.executor.start(self._closed), name)
        try:
            with self._lock:
                self._started.append(replica)
                self._check_open()
            with self.executor.loading(replica.handle, self._spec) as spec:
                return replica, replica.call(Worker.load, spec, self.executor.restarts)
        except BaseException:
            self._end(replica)
            raise

    def _end(self, replica: Replica) -> None:
        replica.handle.close()
        with self._lock, contextlib.suppress(ValueError):
            self._started.remove(replica)

    def _replace(self, lost: Replica) -> None:
        self._end(lost)
        attempts, name = 0, lost.name.capitalize()
        while self.executor.restarts and not self._closed.wait(_RETRY_SECONDS[min(attempts, len(_RETRY_SECONDS) - 1)]):
            attempts += 1
            try:
                self._join(*self._load(lost.name))
                logger.warning("%s is back, with the current weights.", name)
                return
            except Exception as error:
                if not self._closed.is_set():
                    logger.warning("%s could not be started, and will be tried again: %s", name, error)

    def _join(self, replica: Replica, info: BackendInfo) -> None:
        with self.changing:
            try:
                if self.checksum not in (None, info.checksum):
                    raise EngineError(f"{self._spec.request.model} no longer has the weights that the others run")
                if self.written:
                    replica.call(Worker.begin_write)
                    for bucket, names in itertools.groupby(self.written, self.written.__getitem__):
                        replica.call(Worker.write, bucket, set(names))
                    replica.call(Worker.commit_write)
                if self._frequencies:
                    replica.call(Worker.set_frequencies, self._frequencies)
                replica.call(Worker.refresh)
                if self._asleep is not None:
                    replica.call(Worker.sleep, self._asleep and not self.written)
                with self._lock:
                    self._check_open()
                    self.live = (*self.live, replica)
            except BaseException:
                self._end(replica)
                raise


class ReplicaWriter(BucketWriter):
    """Each bucket is packed while the replicas write the one before."""

    def __init__(self, group: ReplicaGroup, layout: Layout, on_end: Callable[[], None]) -> None:
        super().__init__(layout, BUCKET_BYTES, torch.device("cpu"))
        self._group = group
        self._names: set[str] = set()
        self._pending: dict[Replica, Future[SwiftliteError | None]] = {}
        self._exits = contextlib.ExitStack()
        self._exits.callback(on_end)

    def begin(self) -> None:
        self._exits.enter_context(self._group.changing)
        self._group.on_all(Worker.begin_write)

    def send(self, bucket: list[Weight]) -> None:
        group, names = self._group, {weight.name for weight in bucket}
        shared = group.executor.share(serialization.pack_bucket(bucket))
        group.replies(self._pending)
        if group.executor.restarts:
            owners = self._owners(names)  # an earlier update may have written the same tensor under a tied name
            for name in group.written.keys() - self._names:
                if self._layout.specs[name].owner in owners:
                    del group.written[name]
            group.written |= dict.fromkeys(names, shared)
        self._names |= names
        self._pending = {replica: replica.send(Worker.write, shared, names) for replica in group.live}

    def commit(self) -> int:
        self.flush()
        self._group.replies(self._pending)
        copied = max(self._group.on_all(Worker.commit_write))
        if self._owners(self._group.written) >= self._owners(self._layout.specs):
            self._group.checksum = None
        self._exits.close()
        return copied

    def abort(self) -> None:
        with self._exits:
            for replica in self._group.live:
                replica.send(Worker.abort_write)

    def _owners(self, names: Iterable[str]) -> set[str]:
        return {self._layout.specs[name].owner for name in names}


def _in_parallel(actions: Iterable[Callable[[], None]]) -> None:
    """Each may wait for a process to end."""
    threads = []
    for action in actions:
        try:
            (thread := threading.Thread(target=action, name="swiftlite-replica")).start()
            threads.append(thread)
        except RuntimeError:  # Python is exiting
            action()
    for thread in threads:
        thread.join()

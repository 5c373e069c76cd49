"""Keeps a set of replicas alike: it sends each change to all, and brings a new one up to date before it joins."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

import torch

from infer_engines import devices
from infer_engines.errors import EngineError, SwiftliteError, UnsupportedError
from infer_engines.executors.backend_spec import BackendSpec
from infer_engines.executors.executor import Executor
from infer_engines.executors.replica import Replica, WorkerLostError
from infer_engines.executors.worker import Args, BackendInfo, Method, Reply, Worker
from infer_engines.executors.worker_writer import Replies, WorkerWriter
from infer_engines.logs import logger
from infer_engines.lora import Weight
from infer_engines.weights.layout import Layout, WeightSpec
from infer_engines.weights.rotary import Frequencies
from infer_engines.weights.transfer.buckets import BUCKET_BYTES
from infer_engines.weights.transfer.sender import Sender
from infer_engines.weights.transfer.writer import WeightWriter, write_all

WATCH_SECONDS = 1.0

_RETRY_SECONDS = (0, 5, 30, 120)  # the last goes on


class ReplicaGroup:
    def __init__(self, executor: Executor, spec: BackendSpec) -> None:
        self.executor, self._spec = executor, spec
        self.live: tuple[Replica, ...] = ()
        self.lost: list[tuple[Replica, SwiftliteError]] = []  # whose jobs the engine's thread has yet to take back
        self.changing = threading.Lock()  # no replica joins while the others change
        self.sender = Sender(BUCKET_BYTES, executor.broadcast)
        self.written: dict[str, Weight] = {}  # a copy of each updated tensor, oldest first, for a replica that joins
        self.checksum: str | None = None  # of the checkpoint, while any of its weights is in use
        self._platform: str | None = None  # of every replica, if they are deterministic
        self._frequencies: Frequencies = {}  # a trainer's, where they are not the config's
        self._specs: dict[str, WeightSpec] = {}  # as a live replica last gave them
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
                infos = [future.result()[1] for future in as_completed(loading)]
            except BaseException:
                self._end_all()  # or the pool would wait for the others to load
                raise
        for warning in dict.fromkeys(warning for info in infos for warning in info.warnings):
            logger.warning("%s", warning)
        self.checksum, self._platform = infos[0].checksum, infos[0].platform
        for info in infos:
            self._check_platform(info)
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

    def live_replies(self, pending: dict[Replica, Future[Reply | SwiftliteError]]) -> list[Reply]:
        """For messages that were sent a while ago, perhaps to a replica that has been lost since."""
        return self.replies({replica: future for replica, future in pending.items() if replica in self.live})

    def specs(self) -> dict[str, WeightSpec]:
        self._specs = self.on_any(Worker.specs)
        return self._specs

    def send_copy(self, replicas: Sequence[Replica], weights: Collection[Weight], replies: Replies) -> int:
        """Writes tensors from host memory as one update, and returns the bytes copied. A trainer may be in a step."""
        specs = {each.name: WeightSpec(tuple(each.tensor.shape), each.tensor.dtype, each.name) for each in weights}
        with contextlib.closing(Sender(BUCKET_BYTES, None, uses_gpu=False)) as sender:
            return write_all(WorkerWriter(self.executor, sender, specs, replicas, replies), weights)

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
        self.sender.close()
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

    def _check_platform(self, info: BackendInfo) -> None:
        if info.platform != self._platform:
            raise UnsupportedError(
                f"deterministic=True needs replicas that round alike, and they have {self._platform} and "
                f"{info.platform}: choose one kind of node with ray_options"
            )

    def _join(self, replica: Replica, info: BackendInfo) -> None:
        with self.changing:
            try:
                self._check_platform(info)
                if self.checksum not in (None, info.checksum):
                    raise EngineError(f"{self._spec.request.model} no longer has the weights that the others run")
                for weights in (self._untying(replica), self.written.values()):
                    self.send_copy([replica], weights, lambda pending: [replica.reply(pending[replica])])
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

    def _untying(self, replica: Replica) -> list[Weight]:
        """Unequal values for what it has tied and the others have not. Their own may be equal again, or discarded."""
        with contextlib.suppress(EngineError):  # none is left
            self.specs()
        its, theirs = replica.call(Worker.specs), self._specs
        split = {its[name].owner for name, spec in theirs.items() if spec.owner != its[name].owner}
        tied = {name: spec for name, spec in theirs.items() if its[name].owner in split}
        values = {spec.owner: number for number, spec in enumerate(tied.values())}
        return [
            Weight(name, torch.tensor(values[spec.owner], dtype=spec.dtype, device="cpu").expand(spec.shape))
            for name, spec in tied.items()
        ]


class ReplicaWriter(WeightWriter):
    """Writes to every live replica. Where replicas are replaced, it also keeps the group's copy of each tensor."""

    def __init__(self, group: ReplicaGroup, layout: Layout, on_end: Callable[[], None]) -> None:
        self._group, self._layout = group, layout
        self._workers: WorkerWriter | None = None
        self._names: list[str] = []
        self._earlier: dict[str, list[str]] = {}  # the names in the group's copy, by the name that owns each tensor
        self._on_end, self.lock = on_end, group.changing

    def begin(self) -> None:
        group = self._group
        for name in group.written:
            self._earlier.setdefault(self._layout.specs[name].owner, []).append(name)
        self._workers = WorkerWriter(group.executor, group.sender, self._layout.specs, group.live, group.live_replies)
        self._workers.begin()

    def write(self, weight: Weight) -> None:
        assert self._workers is not None
        self._workers.write(weight)
        if self._group.executor.restarts:
            self._keep(weight)

    def commit(self) -> int:
        assert self._workers is not None
        group, copied = self._group, self._workers.commit()
        if behind := [replica for replica in self._workers.behind if replica in group.live]:
            weights = [group.written[name] for name in self._names]
            copied = max(copied, group.send_copy(behind, weights, group.live_replies))
        if self._owners(group.written) >= self._owners(self._layout.specs):
            group.checksum = None
        self._on_end()
        return copied

    def abort(self) -> None:
        self._on_end()
        if self._workers is not None:
            # Every tensor must now be sent again, and the copy may have some that the replicas never got.
            self._group.written, self._group.checksum = {}, None
            self._workers.abort()

    def _keep(self, weight: Weight) -> None:
        """In the memory of the copy that it replaces, which an earlier update may have written under a tied name."""
        spec, written = self._layout.specs[weight.name], self._group.written
        earlier = [written.pop(name).tensor for name in self._earlier.pop(spec.owner, ())]
        with devices.inference_mode():
            tensor = earlier[0] if earlier else torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
            written[weight.name] = Weight(weight.name, tensor.copy_(weight.tensor), adapted=weight.adapted)
        self._names.append(weight.name)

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

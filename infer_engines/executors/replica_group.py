"""Keeps a set of replicas alike: it sends each change to all, and brings a new one up to date before it joins."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

from infer_engines.engine.commands import result_of
from infer_engines.errors import EngineError, SwiftliteError
from infer_engines.executors.backend_spec import Recipe
from infer_engines.executors.replica import LostError, Replica, Site
from infer_engines.executors.worker import Description
from infer_engines.weights.layout import Layout

logger = logging.getLogger("swiftlite")

WATCH_SECONDS = 1.0

_RETRY_SECONDS = (0, 5, 30, 120)  # the last goes on

Sent = list[tuple[Replica, Future[Any]]]


class Fleet:
    def __init__(self, site: Site, recipe: Recipe) -> None:
        self.site = site
        self.live: tuple[Replica, ...] = ()
        self.lost: list[tuple[Replica, SwiftliteError]] = []  # whose jobs the engine's thread has yet to take back
        self._recipe = recipe
        self._lock = threading.RLock()
        self._changing = threading.Lock()  # no replica joins while the others change
        self._closed = threading.Event()
        self._started: list[Replica] = []
        self._threads: list[threading.Thread] = []
        self._last_loss = ""
        self._written: dict[str, tuple[int, Any]] = {}  # each tensor's latest bucket, and that bucket's update
        self._updates = 0
        self._origin: str | None = None  # of the weights that a replica starts with, while any of those is in use
        self._asleep: bool | None = None  # whether it has discarded its weights, or None when awake

    def start(self, names: Sequence[str]) -> Description:
        with ThreadPoolExecutor(len(names), thread_name_prefix="swiftlite-replica") as pool:
            try:
                loading = [pool.submit(self._load, name) for name in names]
                loaded = [*map(result_of, as_completed(loading))]
            except BaseException:
                self._end_all()  # or the pool would wait for the others to load
                raise
        for warning in dict.fromkeys(warning for _, description in loaded for warning in description.warnings):
            logger.warning("%s", warning)
        self._origin = loaded[0][1].origin
        if any(description.origin != self._origin for _, description in loaded):
            raise EngineError(f"the replicas have found different weights at {self._recipe.request.model}")
        self.live = tuple(future.result()[0] for future in loading)
        self._in_background(self._watch)
        return min((description for _, description in loaded), key=lambda each: int(each.model["max_model_len"]))

    def check_live(self) -> None:
        if not self.live:
            after = "Others are being started" if self.site.restarts else "Load a new engine"
            raise EngineError(f"{'no replica is left: ' * self.site.restarts}{self._last_loss}. {after}")

    def lose(self, replica: Replica, cause: SwiftliteError) -> None:
        with self._lock:
            if replica not in self.live or self._closed.is_set():
                return
            self._last_loss = str(cause).rstrip(".")
            self.live = tuple(other for other in self.live if other is not replica)
            self.lost.append((replica, cause))  # second, or its jobs might be given straight back to it
            self._in_background(lambda: self._replace(replica))
        if self.site.restarts:
            logger.warning("%s. Its requests go to the others, and a new one is being started.", self._last_loss)

    def on_all(self, *message: Any) -> list[Any]:
        return self.replies([(replica, replica.send(*message)) for replica in self.live])

    def on_any(self, *message: Any) -> Any:
        while True:
            self.check_live()
            for replica in self.live[:1]:
                try:
                    return replica.call(*message)
                except LostError as error:
                    self.lose(replica, error)
                    self._check_open()

    def replies(self, sent: Sent) -> list[Any]:
        """Of those that are not lost. An error is raised once all have answered."""
        replies, errors = [], []
        for replica, future in sent:
            try:
                replies.append(replica.reply(future))
            except LostError as error:
                self.lose(replica, error)
            except SwiftliteError as error:
                errors.append((replica, error))
        for replica, refusal in errors:
            if not (self.site.restarts and (replies or isinstance(refusal, EngineError))):
                raise refusal
            self.lose(replica, refusal)  # its process lives, and its backend is broken
        self._check_open()
        self.check_live()
        return replies

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        with self._changing:
            self._updates += 1
            yield

    def commit_write(self, layout: Layout) -> int:
        copied = max(self.on_all("commit_write"))
        if {layout.specs[name].owner for name in self._written} >= {spec.owner for spec in layout.specs.values()}:
            self._origin = None
        return int(copied)

    def sleep(self, *, discard: bool) -> None:
        with self._changing:
            self._asleep = discard
            if discard:
                self._written, self._origin = {}, None
            self.on_all("sleep", discard)

    def wake_up(self) -> None:
        with self._changing:
            self.on_all("call", "wake_up")
            self._asleep = None

    def close(self) -> None:
        self._end_all()
        for thread in self._threads:
            thread.join()
        self._written = {}
        self.site.close()

    def _end_all(self) -> None:
        with self._lock:
            self._closed.set()
            started, self._started, self.live = self._started, [], ()
        _together(replica.handle.close for replica in started)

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

    def _load(self, name: str) -> tuple[Replica, Description]:
        replica = Replica(self.site.start(self._closed), name)
        try:
            with self._lock:
                self._started.append(replica)
                self._check_open()
            return replica, replica.call("load", self._recipe, self.site.restarts)
        except BaseException:
            self._end(replica)
            raise

    def _end(self, replica: Replica) -> None:
        replica.handle.close()
        with self._lock, contextlib.suppress(ValueError):
            self._started.remove(replica)

    def remember(self, parcel: Any, names: set[str], layout: Layout) -> None:
        if not self.site.restarts:
            return
        tied = layout.tied_owners.intersection(layout.specs[name].owner for name in names)
        for name in [name for name in self._written if layout.specs[name].owner in tied] if tied else ():
            if self._written[name][0] < self._updates:  # an older value of the same tensor, under another name
                del self._written[name]
        for name in names:
            self._written.pop(name, None)
            self._written[name] = self._updates, parcel

    def _replace(self, lost: Replica) -> None:
        self._end(lost)
        attempts = 0
        while self.site.restarts and not self._closed.wait(_RETRY_SECONDS[min(attempts, len(_RETRY_SECONDS) - 1)]):
            attempts += 1
            try:
                self._join(*self._load(lost.name))
                logger.warning("%s is back, with the current weights.", lost.name.capitalize())
                return
            except Exception as error:
                if not self._closed.is_set():
                    logger.warning(
                        "%s could not be started, and will be tried again: %s", lost.name.capitalize(), error
                    )

    def _join(self, replica: Replica, description: Description) -> None:
        with self._changing:
            try:
                if self._origin not in (None, description.origin):
                    raise EngineError(f"{self._recipe.request.model} no longer has the weights that the others run")
                names_in, parcels = defaultdict(set), {}
                for name, (_, parcel) in self._written.items():
                    names_in[id(parcel)].add(name)
                    parcels[id(parcel)] = parcel
                if parcels:
                    replica.call("begin_write")
                    for key, parcel in parcels.items():
                        replica.call("write", parcel, names_in[key])
                    replica.call("commit_write")
                replica.call("call", "refresh")
                if self._asleep is not None:
                    replica.call("sleep", self._asleep and not self._written)
                with self._lock:
                    self._check_open()
                    self.live = (*self.live, replica)
            except BaseException:
                self._end(replica)
                raise


def _together(actions: Iterable[Callable[[], None]]) -> None:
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

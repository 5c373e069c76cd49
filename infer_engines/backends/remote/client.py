"""Sends jobs to the server on one thread and reads their outputs on another, so that the engine's own never waits."""

import contextvars
import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from infer_engines.backends.base import Failure, Job, Output
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.adapters import call_with
from infer_engines.backends.remote.backoff import Backoff
from infer_engines.backends.remote.errors import BusyError, GoneError, TransportError
from infer_engines.backends.remote.http import HttpTransport, ReplyStream
from infer_engines.backends.remote.jobs import Batcher
from infer_engines.engine.futures import SafeFuture
from infer_engines.errors import EngineError, as_swiftlite_error
from infer_engines.protocol import EngineStats

Load = tuple[EngineStats, frozenset[int]]  # the server's load, and those of our jobs that it covers

_FEWEST_OFFERED = 8


@dataclass(eq=False)
class _Session:
    """The server's jobs for us. They end with its stream."""

    id: str
    stream: ReplyStream
    sent: dict[int, Job] = field(default_factory=dict)
    cancels: list[messages.Cancellation] = field(default_factory=list)
    awaited: deque[tuple[list[SafeFuture[Load]], frozenset[int]]] = field(default_factory=deque)  # as they were asked


class Client:
    def __init__(self, transport: HttpTransport, batcher: Batcher, max_jobs: int) -> None:
        self._transport = transport
        self._batcher = batcher
        self._max_jobs = self._offered = max_jobs  # on the server at once, which leaves room there for other clients
        self._backoff = Backoff(transport.timeout)
        self._changed = threading.Condition()
        self._queued: dict[int, Job] = {}
        self._stats_wanted: list[SafeFuture[Load]] = []
        self._session: _Session | None = None
        self._closed = False
        self._reader: threading.Thread | None = None
        self._sender: threading.Thread | None = None

    def start(self, deliver: Callable[[list[Output]], None], abort_all: Callable[[], None]) -> None:
        """On the engine's thread. Neither callback may block. They get everything in the order that it happened."""
        self._deliver, self._abort_all = deliver, abort_all
        self._sender = _started("swiftlite-sender", self._send_forever)

    def add(self, job: Job) -> None:
        with self._changed:
            self._queued[job.id] = job

    def cancel(self, job_id: int, index: int | None) -> None:
        with self._changed:
            if index is None:
                self._queued.pop(job_id, None)
            if (session := self._session) and job_id in session.sent:
                session.cancels.append(messages.Cancellation(job_id=job_id, index=index))
                if index is None:
                    del session.sent[job_id]

    def ask_stats(self) -> SafeFuture[Load]:
        """Done once all that was asked before has reached the server, and its outputs until then are delivered."""
        with self._changed:
            self._stats_wanted.append(future := SafeFuture[Load]())
            self._changed.notify()
        return future

    def flush(self) -> None:
        """Wakes the sender. What was added together then travels together."""
        with self._changed:
            if self._has_work():
                self._changed.notify()
            elif not self._queued:
                self._backoff.reset()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._transport.close()
        if self._sender is not None:
            self._sender.join()
        self._lose(self._session, EngineError("the engine is closed"), waiting_too=True)
        if self._reader is not None:
            self._reader.join()

    def _has_work(self) -> bool:
        return bool(self._stats_wanted or (self._session and self._session.cancels) or self._may_offer())

    def _may_offer(self) -> bool:
        has_room = self._session is None or len(self._session.sent) < self._max_jobs
        return bool(self._queued) and has_room and not self._backoff.seconds_left

    def _send_forever(self) -> None:
        while True:
            with self._changed:
                while not (self._closed or self._has_work()):
                    self._changed.wait(self._backoff.seconds_left or (0.05 if self._queued else None))
                if self._closed:
                    return
                session = self._session
            try:
                self._send(session := session or self._open())
            except GoneError as error:  # it did nothing with the request, so what waits can go to a new session
                self._lose(session, error, waiting_too=False)
            except Exception as error:  # or each batch in turn would wait for the same silence
                self._lose(session, error, waiting_too=True)

    def _open(self) -> _Session:
        opened, stream = self._transport.open(messages.SESSION, messages.Request())
        session = _Session(opened.session, stream)
        try:
            if self._reader is not None:
                self._reader.join()
            with self._changed:
                self._reader = _started("swiftlite-reader", partial(self._read_forever, session))
                self._session = session
        except BaseException:
            stream.close()
            raise
        return session

    def _send(self, session: _Session) -> None:
        with self._changed:
            asked = len(self._stats_wanted)
            cancels, session.cancels = session.cancels, []
        if cancels:
            self._transport.call(messages.CANCEL, messages.Cancel(session=session.id, jobs=cancels))
        for _ in range(self._max_jobs):
            if not self._offer(session):
                break
        with self._changed:
            if not asked or session is not self._session:
                return
            session.awaited.append((self._stats_wanted[:asked], frozenset(session.sent)))
            del self._stats_wanted[:asked]
        self._transport.call(messages.STATS, messages.InSession(session=session.id))

    def _offer(self, session: _Session) -> bool:
        """One request with jobs, if any may go."""
        with self._changed:
            if not self._may_offer():
                return False
            room = min(self._offered, self._max_jobs - len(session.sent))
            candidates = [*itertools.islice(self._queued.values(), room)]
        jobs, request = self._batcher.first_of(candidates, session.id)
        with self._changed:
            if session is not self._session:
                return False
            if not all(job.id in self._queued for job in jobs):  # one was cancelled meanwhile
                return True
            session.sent |= {job.id: self._queued.pop(job.id) for job in jobs}
        try:
            self._submit(session, jobs, request)
        except (TransportError, GoneError):
            raise
        except Exception as error:  # the server has said no to these alone
            with self._changed:
                self._fail([job.id for job in jobs if session.sent.pop(job.id, None)], error)
        return True

    def _submit(self, session: _Session, jobs: list[Job], request: messages.Submit) -> None:
        try:
            taken = call_with(self._transport, messages.SUBMIT, request, jobs[0].adapter).taken
        except GoneError:
            self._take_back(session, jobs)
            raise
        except BusyError as error:
            self._offered = min(_FEWEST_OFFERED, self._max_jobs)
            with self._changed:
                if len(session.sent) > len(jobs):  # ours are part of what fills it, and will make room
                    self._backoff.forgive()
                try:
                    self._backoff.refused(error)
                except EngineError as patience_lost:
                    self._fail([*self._queued], patience_lost)
                    self._queued = {}
                    raise
            self._take_back(session, jobs)
        else:
            self._offered = min(max(2 * taken, self._offered), self._max_jobs)
            self._backoff.reset()
            self._take_back(session, jobs[taken:])

    def _take_back(self, session: _Session, jobs: list[Job]) -> None:
        with self._changed:
            if wanted := {job.id: job for job in jobs if session.sent.pop(job.id, None)}:
                self._queued = wanted | self._queued

    def _read_forever(self, session: _Session) -> None:
        try:
            while True:
                self._receive(session, session.stream.read(messages.SessionEvent).event)
        except Exception as error:
            self._lose(session, error, waiting_too=isinstance(error, TransportError) and bool(session.sent))

    def _receive(self, session: _Session, event: messages.Outputs | EngineStats | str) -> None:
        with self._changed:
            if isinstance(event, messages.Outputs):
                for ending in event.endings:
                    session.sent.pop(ending.job_id, None)
                    self._backoff.reset()
                self._deliver([*event.tokens, *event.scores, *(ending.output() for ending in event.endings)])
            elif isinstance(event, EngineStats):
                futures, covered = session.awaited.popleft() if session.awaited else ([], frozenset[int]())
                for future in futures:
                    future.set_result((event, covered))
            else:
                self._abort_all()

    def _lose(self, session: _Session | None, error: Exception, *, waiting_too: bool) -> None:
        with self._changed:
            jobs: list[int] = []
            futures: list[SafeFuture[Load]] = []
            if session is not None:
                jobs, futures = [*session.sent], [future for some, _ in session.awaited for future in some]
                session.sent, session.awaited = {}, deque()
            if session is self._session:
                self._session = None
            if waiting_too:
                jobs, futures = [*jobs, *self._queued], futures + self._stats_wanted
                self._queued, self._stats_wanted = {}, []
            self._fail(jobs, error)
            for future in futures:
                future.set_exception(as_swiftlite_error(error))
            self._changed.notify()
        if session is not None:
            session.stream.close()

    def _fail(self, job_ids: list[int], error: Exception) -> None:
        if job_ids:
            self._deliver([Failure(job_id, as_swiftlite_error(error)) for job_id in job_ids])


def _started(name: str, work: Callable[[], None]) -> threading.Thread:
    """In our context, as part of the engine's thread: a garbage collection there may close the engine."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True)
    thread.start()
    return thread

"""The engine's one thread. It alone steps the backend; other threads send it commands."""

import contextlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from infer_engines import cpu
from infer_engines.backends.base import Aborted, Backend, Failure, Job, Output
from infer_engines.engine.image_pool import ImagePool
from infer_engines.engine.output_processor import Task
from infer_engines.engine.weight_state import WeightState
from infer_engines.errors import EngineError, InvalidRequestError, SwiftliteError, as_swiftlite_error
from infer_engines.protocol import EngineStats, InFlight

T = TypeVar("T")

# Waits are cut into slices: an untimed one does not see Ctrl-C on Windows or in some notebook kernels.
POLL_SECONDS = 0.1

# The engine thread that the running code is part of. A backend's helper threads inherit it with their context.
_serving: ContextVar[threading.Thread | None] = ContextVar("serving", default=None)


@dataclass(eq=False)
class _Pause:
    in_flight: InFlight
    granted: Future[None] = field(default_factory=Future)


class EngineLoop:
    def __init__(self, backend: Backend) -> None:
        self.state = WeightState()
        self._backend = backend
        self._commands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._tasks: dict[str, Task] = {}  # every unfinished task, by request id
        self._started: dict[int, Task] = {}  # those that the backend has, by job id
        self._held: dict[Task, None] = {}  # those that it has not got yet
        self._images = ImagePool(lambda task, done: self._post(lambda: self._take_prepared(task, done)))
        self._pause: _Pause | None = None
        self._closed = False
        self._busy_since: float | None = None
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="swiftlite-engine", daemon=True)
        self._thread.start()

    # Called from any thread.

    @property
    def pulse(self) -> float:
        """The last time that the thread was known not to be stuck."""
        return self._busy_since or time.monotonic()

    def call(self, command: Callable[[], T]) -> T:
        """Run `command` between two steps and wait for its result."""
        return result_of(self._send(command))

    def submit(self, tasks: Sequence[Task]) -> None:
        """The tasks start in the same step. Each gets its result or an error, whatever happens."""

        def fail_if_refused(sent: Future[None]) -> None:
            if error := sent.exception():
                for task in tasks:
                    task.fail(as_swiftlite_error(error))

        self._send(lambda: self._admit(tasks)).add_done_callback(fail_if_refused)

    def cancel(self, tasks: Iterable[Task]) -> None:
        """Stop work that nobody waits for any more. Takes no lock, so a finalizer may call it."""
        if unfinished := [task for task in tasks if not task.done]:
            self._post(lambda: self._abort(unfinished))

    def abort(self, request_id: str | None) -> None:
        def abort_matching() -> None:
            self._abort([task for task in self._tasks.values() if request_id in (None, task.request_id)])

        self._post(abort_matching)

    def stats(self) -> EngineStats:
        def read() -> EngineStats:
            stats = self._backend.stats()
            held = sum(task.sequences for task in (*self._held, *self._images.tasks))
            return replace(stats, waiting=stats.waiting + held)

        return self.call(read)

    @contextlib.contextmanager
    def paused(self, in_flight: InFlight) -> Iterator[None]:
        """No step runs inside this block, and new requests wait for its end. One thread at a time may enter."""
        pause = _Pause(in_flight)
        try:
            self.call(lambda: self._begin_pause(pause))
            result_of(pause.granted)
            yield
        finally:
            self._post(self._end_pause)

    def close(self) -> None:
        self._post(lambda: setattr(self, "_closed", True))
        if _serving.get() is not self._thread:
            self._thread.join()

    def abandon(self) -> None:
        """For a garbage collection, which may run on a daemon thread that closing has to wait for."""
        if threading.current_thread().daemon:
            self._post(lambda: setattr(self, "_closed", True))
        else:
            self.close()

    def check_alive(self) -> None:
        self.check_open()
        self._backend.check_alive()

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("an engine cannot be used in a forked process: load one there")
        if self._closed:
            raise EngineError("the engine is closed")

    def _send(self, command: Callable[[], T]) -> Future[T]:
        self.check_open()
        if _serving.get() is self._thread:
            raise EngineError("the engine cannot be called from inside its own forward pass")
        cpu.release_workers()
        return self._post(command)

    def _post(self, command: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._commands.put((command, future))
        if self._closed:  # the thread may have emptied the queue for the last time
            self._refuse_commands()
        return future

    def _refuse_commands(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._commands.get_nowait()[1].set_exception(EngineError("the engine is closed"))

    # Called on the engine's thread.

    def _run(self) -> None:
        _serving.set(self._thread)
        try:
            while not self._closed:
                self._turn()
        finally:
            self._closed = True
            self._refuse_commands()
            if self._pause is not None and not self._pause.granted.done():
                self._pause.granted.set_exception(EngineError("the engine is closed"))
            for task in self._tasks.values():
                task.abort()
            self._tasks, self._started, self._held = {}, {}, {}
            self._images.close()
            self._backend.close()

    def _turn(self) -> None:
        self._busy_since = time.monotonic()
        try:
            if self._pause is None:
                self._start_held()
            elif not self._pause.granted.done():
                self._try_to_grant(self._pause)
            self._fill_pool()
            busy = self._step()
        except BaseException as error:  # whatever the backend raises, no caller may be left waiting
            busy = True
            self._fail_started(error)
        self._run_commands(block=not busy)

    def _run_commands(self, *, block: bool) -> None:
        if block:
            cpu.release_workers()
        # Only those already queued, so that a stream of commands cannot starve the steps.
        for _ in range(max(self._commands.qsize(), block)):
            if self._closed:
                return
            self._busy_since = None
            command, future = self._commands.get()
            self._busy_since = time.monotonic()
            try:
                future.set_result(command())
            except BaseException as error:
                future.set_exception(as_swiftlite_error(error))

    def _admit(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if task.request_id in self._tasks:
                task.fail(InvalidRequestError(f"request_id {task.request_id!r} is a duplicate of one in flight"))
            else:
                self._tasks[task.request_id], self._held[task] = task, None

    def _start_held(self) -> None:
        for task in [*self._held]:
            self._start(task)

    def _start(self, task: Task) -> None:
        try:
            self.state.check(task.job, self._backend.folded)
            if task.prepare is None and not self._started and self._backend.shares_weights:
                self._backend.refresh()  # the trainer may have stepped while we were idle
            del self._held[task]
            if task.prepare is None:
                self._started[task.job.id] = task
                self._backend.add(task.job)
            else:
                self._images.add(task)
        except Exception as error:
            self._fail(task, error)

    def _fill_pool(self) -> None:
        try:
            self._images.fill(itertools.chain(self._started.values(), self._held))
        except RuntimeError as error:  # no thread can be started
            for task in [*self._images.tasks]:
                self._fail(task, error)

    def _take_prepared(self, task: Task, prepared: Future[Job]) -> None:
        if task.done:
            return
        self._images.remove(task)
        if error := prepared.exception():
            task.fail(as_swiftlite_error(error))
        else:
            task.adopt(prepared.result())
        if task.done:
            self._forget(task)
            return
        self._held[task] = None
        if not self._is_paused():  # a pause that waits for it must let it start
            self._start(task)

    def _is_paused(self) -> bool:
        return self._pause is not None and self._pause.granted.done()

    def _begin_pause(self, pause: _Pause) -> None:
        self._start_held()  # what was submitted before the pause is in flight
        self._pause = pause

    def _end_pause(self) -> None:
        self._pause = None
        for task in [*self._started.values()]:  # those kept across an update
            try:
                self.state.check(task.job, self._backend.folded)
            except SwiftliteError as error:
                self._fail(task, error)

    def _try_to_grant(self, pause: _Pause) -> None:
        if pause.in_flight == "abort":
            self._abort([*self._started.values(), *self._images.tasks])
        if pause.in_flight == "keep" or not (self._started or self._images.tasks):
            pause.granted.set_result(None)

    def _step(self) -> bool:
        """Whether there was anything to do."""
        if busy := bool(self._started) and not self._is_paused():
            self._take(self._backend.step())
        return busy

    def _take(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            if (task := self._started.get(output.job_id)) is None:
                continue
            if isinstance(output, Failure):
                self._fail(task, output.error)
                continue
            if isinstance(output, Aborted):
                self._abort([task])
                continue
            if (stopped := task.accept(output, self.state.version)) is not None:
                self._backend.cancel(output.job_id, stopped)
            if task.done:
                self._forget(task)

    def _abort(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if not task.done:
                task.abort()
                self._forget(task)

    def _fail_started(self, error: BaseException) -> None:
        for task in [*self._started.values()]:
            self._fail(task, error)

    def _fail(self, task: Task, error: BaseException) -> None:
        task.fail(as_swiftlite_error(error))
        self._forget(task)

    def _forget(self, task: Task) -> None:
        self._tasks.pop(task.request_id, None)
        self._held.pop(task, None)
        self._images.remove(task)
        if self._started.pop(task.job.id, None):
            self._backend.cancel(task.job.id)


def result_of(future: Future[T]) -> T:
    while not future.done():
        wait([future], timeout=POLL_SECONDS)
    return future.result()

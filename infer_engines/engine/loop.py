"""Moves requests through a backend, on the engine's thread: admit, step, and hand out the outputs."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TypeVar

from infer_engines.backends.base import Aborted, Backend, Failure, Job, Output, with_adapter
from infer_engines.engine.cancellation import Cancellation
from infer_engines.engine.commands import EngineThread
from infer_engines.engine.futures import SafeFuture
from infer_engines.engine.image_pool import ImagePool
from infer_engines.engine.output_processor import RequestState
from infer_engines.engine.weight_state import WeightState
from infer_engines.errors import EngineError, InvalidRequestError, SwiftliteError, as_swiftlite_error
from infer_engines.protocol import EngineStats, InFlight

T = TypeVar("T")

_STEPPED_WHILE_RUNNING = (
    "an optimiser stepped the tensors that this engine shares while the request was running: finish or close every "
    "stream and infer_iter before a step, or load the engine with share_weights=False"
)


@dataclass(eq=False)
class _Pause:
    in_flight: InFlight
    granted: SafeFuture[None] = field(default_factory=SafeFuture)


class EngineLoop:
    """With `polls` it steps for as long as it has requests.

    Without, the outputs come through `deliver`, and it steps once after any command, for the backend to send it on.
    """

    def __init__(self, backend: Backend, weights: WeightState, *, polls: bool = True) -> None:
        self._backend, self._weights, self._polls = backend, weights, polls
        self._requests: dict[str, RequestState] = {}  # every unfinished one, by request id
        self._started: dict[int, RequestState] = {}  # those that the backend has, by job id
        self._held: dict[RequestState, None] = {}  # those that it has not got yet
        self._images = ImagePool(lambda request, done: self.thread.post(lambda: self._take_prepared(request, done)))
        self._pause: _Pause | None = None
        self._abort_watchers: list[Callable[[str | None], None]] = []
        self._resumable_prefixes: list[str] = []
        self.thread = EngineThread(self._step, self._shut_down)

    # Called from any thread.

    def submit(self, requests: Sequence[RequestState]) -> None:
        """The requests start in the same step. Each gets its result or an error, whatever happens."""

        def fail_if_refused(sent: Future[None]) -> None:
            if error := sent.exception():
                for request in requests:
                    request.fail(as_swiftlite_error(error))

        admitted = SafeFuture[None]()
        admitted.add_done_callback(fail_if_refused)
        self.thread.send(lambda: self._admit(requests), admitted)

    def cancel(self, requests: Iterable[RequestState]) -> None:
        """Stop work that nobody waits for any more. Takes no lock, so a finalizer may call it."""
        if unfinished := [request for request in requests if not request.done]:
            self.thread.post(lambda: self._abort(unfinished))

    def abort(self, request_id: str | None) -> None:
        def abort_matching() -> None:
            if request_id is None:
                self._abort([*self._requests.values()])
            elif request_id in self._requests:
                self._abort([self._requests[request_id]])

        self._tell_abort_watchers(request_id)
        self.thread.post(abort_matching)

    @contextlib.contextmanager
    def watching_aborts(self, watcher: Callable[[str | None], None]) -> Iterator[None]:
        """For work that is between two requests. Any thread may call `watcher`, with None when the engine closes."""
        self._abort_watchers.append(watcher)
        try:
            yield
        finally:
            self._abort_watchers.remove(watcher)

    @contextlib.contextmanager
    def resumable(self, id_prefix: str) -> Iterator[None]:
        """For requests that their caller resumes after an abort. A pause aborts them where it would wait for them."""
        self._resumable_prefixes.append(id_prefix)
        try:
            yield
        finally:
            self._resumable_prefixes.remove(id_prefix)

    def _tell_abort_watchers(self, request_id: str | None) -> None:
        for watcher in [*self._abort_watchers]:
            watcher(request_id)

    def stats(self) -> EngineStats:
        def read() -> EngineStats:
            stats = self._backend.stats()
            held = sum(request.sequences for request in (*self._held, *self._images.requests))
            return replace(stats, waiting=stats.waiting + held)

        return self.thread.call(read)

    def sequences_outside(self, job_ids: Container[int]) -> int:
        """Of the unfinished requests that are not among these jobs."""
        return self.thread.call(
            lambda: sum(request.sequences for request in self._requests.values() if request.job.id not in job_ids)
        )

    def deliver(self, outputs: Sequence[Output]) -> None:
        """They arrive as a command, and so in order with aborts and pauses."""

        def take() -> None:
            try:
                self._take(outputs)
            except BaseException as error:
                self._fail_started(error)

        self.thread.post(take)

    def on_optimizer_step(self, is_stepping: bool) -> None:
        """Before and after one on the shared tensors. Requests fail first, so the tokens that they gave are right."""

        def notice() -> None:
            self._weights.is_stepping, self._weights.is_refreshed = is_stepping, False
            self._fail_started(EngineError(_STEPPED_WHILE_RUNNING))

        with contextlib.suppress(EngineError):  # the engine is closed, or another process's
            self.thread.check_not_forked()
            self.thread.post(notice).result()

    def while_paused(self, in_flight: InFlight, work: Callable[[], T], cancellation: Cancellation | None = None) -> T:
        """No step runs during `work`, and new requests wait for its end. One thread at a time may call it.

        It is no context manager, since an interrupt can come before the first line of an `__exit__`.
        """
        pause, cancellation = _Pause(in_flight), cancellation or Cancellation()
        end = self.thread.poster(lambda: self._end_pause(pause))
        cancellation.check()
        try:
            self.thread.call(lambda: self._begin_pause(pause))
            cancellation.on_cancel(lambda: self.thread.post(lambda: self._end_pause(pause)))
            pause.granted.result()
            cancellation.check()
            return work()
        finally:
            end()

    # Called on the engine's thread.

    def _step(self) -> bool:
        """Whether there is more to do."""
        try:
            if self._pause is None:
                self._start_held()
            elif not self._pause.granted.done():
                self._try_to_grant(self._pause)
            self._fill_pool()
            if self._polls and (not self._started or self._is_paused()):
                return False
            self._take(self._backend.step())
        except BaseException as error:  # whatever the backend raises, no caller may be left waiting
            self._fail_started(error)
            return True
        return self._polls

    def _shut_down(self) -> None:
        self._tell_abort_watchers(None)
        if self._pause is not None and not self._pause.granted.done():
            self._pause.granted.set_exception(EngineError("the engine is closed"))
        for request in self._requests.values():
            request.abort()
        self._requests, self._started, self._held = {}, {}, {}
        self._images.close()
        self._backend.close()

    def _admit(self, requests: Sequence[RequestState]) -> None:
        for request in requests:
            if request.request_id in self._requests:
                request.fail(InvalidRequestError(f"request_id {request.request_id!r} is a duplicate of one in flight"))
            else:
                self._requests[request.request_id], self._held[request] = request, None

    def _start_held(self) -> None:
        for request in [*self._held]:
            self._start(request)

    def _start(self, request: RequestState) -> None:
        try:
            self._weights.check(request.job)
            if request.prepare is None and not self._started and self._backend.shared_module is not None:
                self._refresh_shared()
            del self._held[request]
            if request.prepare is None:
                self._started[request.job.id] = request
                adapter = self._weights.adapter_for(request.job.adapter, self._backend)
                self._backend.add(request.job if adapter is request.job.adapter else with_adapter(request.job, adapter))
            else:
                self._images.add(request)
        except Exception as error:
            self._fail(request, error)

    def _refresh_shared(self) -> None:
        """The trainer may have stepped while we were idle."""
        if not (self._weights.is_constant and self._weights.is_refreshed):
            self._backend.refresh()
            self._weights.is_refreshed = True

    def _fill_pool(self) -> None:
        try:
            self._images.fill(itertools.chain(self._started.values(), self._held))
        except RuntimeError as error:  # no thread can be started
            for request in [*self._images.requests]:
                self._fail(request, error)

    def _take_prepared(self, request: RequestState, prepared: Future[Job]) -> None:
        if request.done:
            return
        self._images.remove(request)
        if error := prepared.exception():
            request.fail(as_swiftlite_error(error))
        else:
            request.adopt(prepared.result())
        if request.done:
            self._forget(request)
            return
        self._held[request] = None
        if not self._is_paused():  # a pause that waits for it must let it start
            self._start(request)

    def _is_paused(self) -> bool:
        return self._pause is not None and self._pause.granted.done()

    def _begin_pause(self, pause: _Pause) -> None:
        if pause.in_flight == "wait":
            prefixes = tuple(self._resumable_prefixes)
            self._abort([request for request in self._requests.values() if request.request_id.startswith(prefixes)])
        self._start_held()  # what was submitted before the pause is in flight
        self._pause = pause

    def _end_pause(self, pause: _Pause) -> None:
        if pause is not self._pause:
            return
        self._pause = None
        if not pause.granted.done():  # it was cancelled, and its caller may still be waiting
            pause.granted.set_result(None)
        for request in [*self._started.values()]:  # those kept across an update
            try:
                self._weights.check(request.job)
            except SwiftliteError as error:
                self._fail(request, error)

    def _try_to_grant(self, pause: _Pause) -> None:
        if pause.in_flight == "abort":
            self._abort([*self._started.values(), *self._images.requests])
        if pause.in_flight == "keep" or not (self._started or self._images.requests):
            self._take(self._backend.drain())  # with the version of the weights that computed them
            pause.granted.set_result(None)

    def _take(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            if (request := self._started.get(output.job_id)) is None:
                continue
            if isinstance(output, Failure):
                self._fail(request, output.error)
                continue
            if isinstance(output, Aborted):
                self._abort([request])
                continue
            if (stopped := request.accept(output, self._weights.version)) is not None:
                self._backend.cancel(output.job_id, stopped)
            if request.done:
                self._forget(request)

    def _abort(self, requests: Iterable[RequestState]) -> None:
        for request in requests:
            if not request.done:
                request.abort()
                self._forget(request)

    def _fail_started(self, error: BaseException) -> None:
        for request in [*self._started.values()]:
            self._fail(request, error)

    def _fail(self, request: RequestState, error: BaseException) -> None:
        request.fail(as_swiftlite_error(error))
        self._forget(request)

    def _forget(self, request: RequestState) -> None:
        self._requests.pop(request.request_id, None)
        self._held.pop(request, None)
        self._images.remove(request)
        if self._started.pop(request.job.id, None):
            self._backend.cancel(request.job.id)

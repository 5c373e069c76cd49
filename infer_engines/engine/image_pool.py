"""Prepares waiting requests' images, and async calls' grammars, away from the caller and from the engine's step."""

import contextvars
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import psutil

from infer_engines import cpu
from infer_engines.backends.base import Job
from infer_engines.engine.output_processor import RequestState
from infer_engines.images.sources import is_wanted

WORKERS = min((os.cpu_count() or 1) + 2, 8)  # more than the cores, since some wait for a download
_SHARE_OF_MEMORY = 8


class ImagePool:
    """Used on the engine's thread. `on_done(request, future)` is called on a worker's.

    One image can make 100 MB of pixel inputs, so requests wait as mere names while the prepared ones fill the budget.
    """

    def __init__(self, on_done: Callable[[RequestState, Future[Job]], object]) -> None:
        self.requests: dict[RequestState, None] = {}  # all that are not yet ready
        self._queued: dict[RequestState, None] = {}
        self._on_done = on_done
        self._working: set[Future[Job]] = set()
        self._budget = psutil.virtual_memory().total // _SHARE_OF_MEMORY
        self._threads: ThreadPoolExecutor | None = None

    def add(self, request: RequestState) -> None:
        self.requests[request] = self._queued[request] = None

    def remove(self, request: RequestState) -> None:
        self.requests.pop(request, None)
        self._queued.pop(request, None)

    def fill(self, started: Iterable[RequestState]) -> None:
        self._working = {future for future in self._working if not future.done()}
        if not self._queued or len(self._working) >= WORKERS:
            return
        in_use = {image for request in started for image in request.job.images}
        if sum(image.nbytes for image in in_use) >= self._budget:
            return
        self._threads = self._threads or ThreadPoolExecutor(WORKERS, thread_name_prefix="swiftlite-images")
        while self._queued and len(self._working) < WORKERS:
            del self._queued[request := next(iter(self._queued))]
            future = self._threads.submit(contextvars.copy_context().run, _run, request)
            future.add_done_callback(partial(self._on_done, request))
            self._working.add(future)

    def close(self) -> None:
        self.requests, self._queued, self._working = {}, {}, set()
        if self._threads is not None:
            self._threads.shutdown()


def _run(request: RequestState) -> Job:
    is_wanted.set(lambda: not request.done)
    try:
        assert request.prepare is not None
        return request.prepare()
    finally:
        cpu.release_workers()

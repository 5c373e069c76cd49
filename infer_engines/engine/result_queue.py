"""The caller's side of a request. Blocking, async and streaming calls all read a `ResultQueue`."""

import asyncio
import contextlib
import queue
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

from infer_engines.engine.futures import POLL_SECONDS
from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.output_processor import RequestState
from infer_engines.engine.progress import Progress
from infer_engines.errors import SwiftliteError
from infer_engines.responses import InferChunk


class ResultQueue:
    """A queue from the engine's thread to one reader, which is a thread or a coroutine of any event loop."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wake: Callable[[], object] | None = None

    def __len__(self) -> int:
        return self._items.qsize()

    def put(self, item: object) -> None:
        self._items.put(item)
        if wake := self._wake:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                wake()

    def get(self, while_waiting: Callable[[], None] = lambda: None) -> Any:
        while True:
            try:
                return self._items.get(timeout=POLL_SECONDS)
            except queue.Empty:
                while_waiting()

    async def get_async(self) -> Any:
        if not self._items.empty():
            return self._items.get()
        arrived = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        try:
            while self._items.empty():
                await arrived.wait()
                arrived.clear()
            return self._items.get()
        finally:
            self._wake = None


class ResultStream:
    """One request's results as they come. Closing it, dropping it or interrupting a read stops the request."""

    def __init__(self, loop: EngineLoop, request: RequestState, keep_alive: object) -> None:
        self._loop, self._keep_alive = loop, keep_alive
        self._requests = [request]  # until it is closed
        self._results = ResultQueue()
        self._on_drop = weakref.finalize(self, loop.cancel, self._requests)
        request.deliver = self._results.put
        try:
            loop.submit([request])
        except BaseException:  # the error's traceback may keep us from being dropped
            self.close()
            raise

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._requests:
            raise StopIteration
        self._loop.thread.check_not_forked()
        try:
            return self._unwrap(self._results.get())
        except BaseException:
            self.close()
            raise

    async def __anext__(self) -> Any:
        if not self._requests:
            raise StopAsyncIteration
        self._loop.thread.check_not_forked()
        try:
            return self._unwrap(await self._results.get_async())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._loop.cancel(self._requests)  # first, so that an interrupted `close` can be called again
        self._requests = []
        self._on_drop.detach()

    async def aclose(self) -> None:
        self.close()

    def _unwrap(self, item: object) -> object:
        if isinstance(item, SwiftliteError):
            raise item
        if not isinstance(item, InferChunk) or item.usage is not None:
            self.close()
        return item


class BlockingCall:
    """The requests of one blocking call, numbered as they are added. Leaving the block stops those still running."""

    def __init__(self, loop: EngineLoop, use_tqdm: bool | None, total: int | None) -> None:
        self._loop = loop
        self._progress = Progress(use_tqdm, total)
        self._results = ResultQueue()
        self._running: dict[int, RequestState] = {}
        self._added = 0
        self._sequences = 0  # of the requests still running
        self._finished_tokens = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._loop.cancel(self._running.values())
        self._progress.close()

    def run_all(self, items: Sequence[object], return_exceptions: bool) -> list[Any]:
        results = [None] * len(items)
        self._add(items)
        for _ in items:
            position, result = self._next_result()
            results[position] = checked(position, result, return_exceptions)
        return results

    def run_lazily(
        self, items: Iterator[object], *, window: int, ordered: bool, return_exceptions: bool
    ) -> Iterator[Any]:
        """Keeps about `window` sequences in the engine, and a bounded number of results waiting for a slow one."""
        early: dict[int, tuple[int, Any]] = {}
        yielded = 0
        exhausted = False
        while not exhausted or yielded < self._added:
            has_room = self._sequences < window and self._added - yielded < 8 * window
            if has_room and not exhausted and not self._results:
                item = next(items, None)
                if not (exhausted := item is None):
                    self._add([item])
                continue
            position, result = self._next_result()
            early[position if ordered else yielded] = position, result
            while yielded in early:
                yield checked(*early.pop(yielded), return_exceptions=return_exceptions)
                yielded += 1

    def _add(self, items: Sequence[object]) -> None:
        """Anything but a request is its own result."""
        requests = []
        for position, item in enumerate(items, self._added):
            if isinstance(item, RequestState):
                item.deliver = partial(_post, self._results, position)
                self._running[position] = item
                self._sequences += item.sequences
                requests.append(item)
            else:
                _post(self._results, position, item)
        self._added += len(items)
        self._loop.submit(requests)

    def _next_result(self) -> tuple[int, Any]:
        self._loop.thread.check_not_forked()
        position, result = self._results.get(while_waiting=lambda: self._progress.advance(0, self._tokens))
        if request := self._running.pop(position, None):
            self._sequences -= request.sequences
            self._finished_tokens += request.tokens
        self._progress.advance(1, self._tokens)
        return position, result

    def _tokens(self) -> int:
        return self._finished_tokens + sum(request.tokens for request in self._running.values())


def _post(results: ResultQueue, position: int, result: object) -> None:
    results.put((position, result))


def checked(position: int, result: Any, return_exceptions: bool) -> Any:
    if isinstance(result, SwiftliteError) and not return_exceptions:
        result.add_note(f"This is request {position} of the call.")
        raise result
    return result

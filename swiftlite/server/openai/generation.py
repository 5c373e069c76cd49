"""Runs an OpenAI request on the engine, and answers it whole or as a stream."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, TypeVar

from fastapi import Response

from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.output_processor import RequestState
from infer_engines.errors import EngineError, SwiftliteError, WeightSyncError
from infer_engines.protocol import Capability
from swiftlite.server.errors import HttpError
from swiftlite.server.metrics import Metrics
from swiftlite.server.openai.events import EventStream
from swiftlite.server.openai.fields import ApiRequest, Body, unsupported
from swiftlite.server.openai.replies import Reply, Result
from swiftlite.server.service import Service

T = TypeVar("T")

# Streams are written less often as more are open, so that writing them takes a steady share of the machine.
_SECONDS_PER_STREAM = 0.004
_LONGEST_PAUSE = 0.25
_QUICK_VALUES = 1024  # ids and logprobs that are written in about a millisecond
_THREADS = 64  # enough that a few slow image hosts hold up nobody else


class OutputCollector:
    """Runs the requests until the block is left. Each wake-up takes time from the engine, so results may gather."""

    def __init__(self, engine_loop: EngineLoop, states: Sequence[RequestState]) -> None:
        self.unfinished = len(states)
        self._engine_loop, self._states = engine_loop, states
        self._event_loop = asyncio.get_running_loop()
        self._items: deque[tuple[int, Any]] = deque()
        self._arrived = asyncio.Event()
        self._wants_any = False
        self._has_ending = False

    def __enter__(self) -> Self:
        for position, state in enumerate(self._states):
            state.deliver = partial(self._put, position)
        self._engine_loop.submit(self._states)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._engine_loop.cancel(self._states)
        self._states = ()  # they refer to this, and the cycle would keep their images until a collection

    async def take(self, not_before: float = 0) -> list[Result]:
        """At least one result. Unless a request ends, it lets them gather until `not_before`, on the loop's clock."""
        if not_before > self._event_loop.time():
            alarm = self._event_loop.call_at(not_before, self._arrived.set)
            self._arrived.clear()
            if not self._has_ending:
                await self._arrived.wait()
            alarm.cancel()
        while not self._items:
            self._arrived.clear()
            self._wants_any = True
            if not self._items:  # one may have come before the flag was up
                await self._arrived.wait()
        self._wants_any = self._has_ending = False
        results: list[Result] = []
        for _ in range(len(self._items)):
            if isinstance(error := self._items[0][1], SwiftliteError):
                if not results:
                    raise error
                self._has_ending = True  # the tokens that came before it go first
                break
            results.append(self._items.popleft())
        self.unfinished -= sum(result.usage is not None for _, result in results)
        return results

    def _put(self, position: int, result: Any) -> None:
        """On the engine's thread."""
        self._items.append((position, result))
        if is_ending := isinstance(result, SwiftliteError) or result.usage is not None:
            self._has_ending = True
        if is_ending or self._wants_any:
            self._wants_any = False
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                self._event_loop.call_soon_threadsafe(self._arrived.set)


class Generation:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service = service
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(_THREADS, "swiftlite-request")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def answer(self, api: type[Reply], body: Body) -> Response:
        arrived = asyncio.get_running_loop().time()
        self._service.state()  # for its error
        request, states = await self._off_loop(lambda: self._prepare(api, body))
        self._service.state()  # the engine may have closed meanwhile
        reply = api(request, states[0].hidden_ids)
        if request.streams:
            return EventStream(self._events(reply, request, states, arrived))
        results: list[Result] = []
        with self._running(states) as collector:
            while collector.unfinished:
                results += await collector.take()
        self._metrics.count_prompts(result.usage for _, result in results)
        text = await self._written(reply.whole, request, states, results)
        return Response(text, media_type="application/json")

    def _prepare(self, api: type[Reply], body: Body) -> tuple[ApiRequest, list[RequestState]]:
        engine, request = self._service.engine, api.parse(body, self._service)
        if request.streams and Capability.STREAMING not in engine.capabilities:
            raise unsupported("stream", "this backend cannot stream")
        adapter = engine.core.find_adapter(request.model.adapter)
        states = [
            engine.core.input_processor.generation(prompt, request.config, adapter, position, streaming=request.streams)
            for position, prompt in enumerate(request.requests)
        ]
        return request, states

    async def _events(
        self, reply: Reply, request: ApiRequest, states: list[RequestState], arrived: float
    ) -> AsyncGenerator[list[str], None]:
        clock = asyncio.get_running_loop().time
        with self._running(states) as collector:
            results = await collector.take()
            self._metrics.first_token_seconds.observe(clock() - arrived)
            while True:
                self._metrics.count_prompts(result.usage for _, result in results)
                yield await self._written(reply.events, request, states, results)
                if not collector.unfinished:
                    return
                # On a grid that all streams share, so that one wake-up writes them all.
                pause = min(self._service.admission.admitted * _SECONDS_PER_STREAM, _LONGEST_PAUSE)
                results = await collector.take(not_before=(clock() // pause + 1) * pause)

    @contextlib.contextmanager
    def _running(self, states: Sequence[RequestState]) -> Iterator[OutputCollector]:
        loop = self._service.engine.core.loop
        with self._metrics.counting_tokens(states), OutputCollector(loop, states) as collector:
            try:
                yield collector
            except (EngineError, WeightSyncError) as error:
                if self._service.state() == "ok":
                    raise
                raise HttpError(503, "engine_unavailable", str(error)) from None

    async def _written(
        self,
        write: Callable[[list[Result], list[Sequence[int]]], T],
        request: ApiRequest,
        states: list[RequestState],
        results: list[Result],
    ) -> T:
        prompts: list[Sequence[int]] = [state.job.token_ids for state in states]
        tokens = sum(len(choice.token_ids) for _, result in results for choice in result.choices)
        values = tokens * (1 + (request.config.top_logprobs or 0))
        if values > _QUICK_VALUES or len(states) * request.config.n > _QUICK_VALUES // 16:
            return await self._off_loop(lambda: write(results, prompts))
        return write(results, prompts)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

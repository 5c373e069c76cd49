"""Runs an OpenAI request on the engine, and answers it whole or as a stream."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Response

from infer_engines.engine.output_processor import RequestState
from infer_engines.errors import EngineError, WeightSyncError
from infer_engines.protocol import Capability
from swiftlite.server.errors import HttpError
from swiftlite.server.metrics import Metrics
from swiftlite.server.openai.collector import OutputCollector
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
        if request.streams:
            return EventStream(self._events(api(request), request, states, arrived))
        results: list[Result] = []
        with self._running(states) as collector:
            while collector.unfinished:
                results += await collector.take()
        self._metrics.count_prompts(result.usage for _, result in results)
        text = await self._written(api(request).whole, request, states, results)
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

"""Runs an OpenAI request on the engine, and answers it whole or as a stream."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from fastapi import Response

from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.output_processor import RequestState, ScoreState
from infer_engines.errors import EngineError, SwiftliteError, WeightSyncError
from infer_engines.protocol import Capability
from infer_engines.responses import Choice, ChunkChoice, InferResponse, Message, TokenLogprob, Usage
from swiftlite.server.errors import HttpError
from swiftlite.server.metrics import Metrics
from swiftlite.server.openai.events import EventStream
from swiftlite.server.openai.fields import ApiRequest, Body, unsupported
from swiftlite.server.openai.prompts import check_size, echo_of, scorings
from swiftlite.server.openai.replies import Reply, Result, message_of
from swiftlite.server.service import Service

T = TypeVar("T")

# Streams are written less often as more are open, so that writing them takes a steady share of the machine.
_SECONDS_PER_STREAM = 0.004
_LONGEST_PAUSE = 0.25
_QUICK_VALUES = 1024  # ids and logprobs that are written in about a millisecond
_THREADS = 64  # enough that a few slow image hosts hold up nobody else


@dataclass(frozen=True)
class _Work:
    """Each list has a state for each prompt, or is empty."""

    request: ApiRequest
    answers: list[RequestState]
    scorings: list[ScoreState]

    @property
    def states(self) -> Sequence[RequestState]:
        return self.answers or self.scorings

    @property
    def prompts(self) -> list[Sequence[int]]:
        return [state.job.token_ids for state in self.states]

    def unanswered(self) -> list[Result]:
        """The results under max_tokens=0."""
        request, message = self.request, Message("assistant", "")
        choices = [Choice(index, message, "length", [], None, [], None, "") for index in range(request.config.n)]
        return [
            (position, InferResponse("", request.model.name, list(ids), choices, Usage(len(ids), 0, len(ids), 0)))
            for position, ids in enumerate(self.prompts)
        ]


class OutputCollector:
    """Runs the requests until the block is left. Each wake-up takes time from the engine, so results may gather."""

    def __init__(
        self, engine_loop: EngineLoop, states: Sequence[RequestState], scorings: Sequence[ScoreState] = ()
    ) -> None:
        self.unfinished = len(states)
        self._engine_loop, self._states, self._scorings = engine_loop, states, scorings
        self._scores: list[Future[Any]] = [Future() for _ in scorings]
        self._event_loop = asyncio.get_running_loop()
        self._items: deque[tuple[int, Any]] = deque()
        self._arrived = asyncio.Event()
        self._wants_any = False
        self._has_ending = False

    def __enter__(self) -> Self:
        for position, state in enumerate(self._states):
            state.deliver = partial(self._put, position)
        started: list[RequestState] = []
        for scoring, scores in zip(self._scorings, self._scores, strict=True):
            scores.set_running_or_notify_cancel()  # so that a client which leaves cannot cancel it under the engine
            scoring.deliver = scores.set_result
            if scoring.wanted or scoring.prepare:
                started.append(scoring)
            else:
                scores.set_result([])
        # Together, so that no update of the weights comes between them. An answer can reuse its scoring's prefill.
        self._states = [*started, *self._states]
        self._engine_loop.submit(self._states)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._engine_loop.cancel(self._states)
        self._states = ()  # they refer to this, and the cycle would keep their images until a collection

    async def scores(self) -> list[list[TokenLogprob]]:
        results = []
        for scores in self._scores:
            if isinstance(result := await asyncio.wrap_future(scores), SwiftliteError):
                raise result
            results.append(result)
        return results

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
        work = await self._off_loop(lambda: self._prepare(api, body))
        self._service.state()  # the engine may have closed meanwhile
        reply = api(work.request, work.states[0].hidden_ids)
        if work.request.streams:
            return EventStream(self._events(reply, work, arrived))
        with self._running(work) as collector:
            results = await self._first_results(reply, work, collector)
            while collector.unfinished:
                results += await collector.take()
        self._metrics.count_prompts(result.usage for _, result in results)
        return Response(await self._written(reply.whole, work, results), media_type="application/json")

    def _prepare(self, api: type[Reply], body: Body) -> _Work:
        engine, request = self._service.engine, api.parse(body, self._service)
        if request.streams and Capability.STREAMING not in engine.capabilities:
            raise unsupported("stream", "this backend cannot stream")
        adapter = engine.core.find_adapter(request.model.adapter)
        answers = [
            engine.core.input_processor.generation(prompt, request.config, adapter, position, streaming=request.streams)
            for position, prompt in enumerate(request.requests if request.generates else ())
        ]
        work = _Work(request, answers, scorings(request, engine, adapter))
        check_size(request, work.states, engine.max_model_len)
        return work

    async def _first_results(self, reply: Reply, work: _Work, collector: OutputCollector) -> list[Result]:
        """It first gives the reply what it tells of the prompts."""
        request, scores = work.request, await collector.scores()

        def begin() -> None:
            vocabulary = self._service.engine.core.input_processor.vocabulary
            echoes = [
                echo_of(request, position, token_ids, scores[position] if scores else [], vocabulary)
                for position, token_ids in enumerate(work.prompts if request.echoes else ())
            ]
            reply.begin(scores, echoes)

        if request.tells_prompts:
            await self._off_loop(begin)
        return await collector.take() if work.answers else work.unanswered()

    async def _events(self, reply: Reply, work: _Work, arrived: float) -> AsyncGenerator[list[str], None]:
        clock = asyncio.get_running_loop().time
        with self._running(work) as collector:
            results = await self._first_results(reply, work, collector)
            self._metrics.first_token_seconds.observe(clock() - arrived)
            while True:
                self._metrics.count_prompts(result.usage for _, result in results)
                yield await self._written(reply.events, work, results)
                if not collector.unfinished:
                    return
                # On a grid that all streams share, so that one wake-up writes them all.
                pause = min(self._service.admission.admitted * _SECONDS_PER_STREAM, _LONGEST_PAUSE)
                results = await collector.take(not_before=(clock() // pause + 1) * pause)

    @contextlib.contextmanager
    def _running(self, work: _Work) -> Iterator[OutputCollector]:
        collector = OutputCollector(self._service.engine.core.loop, work.answers, work.scorings)
        with self._metrics.counting_tokens(work.answers), collector:
            try:
                yield collector
            except (EngineError, WeightSyncError) as error:
                if self._service.state() == "ok":
                    raise
                raise HttpError(503, "engine_unavailable", str(error)) from None

    async def _written(
        self, write: Callable[[list[Result], list[Sequence[int]]], T], work: _Work, results: list[Result]
    ) -> T:
        request, prompts = work.request, work.prompts
        choices: list[Choice | ChunkChoice] = [choice for _, result in results for choice in result.choices]
        values = sum(len(choice.token_ids) for choice in choices) * (1 + (request.config.top_logprobs or 0))
        is_large = values > _QUICK_VALUES or len(prompts) * request.config.n > _QUICK_VALUES // 16
        has_calls = any(message_of(choice).tool_calls for choice in choices)  # a client's schema may be slow to check
        if is_large or has_calls or request.tells_prompts:
            return await self._off_loop(lambda: write(results, prompts))
        return write(results, prompts)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

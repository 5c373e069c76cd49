"""Prometheus metrics. No label takes its value from a client."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infer_engines.engine.output_processor import RequestState
from infer_engines.errors import SwiftliteError
from infer_engines.protocol import EngineStats
from infer_engines.responses import Usage
from swiftlite.server.errors import CLIENT_LEFT
from swiftlite.server.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)
_STATS = {
    "running": ("sequences_running", "Sequences in the engine's batch."),
    "waiting": ("sequences_waiting", "Sequences that wait for room in it."),
    "kv_blocks_used": ("kv_blocks_used", "Blocks of the KV cache that sequences hold."),
    "kv_blocks_total": ("kv_blocks_capacity", "Blocks in the KV cache."),
    "preemptions": ("preemptions", "Times that a sequence has lost its blocks to another."),
    "draft_tokens": ("draft_tokens", "Tokens that speculative decoding has proposed."),
    "accepted_tokens": ("accepted_draft_tokens", "Those that the model has kept."),
    "acceptance_rate": ("draft_acceptance_rate", "Their share, which is NaN before the first draft."),
}


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._in_flight: dict[RequestState, int] = {}  # with the tokens that are counted already
        self._reading: asyncio.Future[EngineStats] | None = None

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"swiftlite_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"swiftlite_{name}", meaning, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"swiftlite_{name}", meaning, labels, registry=registry, buckets=_SECONDS)

        self.requests = counter("http_requests", "Requests that have ended.", "route", "status")
        self.request_seconds = histogram("http_request_seconds", "From a request to its last byte.", "route")
        self.first_token_seconds = histogram("first_token_seconds", "From a streamed request to its first token.")
        self._prompt_tokens = counter("prompt_tokens", "In the prompts of OpenAI requests that were answered.")
        self._cached_tokens = counter("cached_prompt_tokens", "Those that were reused rather than computed.")
        self._generated_tokens = counter("generated_tokens", "Written for OpenAI requests, abandoned ones too.")
        self._stats = {field: gauge(*description) for field, description in _STATS.items()}
        gauge("requests_admitted", "Requests that hold a slot.").set_function(lambda: service.admission.admitted)
        gauge("weight_version", "Of the engine's weights.").set_function(lambda: service.engine.weight_version)

    def count_prompts(self, usages: Iterable[Usage | None]) -> None:
        for usage in filter(None, usages):
            self._prompt_tokens.inc(usage.prompt_tokens)
            self._cached_tokens.inc(usage.cached_tokens)

    @contextlib.contextmanager
    def counting_tokens(self, states: Sequence[RequestState]) -> Iterator[None]:
        """They are added up at a scrape and at the end, so that a token costs nothing here."""
        self._in_flight |= dict.fromkeys(states, 0)
        try:
            yield
        finally:
            self._generated_tokens.inc(sum(state.tokens - self._in_flight.pop(state) for state in states))

    async def render(self) -> bytes:
        # The engine answers between two steps. Scrapes share one reading, so a long step cannot use up the threads.
        if self._reading is None or self._reading.done():
            self._reading = asyncio.ensure_future(asyncio.to_thread(self._service.engine.stats))
        with contextlib.suppress(SwiftliteError):  # the other metrics matter most when the engine is gone
            stats = await asyncio.shield(self._reading)
            for field, gauge in self._stats.items():
                gauge.set(math.nan if (value := getattr(stats, field)) is None else value)
        for state, counted in self._in_flight.items():
            self._in_flight[state] = tokens = state.tokens
            self._generated_tokens.inc(tokens - counted)
        return generate_latest(self._registry)


class CountRequests:
    """Plain ASGI middleware, since Starlette's own kind passes every chunk of a stream through another task."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, promised, status = time.perf_counter(), 0, CLIENT_LEFT

        async def note_status(message: Message) -> None:
            nonlocal promised, status
            if message["type"] == "http.response.start":
                promised = message["status"]
            elif not message.get("more_body"):
                status = promised
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        except Exception:
            status = 500
            raise
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(time.perf_counter() - started)

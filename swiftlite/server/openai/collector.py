"""Brings one HTTP request's results from the engine's thread to the event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.output_processor import RequestState
from infer_engines.errors import SwiftliteError
from swiftlite.server.openai.replies import Result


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

"""Stateless requests to either engine, below LMDeploy's pipeline, which drops EOS and adds defaults of its own."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from infer_engines.backends.base import Output
from infer_engines.errors import EngineError

# Every field that has a default which reshapes the distribution. This asks for the likeliest token.
GREEDY: dict[str, Any] = {"top_k": 1, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0, "repetition_penalty": 1.0}

_ids = itertools.count(1)


class Session:
    """Makes the requests of one sample or score, one after another, until it is stopped."""

    def __init__(self, engine: Any, emit: Callable[[Output], None], **inputs: Any) -> None:
        self.id = 0  # LMDeploy's name for the current request
        self.is_stopped = False
        self._engine = engine
        self._emit = emit
        self._inputs = inputs | {"stream_output": True, "sequence_start": True, "sequence_end": True, "step": 0}
        self._unwanted = asyncio.Event()

    def emit(self, output: Output) -> None:
        if not self.is_stopped:
            self._emit(output)

    def stop(self) -> None:
        self.is_stopped = True
        self._unwanted.set()

    async def request(self, token_ids: list[int], settings: dict[str, Any], read: Callable[[Any], bool]) -> bool:
        """`read` takes each output until it returns True for the last that it wants. Returns whether it did.

        A request is cancelled in the engine and then read to its end. Cancelling the coroutine instead can leave it
        running there.
        """
        from lmdeploy.messages import GenerationConfig

        if self.is_stopped:
            return False
        self.id, self._unwanted = next(_ids), asyncio.Event()
        instance, config = self._engine.create_instance(), GenerationConfig(**{"random_seed": 0} | GREEDY | settings)
        outputs = instance.async_stream_infer(self.id, token_ids, gen_config=config, **self._inputs)
        canceller = asyncio.create_task(self._cancel_when_unwanted(instance))
        is_satisfied, error = False, None
        try:
            async for output in outputs:
                if output.status.name != "SUCCESS":  # it has ended by itself
                    canceller.cancel()
                if self._unwanted.is_set():
                    continue
                try:
                    _check_status(output.status.name)
                    is_satisfied = read(output)
                except Exception as raised:
                    error = raised
                if is_satisfied or error:
                    self._unwanted.set()
        finally:
            canceller.cancel()
            await self._end(instance)
        if error:
            raise error
        return is_satisfied

    async def _cancel_when_unwanted(self, instance: Any) -> None:
        await self._unwanted.wait()
        await instance.async_cancel(self.id)

    async def _end(self, instance: Any) -> None:
        """For an engine that keeps a session after its request."""


def _check_status(status: str) -> None:
    if status not in ("SUCCESS", "FINISH"):
        raise EngineError(f"LMDeploy ended the request with {status}")

"""What the backend needs of either of LMDeploy's engines. Only the checks run off the `EventThread`."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import torch

from infer_engines import devices
from infer_engines.backends.base import GenerateJob, Job, Output, ScoreJob
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.errors import EngineError
from infer_engines.protocol import Capability
from infer_engines.sampling.sampler import Sample, score
from infer_engines.weights.transfer.grouping import Tensors, block_of

# Every field that has a default which reshapes the distribution. This asks for the likeliest token.
GREEDY: dict[str, Any] = {"top_k": 1, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0, "repetition_penalty": 1.0}

_ids = itertools.count(1)
_SCORED_ROWS = 256  # at a time, since each is as long as the vocabulary


class Session:
    """Makes the requests of one sample or score, one after another, until it is stopped.

    They are stateless, and bypass LMDeploy's pipeline, which drops EOS and adds defaults of its own.
    """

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


class Driver(ABC):
    devices: list[torch.device]
    max_num_seqs: int
    max_model_len: int
    lacking: dict[Capability, str]
    stages_updates = False  # its weights change only in `finish_update`
    _engine: Any
    _asleep: set[str]  # of "weights" and "kv_cache"
    _scoring: dict[str, Any]  # the settings that return the logits of a whole prompt

    @abstractmethod
    def check(self, job: GenerateJob) -> None: ...

    def check_alive(self) -> None:  # noqa: B027
        """Raise if the engine has stopped for good."""

    def check_model(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Raise if what the engine has built is not that model."""

    def check_update(self, names: Collection[str]) -> None:  # noqa: B027
        """Raise if an update of just these tensors cannot be taken."""

    @abstractmethod
    def session(self, job: Job, emit: Callable[[Output], None]) -> Session: ...

    @abstractmethod
    async def generate(self, session: Session, sample: Sample) -> bool:
        """Emit the sample's further tokens. Returns whether it reached its end."""

    async def score(self, session: Session, job: ScoreJob) -> bool:
        prompt = list(job.token_ids if job.images else job.token_ids[:-1])  # an image cannot be cut short

        def read(output: Any) -> bool:
            if output.status.name != "FINISH":
                return False
            if output.logits is None or len(output.logits) != len(prompt):
                raise EngineError("LMDeploy did not return the logits of the whole sequence")
            for first in range(job.start, len(job.token_ids), _SCORED_ROWS):
                last = min(first + _SCORED_ROWS, len(job.token_ids))
                session.emit(score(output.logits[first - 1 : last - 1], job, first))
            return True

        return await session.request(prompt, self._scoring, read)

    async def drain(self) -> None:  # noqa: B027
        """Called once every request has ended: wait for what the engine still does for them."""

    def group_of(self, name: str) -> str:
        """Tensors of one group are written together."""
        return block_of(name)

    @abstractmethod
    async def begin_update(self) -> None: ...

    def write(self, tensors: Tensors) -> None:
        self._update_params(tensors, finished=False)

    def finish_update(self, tensors: Tensors, *, is_partial: bool) -> None:
        """With the last group."""
        self._update_params(tensors, finished=True)

    def abort_update(self) -> None:  # noqa: B027
        """Let go of what was written, if the engine has not taken it yet."""

    def empty_caches(self) -> None:
        """LMDeploy sizes its KV cache from the free memory, which lacks what the trainer's allocator holds."""
        for device in self.devices:
            devices.empty_cache(device)

    def flush_cache(self) -> None:  # noqa: B027
        """Called once `drain` has returned."""

    def kv_blocks(self) -> tuple[int, int]:
        """Those that requests hold, and all."""
        return 0, 0

    @abstractmethod
    async def sleep(self, *, discard: bool) -> None: ...

    @abstractmethod
    def wake_up(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    def _update_params(self, tensors: Tensors, *, finished: bool) -> None:
        from lmdeploy.serve.openai.protocol import UpdateParamsRequest

        self._engine.update_params(UpdateParamsRequest(serialized_named_tensors=tensors, finished=finished))

    def _wake(self, tags: set[str]) -> None:
        if tags := tags & self._asleep:
            self._engine.wakeup(sorted(tags))
            self._asleep -= tags

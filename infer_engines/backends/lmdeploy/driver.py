"""What the backend needs of either of LMDeploy's engines. Only the checks run off the `EventThread`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import torch

from infer_engines.backends.base import GenerateJob, Job, Output, ScoreJob
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.lmdeploy.session import Session
from infer_engines.errors import EngineError
from infer_engines.protocol import Capability
from infer_engines.sampling.sampler import Sample, score
from infer_engines.weights.transfer.grouping import Tensors

_SCORED_ROWS = 256  # at a time, since each is as long as the vocabulary


class Driver(ABC):
    device: torch.device
    max_num_seqs: int
    max_model_len: int
    lacking: dict[Capability, str]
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

    async def settle(self) -> None:  # noqa: B027
        """Called once every request has ended: wait for what the engine still does for them."""

    @abstractmethod
    def group_of(self, name: str) -> str:
        """Tensors of one group are written together."""

    @abstractmethod
    async def begin_update(self) -> None: ...

    def write(self, tensors: Tensors, *, is_last: bool) -> None:
        from lmdeploy.serve.openai.protocol import UpdateParamsRequest

        self._engine.update_params(UpdateParamsRequest(serialized_named_tensors=tensors, finished=is_last))

    def flush_cache(self) -> None:  # noqa: B027
        """Called when settled."""

    def kv_blocks(self) -> tuple[int, int]:
        """Those that requests hold, and all."""
        return 0, 0

    @abstractmethod
    async def sleep(self, *, discard: bool) -> None: ...

    @abstractmethod
    def wake_up(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    def _wake(self, tags: set[str]) -> None:
        if tags := tags & self._asleep:
            self._engine.wakeup(sorted(tags))
            self._asleep -= tags

"""The boundary between the front and a backend: jobs go in, outputs come out."""

from __future__ import annotations

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from infer_engines import checks

if TYPE_CHECKING:
    import torch
    from transformers import GenerationConfig, PreTrainedTokenizerBase

    from infer_engines.engine.engine import Engine
    from infer_engines.errors import SwiftliteError
    from infer_engines.generation_config import Decoding
    from infer_engines.images.vision import PreparedImage, Vision
    from infer_engines.protocol import Capability, EngineStats
    from infer_engines.responses import FinishReason
    from infer_engines.weights.layout import Layout
    from infer_engines.weights.lora import AdapterWeights


@dataclass(frozen=True)
class ModelRequest:
    """The arguments of `load_engine` that every backend takes."""

    model: str | os.PathLike[str] | torch.nn.Module
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None
    dtype: str | torch.dtype
    device: str | torch.device
    max_model_len: int | None
    share_weights: bool | None
    trust_remote_code: bool

    def __post_init__(self) -> None:
        if self.max_model_len is not None:
            checks.integer("max_model_len", self.max_model_len, low=2)
        if self.share_weights is not None:
            checks.flag("share_weights", self.share_weights)
        checks.flag("trust_remote_code", self.trust_remote_code)


@dataclass(frozen=True)
class ModelInfo:
    """What the front must know about a loaded model."""

    name: str
    tokenizer: PreTrainedTokenizerBase
    generation_config: GenerationConfig
    vocab_size: int
    max_model_len: int
    is_encoder_decoder: bool
    unsampleable_ids: tuple[int, ...]  # vocabulary padding and media placeholders
    vision: Vision | None = None
    why_no_vision: str = "it has no vision encoder"


@dataclass(eq=False)
class Adapter:
    """The front owns it, in host memory. An update replaces `weights`, then calls `Backend.refresh` with it."""

    weights: AdapterWeights
    id: int = field(default_factory=itertools.count(1).__next__, init=False)


@dataclass(frozen=True, eq=False)
class Job:
    token_ids: tuple[int, ...]
    adapter: Adapter | None = field(default=None, kw_only=True)
    images: tuple[PreparedImage, ...] = field(default=(), kw_only=True)  # `token_ids` has the ids of each, in order
    id: int = field(default_factory=itertools.count().__next__, init=False)


@dataclass(frozen=True, eq=False)
class GenerateJob(Job):
    """`decoding.n` samples after `token_ids`. The lengths here are final: the context is allowed for."""

    decoding: Decoding
    max_tokens: int
    min_tokens: int
    seed: int


@dataclass(frozen=True, eq=False)
class ScoreJob(Job):
    """The logprobs of `token_ids[start:]`."""

    start: int
    temperature: float


@dataclass(slots=True)
class Token:
    """The next token of one sample."""

    job_id: int
    index: int
    token_id: int
    logprob: float | None
    top_logprobs: list[tuple[int, float]]
    finish_reason: FinishReason | None
    cached_tokens: int = 0
    weight_version: int | None = None  # from a backend whose weights others can update


@dataclass(slots=True)
class Scores:
    """The next logprobs of a score job."""

    job_id: int
    logprobs: list[float]


@dataclass(slots=True)
class Failure:
    """Ends a job. The front then cancels whatever is left of it."""

    job_id: int
    error: SwiftliteError


@dataclass(slots=True)
class Aborted:
    """Ends a job as `abort` does, for a backend that others can tell to abort."""

    job_id: int


Output = Token | Scores | Failure | Aborted


class Backend(ABC):
    """Called on the engine's thread, but for the checks, `layout`, `follows` and `write_weights`, on the caller's.

    `write_weights` never overlaps a step.
    """

    name: str
    info: ModelInfo
    capabilities: frozenset[Capability]
    lacking: Mapping[Capability, str] = MappingProxyType({})  # why it has not got one, or how to get it
    max_num_seqs: int
    folded: set[str]  # tensors that have an adapter folded in. The front keeps it true after loading.
    first_update: torch.nn.Module | str | None = None  # a source that the front must send before the first request
    front: type[Engine] | None = None  # a subclass to stand in for the usual one
    colocated_group: Any = None  # the process group whose ranks each hold a part of this model, and step together

    @property
    @abstractmethod
    def shares_weights(self) -> bool: ...

    @abstractmethod
    def check(self, job: Job) -> None:
        """Raise `UnsupportedError` for a setting that this backend cannot honour."""

    def check_alive(self) -> None:  # noqa: B027
        """Raise if it has crashed for good, or a process that does its work has died. It must not wait."""

    def check_update(self, names: Collection[str] | None) -> None:  # noqa: B027
        """Raise if these tensors cannot be written. First called with None, before the source is read."""

    def check_adapter(self, adapter: AdapterWeights) -> None:  # noqa: B027
        """Raise `UnsupportedError` for an adapter that this backend cannot keep apart from the base."""

    @abstractmethod
    def add(self, job: Job) -> None: ...

    @abstractmethod
    def step(self) -> list[Output]:
        """Do a short piece of work. A sample that finishes gives no more outputs."""

    @abstractmethod
    def cancel(self, job_id: int, index: int | None = None) -> None:
        """Forget one sample or a whole job. Every job gets this call at its end, however it ended."""

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def follows(self, module: torch.nn.Module) -> bool:
        """Whether this backend runs on that very module's tensors."""

    @abstractmethod
    def write_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> int:
        """Take checked tensors under the names of `layout`, also while asleep, and return the bytes copied."""

    @abstractmethod
    def refresh(self, adapter: Adapter | None = None) -> None:
        """The weights may have changed, or only this adapter's: drop or rebuild all that was made from them."""

    @abstractmethod
    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        """Of the tensors that a request with this adapter would really be computed with."""

    @abstractmethod
    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int | None:
        """Of one tensor cast to `dtype`, without any adapter, also while asleep. None if it cannot be read."""

    @abstractmethod
    def sleep(self, *, discard: bool) -> None:
        """Called when idle, and possibly when already asleep."""

    @abstractmethod
    def wake_up(self) -> None: ...

    @abstractmethod
    def flush_cache(self) -> None: ...

    @abstractmethod
    def stats(self) -> EngineStats: ...

    @abstractmethod
    def close(self) -> None: ...

"""The work that a backend is given, in token ids, and what its steps give back."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from infer_engines.requests import CONSTRAINTS
from infer_engines.responses import FinishReason  # at run time too, where the wire form of `Token` is derived

if TYPE_CHECKING:
    from infer_engines.errors import SwiftliteError
    from infer_engines.images.vision import PreparedImage
    from infer_engines.lora import Adapter
    from infer_engines.requests import LogprobsMode
    from infer_engines.sampling.constraints.grammars import Constraint
    from infer_engines.tokenization.reasoning import Thought


@dataclass(frozen=True)
class Decoding:
    """The settings in effect, with nothing left to a library's default. `temperature` 0 is greedy."""

    max_tokens: int | None
    min_tokens: int
    max_length: int | None  # the checkpoint's bounds, which count the prompt too
    min_length: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choice: tuple[str, ...] | None
    grammar: str | None
    n: int
    stop: tuple[str, ...]
    stop_token_ids: tuple[int, ...]  # every id that ends a sample, EOS included
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    split_reasoning: bool
    max_reasoning_tokens: int | None
    logprobs_mode: LogprobsMode | None  # None when no logprobs are wanted
    top_logprobs: int
    return_sampling_mask: bool
    return_routed_experts: bool
    num_beams: int
    length_penalty: float
    pad_token_id: int
    extras: Mapping[str, Any]  # the checkpoint's other fields that are on: a backend applies them or raises

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    @property
    def constrained_by(self) -> str | None:
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


@dataclass(frozen=True, eq=False)
class Job:
    token_ids: tuple[int, ...]
    adapter: Adapter | None = field(default=None, kw_only=True)
    images: tuple[PreparedImage, ...] = field(default=(), kw_only=True)  # `token_ids` has the ids of each, in order
    id: int = field(default_factory=itertools.count().__next__, init=False)

    @property
    def wants_routing(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class GenerateJob(Job):
    """`decoding.n` samples after `token_ids`. The lengths here are final: the context is allowed for."""

    decoding: Decoding
    max_tokens: int
    min_tokens: int
    seed: int
    constraint: Constraint | None = field(default=None, kw_only=True)
    thought: Thought | None = field(default=None, kw_only=True)  # under a budget, as the prompt leaves it
    written: int = field(default=0, kw_only=True)  # how many of the last `token_ids` are the answer so far

    @property
    def answer_so_far(self) -> tuple[int, ...]:
        return self.token_ids[len(self.token_ids) - self.written :]

    @property
    def wants_routing(self) -> bool:
        return self.decoding.return_routed_experts


@dataclass(frozen=True, eq=False)
class ScoreJob(Job):
    """The logprobs of `token_ids[start:]`."""

    start: int
    temperature: float
    top_logprobs: int = 0


class Routing(NamedTuple):
    """The experts that some tokens were sent to."""

    data: bytes  # int16, [tokens, layers, top_k]
    layers: int
    top_k: int

    def of_last_token(self) -> Routing:
        return self._replace(data=self.data[-2 * self.layers * self.top_k :])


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
    sampling_mask: list[int] | None = None
    routing: Routing | None = None  # of the token before it. A sample's first has that of the whole prompt


@dataclass(slots=True)
class Scores:
    """The next logprobs of a score job."""

    job_id: int
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)  # for each logprob, if the job asks


@dataclass(slots=True)
class Failure:
    """Ends a job. The engine then cancels whatever is left of it."""

    job_id: int
    error: SwiftliteError


@dataclass(slots=True)
class Aborted:
    """Ends a job as `abort` does, for a backend that others can tell to abort."""

    job_id: int


Output = Token | Scores | Failure | Aborted

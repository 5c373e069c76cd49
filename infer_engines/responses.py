"""What a caller gets back: OpenAI's shapes, plus the exact ids. `dataclasses.asdict` gives their JSON."""

from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    tool_calls: list[dict[str, Any]] | None = None  # OpenAI's, whose arguments are JSON text


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int  # prompt tokens that were reused rather than computed


@dataclass(frozen=True, slots=True)
class TopLogprob:
    token: str
    token_id: int
    logprob: float
    bytes: list[int]


@dataclass(frozen=True, slots=True)
class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


@dataclass(frozen=True, slots=True)
class Logprobs:
    content: list[TokenLogprob]
    mode: str  # the request's `logprobs_mode`


@dataclass(frozen=True, slots=True)
class Choice:
    index: int
    message: Message
    finish_reason: FinishReason
    token_ids: list[int]  # the final EOS included
    token_logprobs: list[float] | None  # None unless logprobs were asked for
    weight_versions: list[int]
    logprobs: Logprobs | None
    text: str  # as the model wrote it. `message.content` is this without the tool calls
    sampling_mask: list[list[int]] | None = None  # for each token, the ids that it was drawn from


@dataclass(frozen=True, slots=True)
class InferResponse:
    id: str
    model: str
    prompt_token_ids: list[int]
    choices: list[Choice]
    usage: Usage


@dataclass(frozen=True, slots=True)
class ChunkChoice:
    index: int
    delta: Message
    finish_reason: FinishReason | None
    token_ids: list[int]
    token_logprobs: list[float] | None
    weight_versions: list[int]
    logprobs: Logprobs | None
    text: str
    sampling_mask: list[list[int]] | None = None


@dataclass(frozen=True, slots=True)
class InferChunk:
    id: str
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None  # on the last chunk

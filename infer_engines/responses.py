"""What a caller gets back: OpenAI's shapes, plus the exact ids. `dataclasses.asdict` gives their JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    tool_calls: list[dict[str, Any]] | None = None  # OpenAI's, whose arguments are JSON text
    reasoning_content: str | None = None  # with `split_reasoning`, the thought without its markers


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


TopPairs = Sequence[tuple[int, float]]  # the likeliest ids at one position, each with its logprob


class LogprobColumns(NamedTuple):
    """All that the entries of some tokens are made of. It does not keep their tokenizer alive."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]
    tops: Sequence[TopPairs]
    pieces: Mapping[int, bytes]  # of every id above

    def entries(self) -> list[TokenLogprob]:
        def fields(token_id: int, logprob: float) -> tuple[str, int, float, list[int]]:
            piece = self.pieces[token_id]
            return piece.decode(errors="replace"), token_id, logprob, list(piece)

        return [
            TokenLogprob(*fields(token_id, logprob), [TopLogprob(*fields(*rival)) for rival in top])
            for token_id, logprob, top in zip(self.token_ids, self.logprobs, self.tops, strict=True)
        ]


class _WithColumns:
    __slots__ = ("_columns",)  # not a field, so no part of equality, JSON or a pickle
    _columns: LogprobColumns


@dataclass(frozen=True, slots=True)
class Logprobs(_WithColumns):
    """From an engine, `content` is built at its first read: it is three objects a token, and trainers read none."""

    content: list[TokenLogprob]
    mode: str  # the request's `logprobs_mode`

    if not TYPE_CHECKING:  # or any name would pass for an attribute

        def __getattr__(self, name: str) -> Any:
            if name == "content":  # reached only while its slot is empty
                object.__setattr__(self, name, self._columns.entries())
            return object.__getattribute__(self, name)


def lazy_logprobs(columns: LogprobColumns, mode: str) -> Logprobs:
    logprobs = object.__new__(Logprobs)
    object.__setattr__(logprobs, "_columns", columns)
    object.__setattr__(logprobs, "mode", mode)
    return logprobs


def top_pairs(logprobs: Logprobs) -> Sequence[TopPairs]:
    """For each token, without making `content`."""
    columns: LogprobColumns | None = getattr(logprobs, "_columns", None)  # a copy has none
    if columns is not None:
        return columns.tops
    return [[(each.token_id, each.logprob) for each in entry.top_logprobs] for entry in logprobs.content]


class RoutedExperts(Sequence[list[list[int]]]):
    """Reads as nested lists, [tokens][layers][top_k], but holds int16. Real lists would take 6 KB for each token."""

    __slots__ = ("data", "layers", "top_k")

    def __init__(self, data: bytes = b"", layers: int = 1, top_k: int = 1) -> None:
        self.data, self.layers, self.top_k = data, layers, top_k

    def __len__(self) -> int:
        return len(self.data) // (2 * self.layers * self.top_k)

    def __getitem__(self, index: Any) -> Any:
        return self.__array__(copy=False)[index].tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy as np

        table = np.frombuffer(self.data, np.int16).reshape(-1, self.layers, self.top_k)
        return table.astype(dtype or np.int16, copy=copy is not False)  # torch warns of an array that is read-only

    def tolist(self) -> list[list[list[int]]]:
        return list(self[:])

    def __deepcopy__(self, memo: object) -> list[list[list[int]]]:
        return self.tolist()  # which is how `dataclasses.asdict` gives JSON

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RoutedExperts | list) and self.tolist() == list(other[:])

    def __repr__(self) -> str:
        return f"RoutedExperts(tokens={len(self)}, layers={self.layers}, top_k={self.top_k})"


@dataclass(frozen=True, slots=True)
class Choice:
    index: int
    message: Message
    finish_reason: FinishReason
    token_ids: list[int]  # the final EOS included
    token_logprobs: list[float] | None  # None unless logprobs were asked for
    weight_versions: list[int]
    logprobs: Logprobs | None
    text: str  # as the model wrote it. `message.content` is this without the tool calls and a split thought
    sampling_mask: list[list[int]] | None = None  # for each token, the ids that it was drawn from
    routed_experts: RoutedExperts | None = None  # of the prompt's tokens, and of the answer's but the last
    forced: list[bool] | None = None  # with `max_reasoning_tokens`, for each token, whether it was not sampled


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
    routed_experts: RoutedExperts | None = None  # a sample's first chunk has the prompt's
    forced: list[bool] | None = None


@dataclass(frozen=True, slots=True)
class InferChunk:
    id: str
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None  # on the last chunk

"""Turns the engine's responses and chunks into OpenAI's JSON. Each API gives the shape of a choice."""

import json
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from infer_engines.responses import (
    Choice,
    ChunkChoice,
    FinishReason,
    InferChunk,
    InferResponse,
    Message,
    TokenLogprob,
    TopLogprob,
    Usage,
)
from swiftlite.server.openai.fields import ApiRequest, Body
from swiftlite.server.openai.prompts import Echo
from swiftlite.server.service import Service

LOWEST_LOGPROB = -9999.0  # what OpenAI sends for a token that cannot be drawn. JSON has no infinity

Result = tuple[int, InferResponse | InferChunk]  # with the position of its prompt

_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else LOWEST_LOGPROB


def message_of(choice: Choice | ChunkChoice) -> Message:
    return choice.message if isinstance(choice, Choice) else choice.delta


@dataclass(slots=True)
class Part:
    """What a sample has written since the client last heard of it."""

    is_first: bool = True
    had_text: bool = False
    earlier_calls: int = 0
    characters: int = 0  # of all its tokens so far
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    forced: list[bool] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    sampling_mask: list[list[int]] = field(default_factory=list)
    routed_experts: list[list[list[int]]] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def starts_text(self) -> bool:
        return not self.had_text and bool(self.text or self.finish_reason)

    def add(self, choice: Choice | ChunkChoice, hidden_ids: frozenset[int]) -> None:
        message = message_of(choice)
        self.text += message.content
        self.reasoning += message.reasoning_content or ""
        self.forced += choice.forced or ()
        self.tool_calls += message.tool_calls or ()
        self.token_ids += choice.token_ids
        self.weight_versions += choice.weight_versions
        self.sampling_mask += choice.sampling_mask or ()
        self.routed_experts += choice.routed_experts.tolist() if choice.routed_experts else ()
        self.finish_reason = choice.finish_reason
        for token in choice.logprobs.content if choice.logprobs else ():
            self.logprobs.append(token)
            self.offsets.append(self.characters)
            if token.token_id not in hidden_ids:
                self.characters += sum(byte & 0xC0 != 0x80 for byte in token.bytes)  # the others continue a character

    def following(self) -> "Part":
        return Part(False, self.had_text or bool(self.text), self.earlier_calls + len(self.tool_calls), self.characters)


class Reply(ABC):
    id_prefix: ClassVar[str]
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request: ApiRequest, hidden_ids: frozenset[int]) -> None:
        self._request, self._hidden_ids = request, hidden_ids
        self._head = {
            "id": f"{self.id_prefix}-{request.label or uuid.uuid4().hex}",
            "object": self.chunk_kind if request.streams else self.kind,
            "created": int(time.time()),
            "model": request.model.name,
        }
        self._parts = [Part() for _ in range(len(request.requests) * request.config.n)]
        self._usages: list[Usage] = []
        self._prompt_logprobs: list[list[dict[int, Any] | None]] = []

    @staticmethod
    @abstractmethod
    def parse(body: Body, service: Service) -> ApiRequest:
        """It may tokenise and download, so it runs on a thread."""

    @abstractmethod
    def choice(self, part: Part) -> dict[str, Any]: ...

    @abstractmethod
    def add_prompt_fields(self, reply: dict[str, Any], choice: dict[str, Any], fields: dict[str, Any]) -> None:
        """Where vLLM puts them."""

    def begin(self, scores: Sequence[list[TokenLogprob]], echoes: Sequence[Echo]) -> None:
        """Before any result. Each has an item for each prompt, or is empty."""
        n = self._request.config.n
        if (rivals := self._request.prompt_logprobs) is not None:
            self._prompt_logprobs = [_prompt_logprobs(each, rivals) for each in scores]
        for position, echo in enumerate(echoes):
            for part in self._parts[position * n : (position + 1) * n]:
                part.text, part.characters = echo.text, len(echo.text)
                part.logprobs, part.offsets = [*echo.tokens], [*echo.offsets]

    def whole(self, results: Sequence[Result], prompts: Sequence[Sequence[int]]) -> str:
        reply = dict(self._head)
        choices = [self._written(index, reply, prompts) for index in self._take(results)]
        # One at a time, since the encoder keeps the interpreter's lock until it is done.
        listed = ",".join(map(_to_json, choices))
        return f'{_to_json(reply | {"usage": self._usage()})[:-1]},"choices":[{listed}]}}'

    def events(self, results: Sequence[Result], prompts: Sequence[Sequence[int]]) -> list[str]:
        """One for each sample that has gone on, however many tokens it has written."""
        events = []
        for index in self._take(results):
            event: dict[str, Any] = self._head | {"usage": None} if self._request.streams_usage else dict(self._head)
            event["choices"] = [self._written(index, event, prompts)]
            events.append(_to_json(event))
        if self._request.streams_usage and len(self._usages) == len(prompts):
            events.append(_to_json(self._head | {"choices": [], "usage": self._usage()}))
        return events

    def _take(self, results: Sequence[Result]) -> list[int]:
        changed = set()
        for position, result in results:
            for choice in result.choices:
                changed.add(index := position * self._request.config.n + choice.index)
                self._parts[index].add(choice, self._hidden_ids)
            if result.usage:
                self._usages.append(result.usage)
        return sorted(changed)

    def _written(self, index: int, reply: dict[str, Any], prompts: Sequence[Sequence[int]]) -> dict[str, Any]:
        part = self._parts[index]
        self._parts[index] = part.following()
        choice = {"index": index, **self.choice(part)}
        if self._request.config.return_sampling_mask:
            choice["sampling_mask"] = part.sampling_mask
        if self._request.config.return_routed_experts:
            choice["routed_experts"] = part.routed_experts
        if self._request.returns_ids:
            choice |= {"token_ids": part.token_ids, "weight_versions": part.weight_versions}
            if self._request.config.max_reasoning_tokens is not None:
                choice["forced"] = part.forced
        position = index // self._request.config.n
        if part.is_first and self._request.returns_ids:
            self.add_prompt_fields(reply, choice, {"prompt_token_ids": list(prompts[position])})
        if part.is_first and self._prompt_logprobs:
            self.add_prompt_fields(reply, choice, {"prompt_logprobs": self._prompt_logprobs[position]})
        return choice

    def _usage(self) -> dict[str, Any]:
        counts = ("prompt_tokens", "completion_tokens", "total_tokens")
        return {
            **{name: sum(getattr(usage, name) for usage in self._usages) for name in counts},
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in self._usages)},
        }


def _prompt_logprobs(scores: list[TokenLogprob], rivals: int) -> list[dict[int, Any] | None]:
    """Each position has its own token first. That has a rank only if it is among the likeliest."""

    def entry(token: TopLogprob, rank: int | None) -> dict[int, Any]:
        return {token.token_id: {"logprob": finite(token.logprob), "rank": rank, "decoded_token": token.token}}

    positions: list[dict[int, Any] | None] = [None]
    for token in scores:
        positions.append(position := entry(token, None))
        for rank, rival in enumerate(token.top_logprobs[:rivals], 1):
            position |= entry(rival, rank)
    return positions

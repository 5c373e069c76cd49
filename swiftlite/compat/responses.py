"""Our responses and chunks in ms-swift's shapes, in which logprobs are dicts, and the statistics over them."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from infer_engines.responses import Choice, ChunkChoice, InferChunk, InferResponse, TopLogprob, Usage
from swiftlite.compat.requests import InferRequest, RequestConfig
from swiftlite.compat.template import InferStreamer, Template


@dataclass
class UsageInfo:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class ChatMessage:
    role: str
    content: str
    tool_calls: None = None
    reasoning_content: None = None


@dataclass
class ResponseChoice:
    index: int
    message: ChatMessage
    finish_reason: str | None
    logprobs: dict[str, Any] | None
    token_ids: list[int] | None
    routed_experts: None = None


@dataclass
class ChatCompletionResponse:
    model: str
    choices: list[ResponseChoice]
    usage: UsageInfo
    id: str
    object: str = "chat.completion"
    created: int = field(default_factory=lambda: int(time.time()))
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: None = None
    images_size: None = None


@dataclass
class StreamChoice:
    index: int
    delta: ChatMessage
    finish_reason: str | None
    logprobs: dict[str, Any] | None


@dataclass
class ChatCompletionStreamResponse:
    model: str
    choices: list[StreamChoice]
    usage: UsageInfo | None
    id: str
    object: str = "chat.completion.chunk"
    created: int = field(default_factory=lambda: int(time.time()))


class Converter:
    """For one request. The text is decoded again, because ms-swift keeps stop strings and special tokens in it."""

    def __init__(self, template: Template, request: InferRequest, config: RequestConfig) -> None:
        self._has_details = config.return_details
        self._has_top_logprobs = config.top_logprobs is not None
        self._vocabulary = template.vocabulary
        self._kept_ids = {self._vocabulary.special_id_of.get(stop) for stop in config.stop or ()}
        self._answers = [(InferStreamer(template, template_inputs=request), list[int]()) for _ in range(config.n or 1)]

    def response(self, response: InferResponse) -> ChatCompletionResponse:
        choices = [
            ResponseChoice(
                choice.index,
                self._message(choice),
                choice.finish_reason,
                self._logprobs(choice),
                choice.token_ids if self._has_details else None,
            )
            for choice in response.choices
        ]
        prompt = response.prompt_token_ids if self._has_details else None
        return ChatCompletionResponse(
            response.model, choices, _usage(response.usage), response.id, prompt_token_ids=prompt
        )

    def chunk(self, chunk: InferChunk) -> ChatCompletionStreamResponse:
        choices = [
            StreamChoice(choice.index, self._message(choice), choice.finish_reason, self._logprobs(choice))
            for choice in chunk.choices
        ]
        usage = None if chunk.usage is None else _usage(chunk.usage)
        return ChatCompletionStreamResponse(chunk.model, choices, usage, chunk.id)

    def _message(self, choice: Choice | ChunkChoice) -> ChatMessage:
        streamer, token_ids = self._answers[choice.index]
        token_ids += choice.token_ids
        if choice.finish_reason == "stop" and token_ids[-1] in self._vocabulary.special_ids - self._kept_ids:
            token_ids.pop()  # a checkpoint can end its turns with another token than the tokenizer's EOS
        return ChatMessage("assistant", streamer.get_printable_text(token_ids, choice.finish_reason is not None))

    def _logprobs(self, choice: Choice | ChunkChoice) -> dict[str, Any] | None:
        if choice.logprobs is None:
            return None
        content = [_token(entry) for entry in choice.logprobs.content]
        if self._has_top_logprobs:
            for token, entry in zip(content, choice.logprobs.content, strict=True):
                token["top_logprobs"] = list(map(_token, entry.top_logprobs))
        return {"content": content}


def _token(entry: TopLogprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": entry.bytes}


def _usage(usage: Usage) -> UsageInfo:
    return UsageInfo(usage.prompt_tokens, usage.completion_tokens, usage.total_tokens)


class Metric(Protocol):
    def update(self, output: Any, /) -> object: ...


class InferStats:
    """Token counts and rates, for `infer(..., metrics=[...])`. The clock runs from when it is made or reset."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._started = time.perf_counter()
        self._usages: dict[str, Any] = {}  # by id, so that a response which comes twice counts once

    def update(self, output: Any) -> None:
        if output.usage is not None:
            self._usages[output.id] = output.usage

    def compute(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        usages = list(self._usages.values())
        generated = sum(usage.completion_tokens for usage in usages)
        return {
            "num_prompt_tokens": sum(usage.prompt_tokens for usage in usages),
            "num_generated_tokens": generated,
            "num_samples": len(usages),
            "runtime": seconds,
            "samples/s": len(usages) / seconds,
            "tokens/s": generated / seconds,
        }

"""Requests and configs with ms-swift's fields, in its order. Scripts change them after making them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from infer_engines import checks, requests
from swiftlite.compat.refusals import refusal, refuse_if_set, without

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedTokenizerBase

_OTHER_MEDIA = dict.fromkeys(("audios", "videos", "objects"), "the engines read only text and images")
_LACKING_SETTINGS = {
    "prompt_logprobs": "engine.engine.score gives the logprobs of a prompt",
    "structured_outputs_regex": "no engine constrains its output",
}


@dataclass
class InferRequest:
    messages: list[dict[str, Any]]
    images: list[Any] = field(default_factory=list)
    audios: list[str] = field(default_factory=list)
    videos: list[str] = field(default_factory=list)
    tools: list[Any] | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def remove_response(messages: list[dict[str, Any]]) -> Any:
        """Takes a final assistant message off the list, and returns its content."""
        return messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None


@dataclass
class RequestConfig:
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    num_beams: int = 1
    stop: list[str] = field(default_factory=list)
    seed: int | None = None
    stream: bool = False
    logprobs: bool = False
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    length_penalty: float = 1.0
    return_details: bool = False
    structured_outputs_regex: str | None = None

    def __post_init__(self) -> None:
        self.stop = self.stop or []


def checked_request(given: object) -> InferRequest:
    if isinstance(given, Mapping) and "messages" in given:
        known = {spec.name for spec in fields(InferRequest)}
        given = InferRequest(**without(given, dict.fromkeys(given.keys() - known, "an InferRequest has no such field")))
    if not isinstance(given, InferRequest):
        raise checks.refusal("a request", "swiftlite.compat's InferRequest, or a dict with messages", given)
    refuse_if_set(vars(given), _OTHER_MEDIA)
    return given


def engine_config(config: object) -> requests.RequestConfig:
    """`stream` and `return_details` shape the response, so they are left to the caller."""
    if not isinstance(config, RequestConfig):
        raise checks.refusal("request_config", "swiftlite.compat's RequestConfig", config)
    settings = without(vars(config), _LACKING_SETTINGS)
    del settings["stream"], settings["return_details"]
    if settings.pop("best_of") not in (None, config.n):
        raise refusal("a best_of other than n", "ask for that many with n, and choose by their logprobs")
    return requests.RequestConfig(**settings)


def prepare_generation_config(
    model_generation_config: GenerationConfig | None,
    request_config: RequestConfig | None,
    tokenizer: PreTrainedTokenizerBase,
) -> GenerationConfig | None:
    if model_generation_config is None or request_config is None:
        return model_generation_config
    config = engine_config(request_config)
    refuse_if_set(vars(config), {"seed": "a GenerationConfig has none, so call torch.manual_seed"})
    return config.to_generation_config(model_generation_config, tokenizer)

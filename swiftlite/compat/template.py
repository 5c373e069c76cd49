"""What a script passes as `template`: a tokenizer or a processor, and the way that messages become a prompt."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from infer_engines import requests
from infer_engines.images.references import listed_images, map_images
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite.compat.refusals import refusal, refuse_if_set
from swiftlite.compat.requests import InferRequest
from swiftlite.templates.images import find_image, places_in, with_tags
from swiftlite.templates.prompting import Prompting

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Template:
    processor: Any  # as in ms-swift, a text model's is its tokenizer
    prompting: Prompting

    @classmethod
    def of(cls, processor: Any, prompting: Prompting) -> Template:
        return cls(processor, prompting.with_tokenizer(_tokenizer_of(processor)))

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return _tokenizer_of(self.processor)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a turn."""
        words = self.prompting.config(requests.RequestConfig()).stop or ()
        spellings = [self.tokenizer.encode(word, add_special_tokens=False) for word in words]
        return frozenset([self.tokenizer.eos_token_id, *(ids[0] for ids in spellings if len(ids) == 1)])

    def own_request(self, request: InferRequest) -> requests.InferRequest:
        """As in ms-swift, a final assistant message is the start of the answer."""
        messages = request.messages
        if (
            _ends_with_assistant(messages)
            and messages[-1].get("content") is None
            and not messages[-1].get("tool_calls")
        ):
            messages = messages[:-1]
        images = [request.images] if isinstance(request.images, str) else request.images
        images = listed_images(requests.InferRequest([], images))
        if images and isinstance(messages, list | tuple):
            messages = with_tags(messages, len(images) - places_in(messages))
        own = self.prompting.request(messages, request.tools, request.chat_template_kwargs, images)
        own = map_images(own, find_image)
        if not _ends_with_assistant(own.messages):
            return own
        options = {"continue_final_message": True, **(own.chat_template_kwargs or {})}
        return replace(own, chat_template_kwargs=options)


def _tokenizer_of(processor: Any) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = processor.tokenizer if hasattr(processor, "image_processor") else processor
    return tokenizer


def _ends_with_assistant(messages: object) -> bool:
    last = messages[-1] if isinstance(messages, list | tuple) and messages else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def get_template(
    processor: Any,
    default_system: str | None = None,
    max_length: int | None = None,
    *,
    template_type: str | None = None,
    agent_template: str | None = None,
    use_chat_template: bool = True,
    template_backend: str = "swift",
    response_prefix: str | None = None,
    enable_thinking: bool | None = None,
    **others: Any,
) -> Template:
    if max_length is not None:
        raise refusal("max_length", "give the engine max_model_len")
    refuse_if_set(others, dict.fromkeys(others, "get_template has no such option here"))
    prompting = Prompting(
        template=template_type,
        system=default_system,
        use_chat_template=use_chat_template,
        template_backend=template_backend,
        enable_thinking=enable_thinking,
        response_prefix=response_prefix,
        agent_template=agent_template,
    )
    return Template.of(processor, prompting)


def checked_template(template: object, *engines_own: object) -> Template:
    if not isinstance(template, Template):
        raise refusal("this template", "make it with swiftlite.compat's get_template")
    if engines_own and not any(template.processor is own for own in engines_own):
        raise refusal("this template", "it has another tokenizer than the engine, so make it from engine.processor")
    return template

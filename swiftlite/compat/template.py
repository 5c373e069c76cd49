"""What a script passes as `template`: a tokenizer, and the way that messages become a prompt."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from infer_engines import requests
from infer_engines.vocabulary import Vocabulary
from swiftlite.compat.refusals import refusal, refuse_if_set
from swiftlite.compat.requests import InferRequest
from swiftlite.ms_swift.prompting import Prompting

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Template:
    tokenizer: PreTrainedTokenizerBase
    prompting: Prompting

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
        own = self.prompting.request(messages, request.tools, request.chat_template_kwargs)
        if not _ends_with_assistant(own.messages):
            return own
        options = {"continue_final_message": True, **(own.chat_template_kwargs or {})}
        return requests.InferRequest(own.messages, tools=own.tools, chat_template_kwargs=options)


def _ends_with_assistant(messages: object) -> bool:
    last = messages[-1] if isinstance(messages, list | tuple) and messages else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def get_template(
    processor: PreTrainedTokenizerBase,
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
    return Template(processor, prompting.with_tokenizer(processor))


def checked_template(template: object, engines_tokenizer: PreTrainedTokenizerBase | None = None) -> Template:
    if not isinstance(template, Template):
        raise refusal("this template", "make it with swiftlite.compat's get_template")
    if engines_tokenizer is not None and template.tokenizer is not engines_tokenizer:
        raise refusal("this template", "it has another tokenizer than the engine, so make it from engine.processor")
    return template

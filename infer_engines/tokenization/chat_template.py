"""Renders messages with the model's chat template, and refuses what the template would pass over."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import jinja2

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.references import is_image_part
from infer_engines.requests import InferRequest

# Arguments of `apply_chat_template` itself that a request may set. Other names are variables of the template.
_RENDER_OPTIONS = {"add_generation_prompt", "continue_final_message", "chat_template"}
_SAMPLE = "XQZ"

Messages = list[dict[str, Any]]


class ChatTemplate:
    def __init__(self, tokenizer: Any, model_name: str) -> None:
        self._tokenizer = tokenizer
        self._name = model_name

    def render(self, messages: Messages, request: InferRequest, *, finished: bool) -> str:
        options = request.chat_template_kwargs or {}
        if "tools" in options:
            raise InvalidRequestError("tools is a field of the request, not one of its chat_template_kwargs")
        if not (self._tokenizer.chat_template or options.get("chat_template")):
            raise InvalidRequestError(f"{self._name} has no chat template: use InferRequest(prompt=...) for raw text")
        closed = options.get("continue_final_message") or (finished and messages[-1]["role"] == "assistant")
        arguments = {"add_generation_prompt": not closed, **options}
        messages = self.fit(messages)
        text = self._apply(messages, tools=request.tools or None, **arguments)

        if request.tools and text == self._apply(messages, **arguments):
            raise UnsupportedError(f"the chat template of {self._name} ignores tools")
        for name in options.keys() - _RENDER_OPTIONS:
            if name not in template_variables(
                self._tokenizer.get_chat_template(options.get("chat_template"), request.tools)
            ):
                raise UnsupportedError(f"the chat template of {self._name} ignores chat_template_kwargs[{name!r}]")
        return text

    def fit(self, messages: Sequence[Mapping[str, Any]]) -> Messages:
        """Each content as a string or as OpenAI's list of parts, whichever the template reads."""
        return [{**message, **self._fitted(message)} for message in messages]

    def _fitted(self, message: Mapping[str, Any]) -> dict[str, Any]:
        content, (takes_strings, takes_parts) = message.get("content"), self._forms
        if isinstance(content, str) and not takes_strings:
            return {"content": [{"type": "text", "text": content}]}
        if isinstance(content, list | tuple) and not takes_parts and not any(map(is_image_part, content)):
            return {"content": text_of(message)}
        return {}

    @cached_property
    def _forms(self) -> tuple[bool, bool]:
        """Given the other form a template may fail, but it may also print the list, or drop the text."""

        def rendered(content: object) -> str:
            try:
                return self._apply([{"role": "user", "content": content}])
            except InvalidRequestError:
                return ""

        as_string, as_parts = rendered(_SAMPLE), rendered([{"type": "text", "text": _SAMPLE}])
        if _SAMPLE in as_parts and _SAMPLE not in as_string:
            return False, True
        return True, bool(as_parts) and as_parts == as_string

    def _apply(self, messages: Messages, /, **arguments: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from error


def text_of(message: Mapping[str, Any], *, beside_images: bool = False) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message.get("tool_calls"):
        return ""
    if not isinstance(content, Sequence) or not all(isinstance(part, Mapping) for part in content):
        raise checks.refusal("a message's content", "a string or a list of content parts", content)
    parts = [part for part in content if not (beside_images and is_image_part(part))]
    for part in parts:
        if part.get("type") != "text":
            raise UnsupportedError(f"content parts of type {part.get('type')!r} are not supported here")
        if not isinstance(part.get("text"), str):
            raise checks.refusal("a content part's text", "a string", part.get("text"))
    return "\n".join(part["text"] for part in parts)


@lru_cache(maxsize=8)
def template_variables(template: str) -> set[str]:
    """Lexed and not parsed, because transformers adds tags of its own to Jinja."""
    tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace"]
    return {text for (_, before), (kind, text) in itertools.pairwise(tokens) if kind == "name" and before != "."}

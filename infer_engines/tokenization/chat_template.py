"""Renders messages with the model's chat template, and refuses what the template would pass over."""

import contextlib
import itertools
import json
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
_SAMPLE_PARAMETERS = {
    "count": {"type": "integer", "description": "A."},
    "word": {"type": "string", "description": "B."},
}
SAMPLE_ARGUMENTS = {"count": 3, "word": "QZX"}
SAMPLE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "C.",
        "parameters": {"type": "object", "properties": _SAMPLE_PARAMETERS},
    },
}

Messages = list[dict[str, Any]]


class ChatTemplate:
    def __init__(self, tokenizer: Any, model_name: str, source: str | None = None) -> None:
        """`source` is Jinja that replaces the tokenizer's."""
        self._tokenizer = tokenizer
        self._name = model_name
        self._source = source

    def render(self, messages: Messages, request: InferRequest, *, finished: bool) -> str:
        options = request.chat_template_kwargs or {}
        if "tools" in options:
            raise InvalidRequestError("tools is a field of the request, not one of its chat_template_kwargs")
        if not (self._tokenizer.chat_template or options.get("chat_template")):
            raise InvalidRequestError(f"{self._name} has no chat template: use InferRequest(prompt=...) for raw text")
        closed = options.get("continue_final_message") or (finished and messages[-1]["role"] == "assistant")
        arguments = {"add_generation_prompt": not closed, **options}
        fitter = self
        if isinstance(source := options.get("chat_template"), str):
            fitter = ChatTemplate(self._tokenizer, self._name, source)
        messages = fitter.fit(fitter._with_every_call_shown(messages))
        if not fitter._shows_calls(messages, tools=request.tools or None, **arguments):
            raise UnsupportedError(f"the chat template of {self._name} ignores a message's tool_calls")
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
        """Each content and each call's arguments in the form that the template reads."""
        return [{**message, **self._fitted(message)} for message in map(self._with_fitted_calls, messages)]

    @cached_property
    def sample_call(self) -> str:
        """How it writes a turn that calls `SAMPLE_TOOL`. Empty if it does not show calls."""
        return self._sample_turn(self._call_form, [SAMPLE_ARGUMENTS]) if self._call_form else ""

    def _shows_calls(self, messages: Messages, /, **arguments: Any) -> bool:
        if not any("tool_calls" in message for message in messages) or self._call_form:
            return True
        called = [{**message, "content": message.get("content") or ""} for message in messages]
        bare = [{key: value for key, value in message.items() if key != "tool_calls"} for message in called]
        try:
            return self._apply(called, **arguments) != self._apply(bare, **arguments)
        except InvalidRequestError:  # which is for the real rendering to report
            return True

    def _with_fitted_calls(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        if "tool_calls" not in message:
            return message
        if not (calls := message["tool_calls"]):  # some templates ask only whether the key is there
            return {key: value for key, value in message.items() if key != "tool_calls"}
        return _in_form(message, *self._call_form) if isinstance(calls, list | tuple) and self._call_form else message

    def _with_every_call_shown(self, messages: Messages) -> Messages:
        """Splits the turns in which the template would drop a call: all but the first, or any that follow text."""
        turns, rest = [], list(reversed(messages))
        while rest:
            message = rest.pop()
            calls = message.get("tool_calls")
            if not (calls and isinstance(calls, list | tuple) and self._call_form):
                turns.append(message)
                continue
            if message.get("content") and not self._shows_call_after_text:
                turns.append({**message, "tool_calls": None})
                message = {"role": message["role"], "tool_calls": calls}
            if len(calls) > 1 and not self._shows_second_call:
                results = [rest.pop() for _ in calls if rest and rest[-1]["role"] == "tool"]
                turns += _call_by_call(message, results)
            else:
                turns.append(message)
        return turns

    @cached_property
    def _call_form(self) -> tuple[bool, str | None] | None:
        """Whether arguments are JSON text, and the content of a turn without any. None if no form shows a call."""
        for form in itertools.product([False, True], ["", None]):
            text = self._sample_turn(form, [SAMPLE_ARGUMENTS])
            if str(SAMPLE_ARGUMENTS["word"]) in text and repr(SAMPLE_ARGUMENTS) not in text:
                return form
        return None

    @cached_property
    def _shows_second_call(self) -> bool:
        return "ZXQ" in self._sample_turn(self._call_form, [SAMPLE_ARGUMENTS, {"word": "ZXQ"}])

    @cached_property
    def _shows_call_after_text(self) -> bool:
        return "ZXQ" in self._sample_turn(self._call_form, [{"word": "ZXQ"}], "Wait.")

    def _sample_turn(self, form: Any, arguments: Sequence[Mapping[str, Any]], content: str = "") -> str:
        name = SAMPLE_TOOL["function"]["name"]
        calls = [
            {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": each}}
            for index, each in enumerate(arguments)
        ]
        turn = _in_form({"role": "assistant", "content": content, "tool_calls": calls}, *form)
        chat = [{**message, **self._fitted(message)} for message in ({"role": "user", "content": _SAMPLE}, turn)]
        try:
            return self._apply(chat, tools=[SAMPLE_TOOL]).rpartition(_SAMPLE)[2]
        except InvalidRequestError:
            return ""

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
        if self._source:
            arguments["chat_template"] = self._source
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from error


def _in_form(message: Mapping[str, Any], takes_text: bool, no_content: str | None) -> dict[str, Any]:
    calls = [_call_in_form(call, takes_text) for call in message["tool_calls"]]
    return {**message, "content": message.get("content") or no_content, "tool_calls": calls}


def _call_in_form(call: Any, takes_text: bool) -> Any:
    """Given the other form of arguments a template may fail, or quote them twice. What is no call is its to judge."""
    if not (isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping)):
        return call
    arguments = function.get("arguments") or {}
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if takes_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not takes_text and isinstance(arguments, str):
            arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _call_by_call(message: Mapping[str, Any], results: Messages) -> Messages:
    """A turn for each call, and after it the result that has its id, or else its place."""
    ids = [call.get("id") if isinstance(call, Mapping) else None for call in message["tool_calls"]]
    has_ids = all(result.get("tool_call_id") in filter(None, ids) for result in results)
    places = [ids.index(result["tool_call_id"]) for result in results] if has_ids else []
    result_at = dict(zip(places if len(set(places)) == len(results) else range(len(results)), results, strict=True))
    turns: Messages = []
    for place, call in enumerate(message["tool_calls"]):
        turns.append({**({"role": message["role"]} if place else message), "tool_calls": [call]})
        turns += [result_at[place]] if place in result_at else []
    return turns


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

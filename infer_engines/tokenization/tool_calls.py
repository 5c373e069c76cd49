"""Reads tool calls out of an answer as it is written, with transformers' response parser."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import xxhash

from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.responses import FinishReason
from infer_engines.tokenization.argument_schemas import ArgumentSchema, value_schema
from infer_engines.tokenization.call_syntaxes import PROSE, calls_in, sample_call, syntax_of
from infer_engines.tokenization.chat_template import SAMPLE_TOOL
from infer_engines.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ToolCall = dict[str, Any]
Pieces = list[tuple[str, bool]]  # texts, each with whether it is hidden from the content

_CALLS = "tool_calls"  # the template's field
_REST = "(the rest)"
_OTHERS = "(others)"  # in a tool: the classes of the arguments that its schema does not list
_BACKLOG_SHARE = 16
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")  # every syntax can carry it
_CLASSES: dict[str, list[type]] = {
    "integer": [int],
    "number": [int, float],
    "boolean": [bool],
    "null": [type(None)],
    "array": [list],
    "object": [dict],
    "string": [str],
}


def can_parse_calls(tokenizer: PreTrainedTokenizerBase, chat_template: str | None = None) -> bool:
    return _response_template(tokenizer, chat_template) is not None


def _response_template(tokenizer: PreTrainedTokenizerBase, chat_template: str | None) -> Any:
    """The tokenizer's own if that reads calls, or else the one that fits the chat template."""
    if not hasattr(tokenizer, "get_response_parser"):
        return None
    own = getattr(tokenizer, "response_template", None)
    if isinstance(own, Mapping) and {"open", "open_pattern"}.intersection(own.get("fields", {}).get(_CALLS, ())):
        return own
    syntax = syntax_of(tokenizer, chat_template)
    return syntax and syntax.response_template


def _with_plain_types(tool: Any) -> Any:
    """The parser casts a bare argument to its type, but does not look for that behind references and unions."""
    try:
        function = tool.get("function", tool)
        schema = ArgumentSchema(function["parameters"])
        objects = schema.objects()
        values: dict[str, list[Any]] = {}
        for each in objects:
            for key in each.get("properties", ()):
                values.setdefault(key, []).append(value_schema(each, key))
        properties: dict[str, Any] = {
            key: {"anyOf": schema.alternatives({"anyOf": union})} for key, union in values.items()
        }
        for union in properties.values():
            constants = {type(value) for each in union["anyOf"] for value in each.get("enum", ())}
            union["type"] = [kind for kind, classes in _CLASSES.items() if classes[-1] in constants]
        others = schema.alternatives({"anyOf": [each.get("additionalProperties", False) for each in objects]})
        classes = {kind for each in others for kind in _CLASSES.get(each.get("type", "string"), ())}
        return {"name": function["name"], "parameters": {"properties": properties}, _OTHERS: classes}
    except (AttributeError, KeyError, TypeError, SwiftliteError):  # a Python function, or no schema that can be read
        return tool


def _name_of(tool: Any) -> Any:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function.get("name") if isinstance(function, Mapping) else None


class CallFormat:
    """How a model writes calls to one request's tools."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, tools: Sequence[Any], chat_template: str | None = None
    ) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        template = _response_template(tokenizer, chat_template)
        # With a field that takes whatever the others leave, each character is either in an event or in a delimiter.
        fields = {
            name: {**field, "optional": True}
            for name, field in template["fields"].items()
            if "open" in field or "open_pattern" in field
        }
        try:
            self.template = load_response_template({**template, "fields": fields | {_REST: {}}})
        except ValueError as error:
            raise InvalidRequestError(f"the tokenizer's response_template is not valid: {error}") from None
        self._tokenizer, self._tools = tokenizer, [*map(_with_plain_types, tools)]
        for name in map(_name_of, tools):
            if isinstance(name, str) and not _PLAIN_NAME.fullmatch(name):
                self._check_name(name, sample_call(tokenizer, chat_template))

    def _check_name(self, name: str, sample: str) -> None:
        known = SAMPLE_TOOL["function"]["name"]
        if self._names_in(sample.replace(known, name)) != [name] and self._names_in(sample) == [known]:
            raise InvalidRequestError(
                f"this model's calls to the tool {name[:100]!r} could not be read: rename it with letters, digits and _"
            )

    def _names_in(self, text: str) -> list[str]:
        _, calls = CallReader(self, "", 0).push([(text, False)], "stop", is_cut=False)
        return [call["function"]["name"] for call in calls]

    def with_others_cast(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The parser casts only the listed properties, and knows nothing of `additionalProperties`."""
        tool: Any = next((tool for tool in self._tools if _name_of(tool) == name), {})
        classes = tool.get(_OTHERS)
        if not classes or (str in classes and self.template.fields[_CALLS].content != "xml-inline"):
            return arguments
        cast = dict(arguments)
        for key, text in arguments.items():
            if isinstance(text, str) and key not in tool["parameters"]["properties"]:
                with suppress(ValueError):
                    value = json.loads(text.lower() if text in ("True", "False") else text)
                    cast[key] = value if type(value) in classes - {str} else text
        return cast

    def readers(self, vocabulary: Vocabulary, prompt: Sequence[int], n: int) -> list[CallReader]:
        text = vocabulary.decode(prompt)
        begun = self.template.truncate_past_last_anchor(text) if self.template.start_anchor_re.search(text) else ""
        salt = xxhash.xxh3_64_intdigest(text.encode())
        return [CallReader(self, begun, salt ^ index) for index in range(n)]

    def parser(self) -> Any:
        return self._tokenizer.get_response_parser(self.template, prefix="", tools=self._tools)


class CallReader:
    """Splits one sample into its calls and the text around them. A call that is cut off or malformed stays text."""

    def __init__(self, form: CallFormat, begun: str, salt: int) -> None:
        self._fields, self._parser = form.template.fields, form.parser()
        self._form, self._salt = form, salt
        self._raw = ""  # the answer with its hidden tokens
        self._hidden: list[bool] = []  # for each of its characters
        self._given = self._parsed = 0  # how much of it the parser has, and how much its events have covered
        self._settled = 0  # how much has gone out as text or as a call
        self._is_cut = False  # unless the model itself ends the answer, a call needs its closing delimiter
        self._prose: list[str] = []
        self._calls: list[ToolCall] = []
        self._add(begun, hidden=True)  # the prompt may have opened the answer, or a region of it
        self._feed()
        self._calls.clear()

    def push(self, pieces: Pieces, finish_reason: FinishReason | None, *, is_cut: bool) -> tuple[str, list[ToolCall]]:
        """`is_cut` is whether a stop string has ended the text."""
        for piece, hidden in pieces:
            self._add(piece, hidden=hidden)
        # Each feed scans all that the parser holds back, which with some templates is the whole answer.
        if finish_reason is not None or len(self._raw) - self._given > (self._given - self._parsed) // _BACKLOG_SHARE:
            self._feed()
        if finish_reason is not None:
            self._is_cut = is_cut or finish_reason != "stop"
            self._follow(lambda: self._parser.finalize()[1])
        if finish_reason is not None or self._parser is None:
            self._release(len(self._raw))
        prose, calls, self._prose, self._calls = self._prose, self._calls, [], []
        return "".join(prose), calls

    def _add(self, text: str, *, hidden: bool) -> None:
        self._raw += text
        self._hidden += [hidden] * len(text)

    def _feed(self) -> None:
        fresh, self._given = self._raw[self._given :], len(self._raw)
        self._follow(lambda: self._parser.feed(fresh))

    def _follow(self, parse: Callable[[], list[dict[str, Any]]]) -> None:
        if self._parser is None:
            return
        try:
            for event in parse():
                self._note(event)
        except Exception:  # each kind of content has errors of its own, and a model may write anything
            self._parser = None

    def _note(self, event: dict[str, Any]) -> None:
        field, kind, before = self._fields[event["field"]], event["type"], self._parsed
        if kind == "region_chunk":
            self._parsed += len(event["text"])
        elif (pattern := field.open_re if kind == "region_open" else field.close_re) and (
            delimiter := pattern.match(self._raw, self._parsed)
        ):
            self._parsed = delimiter.end()
        if field.name == PROSE and kind != "region_chunk":
            self._settled = self._parsed
        elif field.name != _CALLS:
            self._release(self._parsed)
        elif kind == "region_close" and not (self._is_cut and before == len(self._raw)):
            values = calls_in(event["value"])
            self._calls += [self._call(value, position) for position, value in enumerate(values)]
            self._settled = self._parsed

    def _release(self, end: int) -> None:
        shown = (self._raw[at] for at in range(self._settled, end) if not self._hidden[at])
        self._prose.append("".join(shown))
        self._settled = end

    def _call(self, value: Mapping[str, Any], position: int) -> ToolCall:
        function = value.get("function", value)
        name, arguments = function["name"], function.get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise TypeError("a call has a name and an object of arguments")
        # Not random, so that a stream equals the whole answer. Mistral's templates want nine letters or digits.
        made_up = xxhash.xxh3_64_hexdigest(f"{position} {self._raw[: self._parsed]}".encode(), self._salt)[:9]
        written = json.dumps(self._form.with_others_cast(name, arguments), ensure_ascii=False, allow_nan=False)
        return {
            "id": str(value.get("id") or made_up),
            "type": "function",
            "function": {"name": name, "arguments": written},
        }

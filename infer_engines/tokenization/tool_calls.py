"""Reads tool calls out of an answer as it is written, with transformers' response parser."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import xxhash

from infer_engines.errors import InvalidRequestError
from infer_engines.responses import FinishReason
from infer_engines.tokenization.call_syntaxes import PROSE, syntax_of
from infer_engines.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ToolCall = dict[str, Any]
Pieces = list[tuple[str, bool]]  # texts, each with whether it is hidden from the content

_CALLS = "tool_calls"  # the template's field
_REST = "(the rest)"
_BACKLOG_SHARE = 16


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


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The plain schemas that a value may fit, behind its references and unions. Each has at most one type."""
    plain: list[Mapping[str, Any]] = []
    waiting, followed = [schema], set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, Mapping):
            plain.append({})
        elif isinstance(reference := schema.get("$ref"), str):
            if reference not in followed:
                followed.add(reference)
                waiting.append(_referred(reference, root))
        elif isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list):
            waiting += reversed(union)
        elif isinstance(both := schema.get("allOf"), list) and len(both) == 1:
            waiting += both
        elif isinstance(kinds := schema.get("type"), list):
            plain += [{**schema, "type": kind} for kind in kinds]
        else:
            plain.append(schema)
    return plain


def _referred(reference: str, root: Any) -> Any:
    for key in reference.split("/")[1:]:
        root = root.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root


def _with_plain_types(tool: Any) -> Any:
    """The parser casts a bare argument to its type, but does not look for that behind pydantic's references."""
    try:
        function = tool.get("function", tool)
        root = function["parameters"]
        properties = {key: {"anyOf": alternatives(schema, root)} for key, schema in root["properties"].items()}
        for key, schema in properties.items():
            schema["nullable"] = root["properties"][key].get("nullable")
        return {"name": function["name"], "parameters": {"properties": properties}}
    except (AttributeError, KeyError, TypeError):  # a Python function, or a tool without parameters
        return tool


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
        self._salt = salt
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
            values = event["value"] if isinstance(event["value"], list) else [event["value"]]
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
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return {
            "id": str(value.get("id") or made_up),
            "type": "function",
            "function": {"name": name, "arguments": written},
        }

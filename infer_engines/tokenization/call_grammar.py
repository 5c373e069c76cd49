"""A grammar, in llguidance's Lark, for an answer that calls tools in a model's own syntax."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from infer_engines.errors import InvalidRequestError
from infer_engines.tokenization.call_syntaxes import Spelling, Tags
from infer_engines.tokenization.tool_calls import alternatives

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Schema = Mapping[str, Any]

# The spaces are bounded, or a model could write them for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_GEMMA_QUOTE = '<|"|>'
_SPACES = r"/[ \n]{1,4}/?"
_MAX_RULES = 5000


class CallGrammar:
    """`tools` are each tool's name and the schema of its arguments. Use an instance once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, spelling: Spelling, tools: Mapping[str, Schema]) -> None:
        self._spelling, self._tools = spelling, tools
        # No text matches these in llguidance, only their ids.
        self._ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self._rules = ["TEXT: /(?s:.*)/"]
        self._values: dict[tuple[int, str], str] = {}

    def forced(self, *, parallel: bool, or_json: Schema | None = None) -> str:
        """Nothing but calls, or else JSON that fits `or_json`."""
        answer = "" if or_json is None else f" | {self._json(or_json, or_json)}"
        return self._whole(f"{_SPACES} ({self._calls(parallel)}{answer})")

    def free(self, *, parallel: bool) -> str:
        """Any text, which may end in calls."""
        trigger = self._spelling.trigger
        assert trigger is not None
        opener = next((self._ids[piece] for piece in self._pieces(trigger) if piece in self._ids), None)
        others = _id_ranges(sorted(set(self._ids.values()) - {opener}))
        self._rules.append(f"PROSE: TEXT & ~(TEXT {_dumps(trigger)} TEXT)")
        prose = self._rule(f"(PROSE? <[{others}]>)*" if others else '""')
        calls = f"{self._until(trigger, 'PROSE')} {self._calls(parallel, written=trigger)}"
        return self._whole(f"{prose} (PROSE? | {calls})")

    def _whole(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules]) + "\n"

    def _rule(self, body: str, options: str = "") -> str:
        if len(self._rules) > _MAX_RULES:
            raise InvalidRequestError("the tools' schemas are too large to constrain calls to")
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _calls(self, parallel: bool, written: str = "") -> str:
        """All of them, but for the text that they start with."""
        spelling = self._spelling
        arguments = {name: self._rule(self._arguments(schema)) for name, schema in self._tools.items()}

        def call(before: str) -> str:
            heads = [f"{self._text(before.replace('NAME', name))} {rule}" for name, rule in arguments.items()]
            return self._rule(f"({' | '.join(heads)}) {self._text(spelling.after)}")

        first = call((spelling.start + spelling.before).removeprefix(written))
        more = f"{call(spelling.between + spelling.before)}*" if parallel else ""
        return f"{first} {more} {self._text(spelling.end)}"

    def _arguments(self, schema: Schema) -> str:
        form, schema = self._spelling.arguments, {**schema, "type": "object"}
        if isinstance(form, Tags):
            required = schema.get("required", ())
            members = [
                f"({self._tagged(form, key, value, schema)}){'' if key in required else '?'}"
                for key, value in schema.get("properties", {}).items()
            ]
            return " ".join(members) or '""'
        return self._json(schema, schema) if form == "json" else self._gemma(schema, schema)

    def _json(self, schema: Schema, root: Schema) -> str:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return self._rule(f"%json {json.dumps({**definitions, **schema, 'x-guidance': _JSON_OPTIONS})}")

    def _tagged(self, tags: Tags, key: str, schema: Any, root: Schema) -> str:
        options = []
        before, before_json = (text.replace("KEY", key) for text in (tags.before, tags.before_json or tags.before))
        for each in alternatives(schema, root):
            if (constants := _constants(each)) is not None:
                options += [
                    self._text((before + value if isinstance(value, str) else before_json + _dumps(value)) + tags.after)
                    for value in constants
                ]
            elif each.get("type", "string") == "string":
                options.append(f"{self._text(before)} {self._until(tags.after)}")
            else:
                options.append(f"{self._text(before_json)} {self._json(each, root)} {self._text(tags.after)}")
        return " | ".join(options)

    def _gemma(self, schema: Any, root: Schema) -> str:
        """JSON with bare keys in alphabetical order, and a token for a string's quotes."""
        key = id(root), json.dumps(schema)
        if key not in self._values:  # it is named before it is written, since a schema may refer to itself
            place, self._values[key] = len(self._rules), self._rule("")
            body = " | ".join(self._gemma_value(each, root) for each in alternatives(schema, root))
            self._rules[place] += body
        return self._values[key]

    def _gemma_value(self, schema: Schema, root: Schema) -> str:
        kind, constants = schema.get("type"), _constants(schema)
        if constants is not None and not any(isinstance(value, list | dict) for value in constants):
            quoted = (
                _GEMMA_QUOTE + each + _GEMMA_QUOTE if isinstance(each, str) else _dumps(each) for each in constants
            )
            return " | ".join(map(self._text, quoted))
        if kind is None:
            return " | ".join(self._gemma({"type": each}, root) for each in _TYPES)
        if kind == "string":
            return f"{self._text(_GEMMA_QUOTE)} {self._until(_GEMMA_QUOTE)}"
        if kind == "array":
            item = self._gemma(schema.get("items", {}), root)
            return f'"[" ({item} ("," {item})*){"" if schema.get("minItems") else "?"} "]"'
        if kind != "object":
            return self._json(schema, root)
        if not (properties := schema.get("properties")):
            if schema.get("additionalProperties") is False:
                return '"{" "}"'
            member = self._rule(f'/[A-Za-z0-9_]+/ ":" {self._gemma(schema.get("additionalProperties", {}), root)}')
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # The members from some key on: as the first ones, and after another, which takes a comma.
        first = later = '""'
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f"{_dumps(key + ':')} {self._gemma(properties[key], root)} {later}"
            may_skip = key not in schema.get("required", ())
            first = self._rule(member + (f" | {first}" if may_skip else ""))
            later = self._rule(f'"," {member}' + (f" | {later}" if may_skip else ""))
        return f'"{{" {first} "}}"'

    def _pieces(self, text: str) -> list[str]:
        tokens = sorted((token for token in self._ids if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return [piece for piece in pieces if piece]

    def _text(self, text: str) -> str:
        return " ".join(
            f"<[{self._ids[piece]}]>" if piece in self._ids else _dumps(piece) for piece in self._pieces(text)
        )

    def _until(self, end: str, text: str = "TEXT") -> str:
        """Any text, and then `end`. Text stops by itself at a token, and otherwise needs a lazy rule."""
        head, *rest = self._pieces(end)
        if head in self._ids:
            return f"{text}? {self._text(end)}"
        if not rest:
            return self._rule(f"{text} {_dumps(head)}", "[lazy]")
        self._rules.append(f"{(name := f'T{len(self._rules)}')}: {text} {_dumps(head)}")
        return f"{name} {self._text(''.join(rest))}"


def _constants(schema: Schema) -> Sequence[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _id_ranges(ids: Sequence[int]) -> str:
    known = set(ids)
    starts, ends = ([each for each in ids if each + step not in known] for step in (-1, 1))
    return ",".join(f"{start}-{end}" for start, end in zip(starts, ends, strict=True))

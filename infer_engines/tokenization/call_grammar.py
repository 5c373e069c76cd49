"""A grammar, in llguidance's Lark, for an answer that calls tools in a model's own syntax."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.tokenization.argument_schemas import FROM_ONE_OF, ArgumentSchema, Schema, value_schema
from infer_engines.tokenization.call_syntaxes import Spelling, Tags

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The spaces are bounded, or a model could write them for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_GEMMA_QUOTE = '<|"|>'
_SPACES = r"/[ \n]{1,4}/?"
_MAX_RULES = 5000
# Keys that the response parser reads back.
_TAG_KEY, _GEMMA_KEY = r'[^<>"\n]+', r"\w+"
_ONLY_IN_JSON = (
    *("patternProperties", "propertyNames", "unevaluatedProperties", "minProperties", "maxProperties", "enum"),
    *("dependencies", "dependentRequired", "dependentSchemas", "if", "not", "$dynamicRef"),
)
_OUTSIDE_DEFINITIONS = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')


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
        self._values: dict[tuple[ArgumentSchema, str], str] = {}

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
        if form == "json":
            return self._json(schema, schema)
        tool = ArgumentSchema(schema)
        objects = tool.objects()
        if len(objects) > 1 and any(FROM_ONE_OF in each for each in objects):
            raise UnsupportedError("this model's calls cannot be held to a oneOf of arguments: use anyOf")
        return _either(
            self._tagged_object(form, each, tool) if isinstance(form, Tags) else self._gemma_object(each, tool)
            for each in objects
        )

    def _json(self, schema: Schema, root: Schema) -> str:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        text = json.dumps({**definitions, **schema, "x-guidance": _JSON_OPTIONS})
        if schema is not root and _OUTSIDE_DEFINITIONS.search(text):  # it would start from the argument's own schema
            raise UnsupportedError("a $ref inside an argument of this model's calls must point into $defs")
        return self._rule(f"%json {text}")

    def _terminal(self, body: str) -> str:
        self._rules.append(f"{(name := f'T{len(self._rules)}')}: {body}")
        return name

    def _other_keys(self, schema: Schema, pattern: str) -> str | None:
        """A terminal for the keys that it does not name. If it lists properties, it has to ask for more."""
        if schema.get("additionalProperties", not schema.get("properties")) is False:
            return None
        named = " | ".join(map(_dumps, [*schema.get("properties", ()), *schema.get("required", ())]))
        return self._terminal(f"/{pattern}/" + (f" & ~({named})" if named else ""))

    def _tagged_object(self, tags: Tags, schema: Schema, tool: ArgumentSchema) -> str:
        members = [
            f"({self._tagged(tags, _dumps(key), value, tool)}){'' if key in schema.get('required', ()) else '?'}"
            for key, value in _members(schema, _TAG_KEY).items()
        ]
        if keys := self._other_keys(schema, _TAG_KEY):
            members.append(f"({self._tagged(tags, keys, schema.get('additionalProperties'), tool)})*")
        body = " ".join(members) or '""'
        return f"{body} | {_dumps(tags.empty)}" if tags.empty and not schema.get("required") else body

    def _tagged(self, tags: Tags, key: str, schema: Any, tool: ArgumentSchema) -> str:
        """`key` is in Lark: a string, or a terminal."""
        options = []
        before, before_json = tags.before, tags.before_json or tags.before
        for each in tool.alternatives(schema):
            if "enum" in each:
                texts = (before + one if isinstance(one, str) else before_json + _dumps(one) for one in each["enum"])
                options += [self._keyed(text + tags.after, key) for text in texts]
                continue
            if (kind := each.get("type")) in (None, "string"):
                options.append(f"{self._keyed(before, key)} {self._until(tags.after)}")
            if kind != "string" and (kind or tags.before_json):  # without either, it would be read as a string
                options.append(
                    f"{self._keyed(before_json, key)} {self._json(each, tool.root)} {self._text(tags.after)}"
                )
        return _either(options)

    def _keyed(self, text: str, key: str) -> str:
        """The key shares a terminal with the text around it, since the lexer does not go back to a shorter one."""
        pieces = self._pieces(text)
        at = next(at for at, piece in enumerate(pieces) if "KEY" in piece)
        left, right = pieces[at].split("KEY", 1)
        if key.startswith('"'):
            middle = _dumps(left + json.loads(key) + right)
        else:
            middle = self._terminal(f"{_dumps(left)} {key} {_dumps(right)}")
        return f"{self._text(''.join(pieces[:at]))} {middle} {self._text(''.join(pieces[at + 1 :]))}"

    def _gemma(self, schema: Any, tool: ArgumentSchema) -> str:
        """JSON with bare keys in alphabetical order, and a token for a string's quotes."""
        key = tool, json.dumps(schema)
        if key not in self._values:  # it is named before it is written, since a schema may refer to itself
            place, self._values[key] = len(self._rules), self._rule("")
            body = _either(self._gemma_value(each, tool) for each in tool.alternatives(schema))
            self._rules[place] += body
        return self._values[key]

    def _gemma_value(self, schema: Schema, tool: ArgumentSchema) -> str:
        kind, constants = schema.get("type"), schema.get("enum")
        if constants is not None and not any(isinstance(value, list | dict) for value in constants):
            quoted = (
                _GEMMA_QUOTE + each + _GEMMA_QUOTE if isinstance(each, str) else _dumps(each) for each in constants
            )
            return " | ".join(map(self._text, quoted))
        if kind is None:
            return " | ".join(self._gemma({**schema, "type": each}, tool) for each in _TYPES)
        if kind == "string":
            return f"{self._text(_GEMMA_QUOTE)} {self._until(_GEMMA_QUOTE)}"
        if kind == "array":
            if (items := schema.get("items", {})) is False and "prefixItems" not in schema:
                return '"[" "]"'
            item = self._gemma(items or {}, tool)
            return f'"[" ({item} ("," {item})*){"" if schema.get("minItems") else "?"} "]"'
        return self._gemma_object(schema, tool) if kind == "object" else self._json(schema, tool.root)

    def _gemma_object(self, schema: Schema, tool: ArgumentSchema) -> str:
        # The members from some key on: as the first ones, and after another, which takes a comma.
        first = later = '""'
        if keys := self._other_keys(schema, _GEMMA_KEY):
            other = f"{self._keyed('KEY:', keys)} {self._gemma(schema.get('additionalProperties', {}), tool)}"
            later = self._rule(f'("," {other})*')
            first = self._rule(f"({other} {later})?")
        members = _members(schema, _GEMMA_KEY)
        for key in sorted(members, key=str.lower, reverse=True):
            member = f"{_dumps(key + ':')} {self._gemma(members[key], tool)} {later}"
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
        name = self._terminal(f"{text} {_dumps(head)}")
        return f"{name} {self._text(''.join(rest))}"


def _members(schema: Schema, pattern: str) -> dict[str, Any]:
    """The keys that an object's schema names and allows, each with the schema of its value."""
    for keyword in filter(schema.__contains__, _ONLY_IN_JSON):
        raise UnsupportedError(f"this model's calls cannot be held to an object's {keyword}")
    required = schema.get("required", ())
    members = {key: value_schema(schema, key) for key in (*schema.get("properties", ()), *required)}
    for key in members:
        if not re.fullmatch(pattern, key):
            raise UnsupportedError(f"this model's calls cannot have the key {key[:100]!r}")
    return {key: value for key, value in members.items() if value is not False or key in required}


def _either(options: Iterable[str]) -> str:
    if not (body := " | ".join(options)):
        raise InvalidRequestError("no value fits a part of a tool's schema")
    return body


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _id_ranges(ids: Sequence[int]) -> str:
    known = set(ids)
    starts, ends = ([each for each in ids if each + step not in known] for step in (-1, 1))
    return ",".join(f"{start}-{end}" for start, end in zip(starts, ends, strict=True))

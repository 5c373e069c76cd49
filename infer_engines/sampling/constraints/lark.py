"""Each kind of constraint as a grammar in llguidance's Lark."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from infer_engines.errors import InvalidRequestError, UnsupportedError

_MAX_DEPTH = 50  # of a schema. llguidance reads JSON of up to 128 levels
_MAX_GBNF_CHARACTERS = 16_000  # the time of its conversion grows faster than its length
# Or where the text is fixed, only its usual tokens would be allowed, and not all that spell it.
_EVERY_SPELLING = '%llguidance {"no_forcing": true}'
# With free white space, a small model may write nothing else.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OPTIONS = "x-guidance"
_LAX_OPTIONS = ("lenient", "coerce_one_of")
_INLINE_SCHEMA = re.compile(r"%json\s*(?=\{)")

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_LIST_OF_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_VALUES = {
    *("type", "const", "enum", "$ref", "$id", "$anchor", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
# None of these rules a value out. With an older draft in `$schema`, llguidance would pass over the newer keywords.
_ANNOTATIONS = {
    *("$schema", "$comment", "id", "title", "description", "default", "example", "examples", "deprecated"),
    *("readOnly", "writeOnly", "contentMediaType", "contentEncoding", "discriminator", "nullable"),
}


def of_json_schema(schema: Mapping[str, Any]) -> str:
    options = _ONE_LINE | _options(schema)
    return f"start: %json {json.dumps({**_enforceable(schema), _OPTIONS: options})}\n{_EVERY_SPELLING}"


def of_regex(regex: str) -> str:
    from llguidance import regex_to_lark

    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise InvalidRequestError("regex ends in a backslash that escapes nothing")
    return f"start: /{regex_to_lark(regex, 'd')}/\n{_EVERY_SPELLING}"


def of_choice(choices: Sequence[str]) -> str:
    """As one terminal, since a rule has room for few alternatives."""
    alternatives = " | ".join(json.dumps(choice, ensure_ascii=False).replace("\x7f", "\\u007f") for choice in choices)
    return f"start: CHOICE\nCHOICE: {alternatives}\n{_EVERY_SPELLING}"


def of_grammar(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if re.search(r"^[ \t]*root\s*::=", grammar, re.MULTILINE):
        if len(grammar) > _MAX_GBNF_CHARACTERS:
            raise InvalidRequestError(f"a grammar in GBNF has at most {_MAX_GBNF_CHARACTERS} characters: use Lark")
        try:
            grammar = gbnf_to_lark(grammar)
        except Exception as error:  # it raises no narrower kind
            raise InvalidRequestError(f"grammar is not valid GBNF: {str(error)[:500]}") from None
    return f"{_with_enforceable_schemas(grammar)}\n{_EVERY_SPELLING}"


def _with_enforceable_schemas(grammar: str) -> str:
    parts, done = [], 0
    while found := _INLINE_SCHEMA.search(grammar, done):
        try:
            schema, end = json.JSONDecoder().raw_decode(grammar, found.end())
        except (ValueError, RecursionError):  # llguidance says what is wrong with it
            break
        options = {_OPTIONS: _options(schema)} if _OPTIONS in schema else {}
        parts += [grammar[done : found.end()], json.dumps(_enforceable(schema) | options)]
        done = end
    return "".join([*parts, grammar[done:]])


def _options(schema: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(options := schema.get(_OPTIONS, {}), dict):
        raise InvalidRequestError(f"the schema's {_OPTIONS} must be an object")
    for name in filter(options.get, _LAX_OPTIONS):
        raise UnsupportedError(f"the schema's {_OPTIONS} sets {name}, with which an answer could break the schema")
    return options


def _enforceable(schema: Any, place: str = "#", depth: int = 0) -> Any:
    """Without its annotations. llguidance would take any keyword that it does not know for one."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, Mapping):
        raise InvalidRequestError(f"the schema at {place} must be an object, not {reprlib.repr(schema)}")
    if depth > _MAX_DEPTH:
        raise InvalidRequestError(f"the schema is nested more than {_MAX_DEPTH} levels deep")
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        inner = f"{place}/{keyword}"
        if keyword in _LIST_OF_SCHEMAS and isinstance(value, list):
            kept[keyword] = [_enforceable(each, f"{inner}/{at}", depth + 1) for at, each in enumerate(value)]
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: _enforceable(each, f"{inner}/{name}", depth + 1) for name, each in value.items()}
        elif keyword in _ONE_SCHEMA:
            kept[keyword] = _enforceable(value, inner, depth + 1)
        elif keyword in _LIST_OF_SCHEMAS | _NAMED_SCHEMAS:
            raise InvalidRequestError(f"the schema at {inner} cannot be {reprlib.repr(value)}")
        elif keyword in _VALUES:
            kept[keyword] = value
        elif not (keyword in _ANNOTATIONS or keyword.startswith("x-") or (keyword, value) == ("uniqueItems", False)):
            raise UnsupportedError(f"the schema's keyword {reprlib.repr(keyword)} at {place} cannot be enforced")
    if not str(reference := kept.get("$ref", "#")).startswith("#"):
        raise UnsupportedError(f"the schema's $ref {reprlib.repr(reference)} is never fetched: put it in $defs")
    fewest, required = kept.get("minProperties"), kept.get("required")
    if isinstance(fewest, int | float) and fewest > max(len(required) if isinstance(required, list) else 0, 1):
        raise UnsupportedError(f"the schema's minProperties at {place} cannot be enforced, since keys might repeat")
    return kept

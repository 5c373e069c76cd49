"""Reads a tool's JSON schema as plain alternatives, for the syntaxes that do not write arguments as JSON."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from infer_engines.errors import InvalidRequestError, UnsupportedError

Schema = Mapping[str, Any]

FROM_ONE_OF = "x-from-oneOf"  # marks an alternative that a value may fit only if it fits no other

_RESOLVED = ("$ref", "allOf", "anyOf", "oneOf", "const", "$defs", "definitions")
_MAX_STEPS = 50_000  # unions inside an `allOf` multiply
_MAX_DEPTH = 50


class ArgumentSchema:
    def __init__(self, root: Schema) -> None:
        self.root = root
        self._steps = 0

    def objects(self) -> list[Schema]:
        """The alternatives for the arguments as a whole."""
        return self.alternatives({**self.root, "type": "object"})

    def alternatives(self, schema: Any, followed: tuple[str, ...] = (), depth: int = 0) -> list[Schema]:
        """The schemas that a value may fit, with references and unions resolved. Each has at most one type."""
        if not isinstance(schema, Mapping):
            return [] if schema is False else [{}]
        self._spend(1 + len(schema) // 10, depth)
        own = {key: value for key, value in schema.items() if key not in _RESOLVED}
        found: list[Schema] = [own]
        if isinstance(kinds := own.get("type"), list):
            found = [own | {"type": kind} for kind in kinds]
        unions = [[each] for each in schema.get("allOf", ())]  # a value fits a member of each
        unions += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        self._spend(sum(map(len, unions)))
        parts = [
            [plain for each in union for plain in self.alternatives(each, followed, depth + 1)] for union in unions
        ]
        if "const" in schema:
            parts.append([{"enum": [schema["const"]]}])
        if len(schema.get("oneOf", ())) > 1:
            parts.append([{FROM_ONE_OF: True}])
        if isinstance(reference := schema.get("$ref"), str):
            referred = reference not in followed and self._referred(reference)
            parts.append(self.alternatives(referred, (*followed, reference), depth + 1))
        for part in parts:
            found = [both for one in found for other in part if (both := self._both(one, other)) is not None]
        return found

    def _spend(self, steps: int, depth: int = 0) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or depth > _MAX_DEPTH:
            raise InvalidRequestError("a tool's schema is too large to constrain calls to")

    def _referred(self, reference: str) -> Any:
        start, *keys = reference.split("/")
        schema: Any = self.root if start == "#" else None
        for key in keys:
            if isinstance(schema, list):
                schema = {str(at): each for at, each in enumerate(schema)}
            schema = schema.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
        if schema is None:
            raise UnsupportedError(f"the $ref {reprlib.repr(reference)} is no path in the tool's schema")
        return schema

    def _both(self, one: Schema, other: Schema) -> Schema | None:
        """None if their types or constants rule each other out."""
        keys = [*one.get("properties", ()), *other.get("properties", ())]
        both = {**one, **other}
        comparisons = len(one.get("enum", ())) * len(other.get("enum", ()))
        self._spend(1 + len(keys) + (len(both) + len(both.get("required", ())) + comparisons) // 10)
        if keys:
            both["properties"] = {key: _all_of(value_schema(one, key), value_schema(other, key)) for key in keys}
        for key in one:
            if key == "properties" or key not in other or one[key] == other[key]:
                continue
            if key == "type":
                if {one[key], other[key]} != {"integer", "number"}:
                    return None
                both[key] = "integer"
            elif key == "enum":
                both[key] = [value for value in one[key] if value in other[key]]
            elif key == "required":
                both[key] = [*dict.fromkeys([*one[key], *other[key]])]
            elif key in ("items", "additionalProperties"):
                both[key] = _all_of(one[key], other[key])
            else:  # such as two bounds, which are left to llguidance
                both["allOf"] = [*both.get("allOf", ()), {key: one[key]}]
        return None if both.get("enum") == [] else both


def value_schema(schema: Schema, key: str) -> Any:
    """What an object's schema asks of the value under `key`."""
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))


def _all_of(one: Any, other: Any) -> Any:
    if one is False or other is False:
        return False
    return other if one is True else one if other is True else {"allOf": [one, other]}

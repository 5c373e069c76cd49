"""Checks a client's JSON schema, and a value against it, without holding up other clients or fetching anything."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jsonschema
import referencing.exceptions
import regex

from infer_engines.errors import InvalidRequestError

_CPU_SECONDS = 0.5
_MAX_UNROLLED = 20_000
_PATTERN_PIECE = regex.compile(r"\{(?P<least>[0-9]+)(?:,[0-9]*)?\}|\[(?:\\.|[^\]\\])*+\]?|\\.|\S", regex.DOTALL)
_Validator = jsonschema.Draft202012Validator


def check_schema(what: str, schema: Mapping[str, Any]) -> None:
    try:
        _Validator.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        raise InvalidRequestError(
            f"{what} are not a JSON schema: at {error.json_path}, {error.message}"[:500]
        ) from None
    except RecursionError:
        raise InvalidRequestError(f"{what} are nested too deeply") from None


def fault_in(value: object, schema: Mapping[str, Any]) -> str | None:
    deadline = time.thread_time() + _CPU_SECONDS

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            if time.thread_time() > deadline:
                raise TimeoutError("it takes too long")
            return check(*arguments)

        return run

    checks = {name: timed(check) for name, check in (_Validator.VALIDATORS | {"pattern": _pattern}).items()}
    schema = json.loads(json.dumps(schema), object_hook=_without_dialect)
    # With an empty registry, a reference to a URL is not fetched.
    validator = jsonschema.validators.extend(_Validator, checks)(schema, registry=referencing.Registry())
    try:
        error = next(validator.iter_errors(value), None)
    except (TimeoutError, RecursionError, regex.error, referencing.exceptions.Unresolvable) as failure:
        return f"the schema cannot be checked: {failure}"
    return None if error is None else f"at {error.json_path}, {error.message}"


def _pattern(validator: object, pattern: str, value: object, schema: object) -> Iterator[Exception]:
    """Python's own `re` cannot be stopped."""
    if not isinstance(value, str):
        return
    if _unrolls_too_far(pattern):
        raise TimeoutError(f"the pattern {pattern[:100]!r} is too large")
    if not regex.search(pattern, value, timeout=_CPU_SECONDS):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _unrolls_too_far(pattern: str) -> bool:
    """`regex` compiles `a{9}` to nine copies, with no limit on time or memory, and nested counts multiply."""
    size, last, groups = 0, 0, []  # `last` is the size of what a count would repeat
    for piece in _PATTERN_PIECE.finditer(pattern):
        if piece["least"] or piece[0] == "+":
            added = last * int((piece["least"] or "1").lstrip("0")[:9] or 0)
            size, last = size + added, last + added
        elif piece[0] == "(":
            groups.append(size)
        elif piece[0] == ")" and groups:
            last = size - groups.pop()
        else:
            size, last = size + 1, 1
        if size > _MAX_UNROLLED:
            return True
    return False


def _without_dialect(schema: dict[str, Any]) -> dict[str, Any]:
    """jsonschema would change to that dialect's own validator, which has no time limit."""
    return {key: value for key, value in schema.items() if not (key == "$schema" and isinstance(value, str))}

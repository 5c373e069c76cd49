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
    if isinstance(value, str) and not regex.search(pattern, value, timeout=_CPU_SECONDS):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _without_dialect(schema: dict[str, Any]) -> dict[str, Any]:
    """jsonschema would change to that dialect's own validator, which has no time limit."""
    return {key: value for key, value in schema.items() if not (key == "$schema" and isinstance(value, str))}

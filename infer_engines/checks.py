"""Checks of single arguments. Each returns the value as a plain Python one, or raises naming the argument."""

import math
import operator
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from infer_engines.errors import InvalidRequestError


def refusal(name: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if not (_is(value, Integral) and low <= value <= high):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise refusal(name, f"an integer {bounds}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, open_low: bool = False) -> float:
    if not (_is(value, Real) and low <= value <= high) or (open_low and value == low):  # NaN fails every comparison
        raise refusal(name, f"a number in {'(' if open_low else '['}{low:g}, {high:g}]", value)
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refusal(name, "True or False", value)
    return value


def label(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise refusal(name, "a string that is not empty", value)
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(name, f"one of {', '.join(choices)}", value)
    return value


def many(name: str, values: object) -> Iterable[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise refusal(name, "a list (put a single one in brackets)", values)
    return values


def sized(name: str, values: Any, limit: int) -> list[Any]:
    """A list, tuple, set, array or tensor of at most `limit` items."""
    if (
        isinstance(values, str | bytes | Mapping)
        or not isinstance(values, Collection)
        or getattr(values, "ndim", 1) != 1
    ):
        raise refusal(name, "a flat list", values)
    if len(values) > limit:
        raise InvalidRequestError(f"{name} has {len(values)} items, and the limit is {limit}")
    return list(values.tolist() if hasattr(values, "tolist") else values)


def token_ids(name: str, values: Any, limit: int) -> tuple[int, ...]:
    items = sized(name, values, limit)
    try:
        if any(isinstance(item, bool) for item in items):
            raise TypeError
        return tuple(map(operator.index, items))
    except TypeError:
        raise refusal(name, "a flat list of integers", values) from None


def in_vocabulary(name: str, ids: Collection[int], vocab_size: int) -> None:
    for token_id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(f"{name} has id {token_id}, outside the model's vocabulary of {vocab_size}")


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)

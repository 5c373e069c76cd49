"""Copies of a model's functions that find kernels among their globals, so that the trainer's code is not touched."""

import functools
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any


def rebind(function: Any, names: Mapping[str, object], closure: tuple[CellType, ...] | None = None) -> Any:
    """The same code, in which these globals have other values."""
    scope = function.__globals__ | names if names else function.__globals__
    clone = FunctionType(function.__code__, scope, None, function.__defaults__, closure or function.__closure__)
    clone.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(clone, function)

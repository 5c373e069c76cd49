"""Compares a callable with its released signature, which is written as the text between a `def`'s parentheses."""

import dataclasses
import inspect
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function):
    """Without annotations or `self`, and with the value that a dataclass's `default_factory` makes."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory) and field.init}
    return [
        parameter.replace(annotation=Parameter.empty, default=made.get(name, parameter.default))
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]


def assert_compatible(function, released):
    """The only change allowed is a new optional parameter that moves no positional one."""
    old, new = parameters_of(eval(f"lambda {released}: None")), parameters_of(function)
    names = {parameter.name for parameter in old}
    assert [str(parameter) for parameter in new if parameter.name in names] == [*map(str, old)]
    assert [parameter.kind for parameter in new if parameter.name in names] == [parameter.kind for parameter in old]
    for position, parameter in enumerate(new):
        if parameter.name not in names and parameter.kind not in VARIADIC:
            assert parameter.default is not Parameter.empty, f"{parameter.name} is new and required"
            later = [other for other in new[position:] if other.name in names]
            moved = [other.name for other in later if other.kind in (*POSITIONAL, Parameter.VAR_POSITIONAL)]
            assert not moved, f"{parameter.name} moves {moved}"


def assert_has(value, names):
    """`names` are attributes or keys, with spaces between them."""
    has = value.__contains__ if isinstance(value, dict | set) else lambda name: hasattr(value, name)
    assert [name for name in names.split() if not has(name)] == []

"""Arguments that ms-swift has and we cannot honour."""

from collections.abc import Mapping
from typing import Any

from infer_engines.errors import UnsupportedError


def refusal(what: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"swiftlite.compat does not support {what}: {reason}")


def refuse_if_set(values: Mapping[str, Any], reasons: Mapping[str, str]) -> None:
    """None and an empty list or dict ask for nothing."""
    for name, reason in reasons.items():
        value = values.get(name)
        if value is not None and not (isinstance(value, list | tuple | dict) and not value):
            raise refusal(name, reason)


def without(values: Mapping[str, Any], reasons: Mapping[str, str]) -> dict[str, Any]:
    refuse_if_set(values, reasons)
    return {name: value for name, value in values.items() if name not in reasons}

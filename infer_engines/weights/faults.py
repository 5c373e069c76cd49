"""Collects what is wrong with a source, so that one error can name it all."""

from collections import defaultdict

from infer_engines.errors import WeightSyncError

_NAMES_SHOWN = 8


class Faults:
    def __init__(self) -> None:
        self.names: defaultdict[str, list[str]] = defaultdict(list)  # by fault

    def __bool__(self) -> bool:
        return bool(self.names)

    def add(self, fault: str, *names: str) -> None:
        if names:
            self.names[fault] += names

    def raise_if_any(self, subject: str) -> None:
        if self.names:
            lines = [f"  {len(names)} {fault}: {abridged(names)}" for fault, names in self.names.items()]
            raise WeightSyncError("\n".join([f"{subject} was refused for these tensors:", *lines]))


def abridged(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")

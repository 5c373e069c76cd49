"""What the tests of weight transfers look at, and how they make one machine stand for several."""

import contextlib
import os
from pathlib import Path

from infer_engines.weights.transfer import sender


def shared_memories(pid="self"):
    """The names of those of our shared memories that the process has open or mapped."""
    places = Path(f"/proc/{pid}/maps").read_text().split()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            places += os.readlink(descriptor).split()  # noqa: PTH115
    return {place for place in places if place.startswith("/memfd:swiftlite-")}


def as_if_afar(monkeypatch):
    """Receivers then fail to find the memory that this process offers, as they do on another machine."""

    class Elsewhere(sender.SharedMemory):
        def __init__(self, slot_bytes):
            super().__init__(slot_bytes)
            self.handle = type(self.handle)(self.handle.pid, self.handle.descriptor, "another machine's")

    monkeypatch.setattr(sender, "SharedMemory", Elsewhere)


def interrupted(model, action, before="model.norm.weight"):
    """The model's weights, with a call of `action` once most of them have been read."""
    for name, tensor in model.state_dict().items():
        if name == before:
            action()
        yield name, tensor

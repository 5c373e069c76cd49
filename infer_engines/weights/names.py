"""Brings a stream of tensors under the engine's names, and collects the names at fault."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from infer_engines.errors import WeightSyncError
from infer_engines.lora import Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.sharding import why_unreadable

_NAMES_SHOWN = 8


class Faults:
    """What is wrong with a source, so that one error can name it all."""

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


def translate(
    weights: Iterable[Weight],
    layout: Layout,
    faults: Faults,
    merge: Callable[[Weight], Weight] = Weight.merged,
    *,
    saved: bool,
) -> Iterator[Weight]:
    """A name that the engine does not know passes unchanged. Those of a `saved` checkpoint are always converted."""
    waiting: dict[str, dict[str, Tensor]] = {}
    for weight in weights:
        name = layout.own_name(weight.name)
        fits = not saved and name in layout.specs and layout.specs[name].shape == weight.tensor.shape
        target, piece = (name, None) if fits else layout.conversions.locate(name)
        if target is None or piece is None:
            yield replace(weight, name=target or name)
        elif piece not in layout.conversions.pieces.get(target, ()):
            faults.add("unknown to the engine", name)
        elif piece in waiting.get(target, ()):
            faults.add("given twice", name)
        elif reason := why_unreadable(weight.tensor):
            faults.add(reason, name)
        else:
            # A copy, because an iterator may use its buffer again for the next tensor.
            waiting.setdefault(target, {})[piece] = merge(weight).tensor.clone()
            if len(waiting[target]) == len(layout.conversions.pieces[target]):
                yield from _converted(layout, target, waiting.pop(target), faults)
    for target, pieces in waiting.items():
        absent = sorted(layout.conversions.pieces[target] - pieces.keys())
        faults.add("missing, though the rest of the fused tensor is there", *absent)


def _converted(layout: Layout, target: str, pieces: dict[str, Tensor], faults: Faults) -> list[Weight]:
    try:
        return [Weight(name, tensor) for name, tensor in layout.conversions.convert(target, pieces).items()]
    except (RuntimeError, ValueError) as error:
        faults.add(f"whose pieces do not fit together ({error})", target)
        return []

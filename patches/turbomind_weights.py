"""The weights that TurboMind is built from, in host memory. From 0.14 the native model cannot give them back."""

import os
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

Tensors = dict[str, Any]  # by their names after the loader's mappings


class MemoryCheckpoint:
    """LMDeploy's `Checkpoint` interface over a dict, which it leaves whole."""

    def __init__(self, tensors: Tensors) -> None:
        self.read: set[str] = set()
        self._tensors = dict(tensors)

    def get(self, key: str, index: int | None = None) -> Any:
        tensor = self._tensors[key]
        self.read.add(key)
        return (tensor if index is None else tensor[index]).cuda()

    def pop(self, key: str, index: int | None = None) -> Any:
        tensor = self.get(key, index)
        del self._tensors[key]
        return tensor

    def has(self, key: str) -> bool:
        return key in self._tensors

    def keys(self) -> Iterator[str]:
        return iter(self._tensors)

    def close(self) -> None:
        self._tensors = {}


class _MappedFiles:
    """A tensor that is mapped from a file outlives the file's removal, but changes if the file is written over."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptors = []
        for path in Path(folder).glob("*.safetensors"):
            self._descriptors.append(descriptor := os.open(path, os.O_RDONLY))
            weakref.finalize(self, os.close, descriptor)
        self._at_first = self._stamps()

    def check_unchanged(self) -> None:
        if self._stamps() != self._at_first:
            raise RuntimeError(
                f"the checkpoint in {self._folder} has been written over since TurboMind loaded it, so its weights "
                "are no longer there: send a complete update first"
            )

    def _stamps(self) -> list[tuple[int, int]]:
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(os.fstat, self._descriptors)]


class HostWeights:
    """Those of a checkpoint stay mapped from its files, and take no memory until they are needed again."""

    def __init__(self) -> None:
        self.needed: set[str] = set()  # what the loader read in the last build
        self._tensors: Tensors = {}
        self._shapes: dict[str, tuple[int, ...]] = {}  # also of tensors that a sleep has discarded
        self._files: _MappedFiles | None = None

    def map_from(self, folder: str, tensors: Tensors) -> None:
        self.replace(tensors)
        self._files = _MappedFiles(folder)

    def replace(self, tensors: Tensors) -> None:
        """With a whole model's."""
        self.keep(tensors)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.needed &= tensors.keys()

    def keep(self, tensors: Tensors) -> None:
        """Any of the same model's, or none."""
        self._tensors, self._files = tensors, None

    def in_memory(self, but: Collection[str] = ()) -> Tensors:
        kept = {name: tensor for name, tensor in self._tensors.items() if name not in but}
        if self._files is not None:
            self._files.check_unchanged()  # reading a file that was cut short would end the process
            kept = {name: tensor.clone() for name, tensor in kept.items()}
            self._files.check_unchanged()
        return kept

    def are_enough(self, tensors: Tensors) -> bool:
        return bool(tensors) and self.needed <= tensors.keys()

    def check_complete(self, update: Tensors) -> None:
        if missing := self.needed - update.keys():
            raise ValueError(f"the update left out {_some(missing)}: name the tensors as the checkpoint does")
        self._check_shapes(update, self.needed)

    def check_partial(self, update: Tensors) -> None:
        if unknown := update.keys() - self._shapes.keys():
            raise ValueError(f"TurboMind was not loaded with {_some(unknown)}: send a complete update first")
        self._check_shapes(update, update.keys())

    def _check_shapes(self, update: Tensors, names: Collection[str]) -> None:
        for name in sorted(names):
            if (shape := tuple(update[name].shape)) != self._shapes[name]:
                raise ValueError(f"{name} has the shape {shape} in the update, and {self._shapes[name]} in the model")


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

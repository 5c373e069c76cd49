"""Between a checkpoint's names and layouts and the runtime's, by transformers' own conversion mapping."""

import copy
import re
from collections import defaultdict
from functools import cached_property
from typing import Any

from torch import Tensor

from infer_engines.weights.modules import slots


class Conversions:
    """A tensor is either just renamed, or is a piece of one that is converted, as an expert is of a fused layer."""

    def __init__(self, skeleton: Any) -> None:
        self._model = copy.copy(skeleton)
        self._model._weight_conversions = None  # those that one checkpoint happened to need  # noqa: SLF001
        self._tensors = {slot.name: slot.tensor for slot in slots(skeleton)}
        self._prefix = f"{skeleton.base_model_prefix}."
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        try:
            from transformers.conversion_mapping import get_model_conversion_mapping
        except ImportError:  # before version 5, a checkpoint's layout is the runtime's
            return
        for transform in get_model_conversion_mapping(self._model):
            (self._converters if hasattr(transform, "operations") else self._renamings).append(transform)

    def locate(self, name: str) -> tuple[str | None, str | None]:
        """The runtime name that this tensor ends up in, and its name as a piece if it has to be converted."""
        target, piece = self._renamed(name), None
        if match := self._match(target):
            target, piece = match[1], target
        for candidate in (target, self._prefix + target, target.removeprefix(self._prefix)):
            if candidate in self._tensors:
                return candidate, piece and piece.removeprefix(self._prefix)
        return None, None

    @cached_property
    def pieces(self) -> dict[str, set[str]]:
        """For each converted tensor, all of its pieces."""
        from transformers.core_model_loading import revert_weight_conversion

        found = defaultdict(set)
        for name in revert_weight_conversion(self._model, dict(self._tensors)):
            target, piece = self.locate(name)
            if target and piece:
                found[target].add(piece)
        return dict(found)

    def convert(self, target: str, pieces: dict[str, Tensor]) -> dict[str, Tensor]:
        """Empties `pieces`, so that they are freed as the conversion goes."""
        converter = None
        for piece in sorted(pieces, key=natural_order):
            match = self._match(self._prefix + piece) or self._match(piece)
            assert match is not None
            converter = converter or copy.deepcopy(match[0])
            converter.add_tensor(target, piece, match[2], pieces.pop(piece))
        assert converter is not None
        converted = converter.convert(target, model=self._model, config=self._model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}

    def as_saved(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The way back, for a loader that reads checkpoints. Tensors that are converted together must come together."""
        if not self._renamings and not self._converters:
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._as_published, tensors))

    @cached_property
    def _as_published(self) -> Any:
        """transformers would leave out CLIP's and SigLIP's `vision_model.`, which every other loader expects."""
        from transformers.conversion_mapping import get_model_conversion_mapping

        model, mapping = copy.copy(self._model), get_model_conversion_mapping(self._model, add_legacy=False)
        model._weight_conversions = [  # noqa: SLF001
            transform
            for transform in mapping
            if getattr(transform, "prefix_to_remove", "vision_model") == "vision_model"
        ]
        return model

    def _renamed(self, name: str) -> str:
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    def _match(self, name: str) -> tuple[Any, str, str] | None:
        """The converter that takes this name, the name that it gives, and the pattern that matched."""
        for converter in self._converters:
            target, pattern = converter.rename_source_key(name)
            if pattern is not None:
                return converter, target, pattern
        return None


def natural_order(name: str) -> list[tuple[int, str]]:
    """Puts expert 2 before expert 10, and keeps a layer's tensors together."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]

"""The tensors that an engine holds, under the names that transformers gives them at run time."""

import copy
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch

from infer_engines.weights.conversion import Conversions
from infer_engines.weights.modules import WRAPPER_NAMES, main_dtype, slots
from infer_engines.weights.text_only import text_paths

# Older checkpoints store these, and models now compute them.
_ONCE_STORED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


@dataclass(frozen=True)
class WeightSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    owner: str  # the first of the names that are tied to this tensor


class Layout:
    def __init__(self, skeleton: Any) -> None:
        """`skeleton` is the engine's model in transformers, with its tensors on the meta device."""
        self.skeleton = skeleton
        owners: dict[int, str] = {}
        self.specs = {
            name: WeightSpec(tuple(tensor.shape), tensor.dtype, owner=owners.setdefault(id(tensor), name))
            for name, tensor, *_ in slots(skeleton)
        }
        self._buffers = {name for name, _ in skeleton.named_buffers()}
        self._ignored = [*_ONCE_STORED, *(getattr(skeleton, "_keys_to_ignore_on_load_unexpected", None) or ())]
        self.tied_owners = _tied_owners(self.specs)

    def with_specs(self, specs: dict[str, WeightSpec]) -> Self:
        """For an engine elsewhere, whose dtypes and ties need not be those that its config gives."""
        if specs == self.specs:
            return self
        layout = copy.copy(self)
        layout.specs, layout.tied_owners = specs, _tied_owners(specs)
        return layout

    @cached_property
    def conversions(self) -> Conversions:
        return Conversions(self.skeleton)

    def dtype_of(self, name: str) -> torch.dtype:
        """Also of a name that has yet to be converted, such as one expert's."""
        return self.specs[name].dtype if name in self.specs else self._main_dtype

    @cached_property
    def _main_dtype(self) -> torch.dtype:
        return main_dtype(self.skeleton)

    def own_name(self, name: str) -> str:
        """A source may name a tensor with the trainer's wrappers, or as the text-only model does."""
        if name in self.specs:
            return name
        name = ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)
        while name not in self.specs and name.startswith("module."):
            name = name.removeprefix("module.")
        path, _, leaf = name.rpartition(".")
        return f"{self._text_paths[path]}.{leaf}" if name not in self.specs and path in self._text_paths else name

    @property
    def has_text_model(self) -> bool:
        """Whether the model has its language model inside a multimodal one."""
        return bool(self._text_paths)

    @cached_property
    def _text_paths(self) -> dict[str, str]:
        return text_paths(self.skeleton)

    def spec_for_lora(self, name: str) -> WeightSpec | None:
        """That of a LoRA's target. `lora_bias` also gives a bias to a layer that has none."""
        path, _, leaf = name.rpartition(".")
        if name in self.specs or leaf != "bias" or (weight := self.specs.get(f"{path}.weight")) is None:
            return self.specs.get(name)
        return WeightSpec(weight.shape[:1], weight.dtype, name)

    def is_unneeded(self, name: str) -> bool:
        """Computed from the config, or one that transformers too leaves in the checkpoint."""
        if name in self.specs:
            return False
        return name in self._buffers or any(re.search(pattern, name) for pattern in self._ignored)


def _tied_owners(specs: dict[str, WeightSpec]) -> set[str]:
    return {spec.owner for name, spec in specs.items() if spec.owner != name}

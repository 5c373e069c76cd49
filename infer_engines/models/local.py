"""The weights that an in-process backend runs on: its own, or a trainer's."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.errors import EngineError, WeightSyncError
from infer_engines.lora import LoraUpdate, Weight
from infer_engines.models import pinned
from infer_engines.weights import forwards, rotary
from infer_engines.weights.layout import Layout
from infer_engines.weights.merging import Merger, keep_apart
from infer_engines.weights.modules import base_layer, main_dtype, peel, slots, unwrap
from infer_engines.weights.sharding import is_sharded, why_unreadable
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.grouping import changed_blocks
from infer_engines.weights.transfer.writer import WeightWriter, write_all
from infer_engines.weights.trees import install_, mirror, skeleton_of, with_tensors
from infer_engines.weights.validation import checked_copy, same_memory


class LocalModel:
    def __init__(self, module: Any, device: torch.device, dtype: torch.dtype, *, shared: bool) -> None:
        self.device = device
        self.dtype = dtype
        self.shared = shared
        self._merged: set[str] = set()
        self._lora: LoraUpdate | None = None
        self._compared: list[Callable[..., Any]] = []  # they are bound to the shared module
        self._module = module
        self._has_pinned = False
        self._layout: Layout | None = None
        self._embedding_shape = self._current_embedding_shape() if shared else None
        if module is not None and not shared:  # a quantised checkpoint, which runs with PEFT's layers in it
            self._merged = {slot.name for slot in slots(module) if slot.lora_layers}

    @classmethod
    def copy_of(
        cls,
        source: Source,
        device: torch.device,
        dtype: torch.dtype,
        merge_lora: bool | None,
        *,
        deterministic: bool = False,
    ) -> "LocalModel":
        model = cls(None, device, dtype, shared=False)
        model._copy_from(source, merge_lora, deterministic=deterministic)
        return model

    @property
    def shared_module(self) -> nn.Module | None:
        return self._module if self.shared else None

    @property
    def quantised(self) -> bool:
        return bool(getattr(self._module, "is_quantized", False))

    @property
    def is_on_device(self) -> bool:
        return bool(self._module.device == self.device)

    def view(self, *, base_only: bool = False) -> Any:
        """A module over the current weights that its caller may reconfigure. Take a new one after each update."""
        if self.shared:
            devices.synchronize(self.device)  # the trainer may have stepped on another stream
            if reason := why_unshareable(self._module, self.device, self.dtype):
                raise EngineError(f"the module that this engine shares has changed, and {reason}: load a new engine")
            if self._current_embedding_shape() != self._embedding_shape:
                raise EngineError("the module that this engine shares has a new vocabulary size: load a new engine")
            if base_only and any(layer.merged for slot in slots(self._module) for layer in slot.lora_layers):
                raise EngineError("the module that this engine shares has an adapter merged in: call unmerge_adapter()")
            self._check_forwards()
        return mirror(self._module, base_layer if base_only else unwrap)

    def hooks(self) -> list[forwards.Hook]:
        return forwards.hooks_of(self._module)

    def keep_hooks(self, hooks: Collection[forwards.Hook]) -> None:
        if self.shared:
            self._make_private()
        forwards.keep_hooks_(self._module, hooks)

    def frequencies(self) -> rotary.Frequencies:
        return rotary.frequencies_of(self._module)

    def set_frequencies(self, frequencies: rotary.Frequencies) -> None:
        if self.shared:
            self._make_private()
        rotary.set_frequencies_(self._module, frequencies)

    def layout(self) -> Layout:
        if (layout := self._layout) is None:
            layout = Layout(skeleton_of(self._module, self.dtype))
            self._layout = None if self.shared else layout  # a trainer may change its module at any time
        return layout

    def base_tensor(self, name: str) -> Tensor:
        return next(slot.tensor for slot in slots(self._module, trained_copies=False) if slot.name == name)

    def take_merged(self) -> set[str]:
        merged, self._merged = self._merged, set()
        return merged

    def take_lora(self) -> LoraUpdate | None:
        lora, self._lora = self._lora, None
        return lora

    def shared_tensors(self) -> dict[str, Tensor]:
        """Those of the trainer's that the engine computes with as they are."""
        return {slot.name: slot.tensor for slot in slots(self._module) if not slot.lora_layers} if self.shared else {}

    def parameter_ids(self) -> set[int]:
        return {*map(id, self._module.parameters())}

    def untie(self, name: str, tied: Tensor) -> Tensor:
        self._layout = None
        return install_(self._module, name, torch.empty_like(tied))

    def writable_tensors(self) -> dict[str, Tensor]:
        if self.shared:
            self._make_private()
        elif self.quantised:
            raise WeightSyncError("an engine on a quantised checkpoint cannot take new weights")
        self.restore(allocate=True)
        return {slot.name: slot.tensor for slot in slots(self._module)}

    def offload(self, *, discard: bool) -> None:
        if not self.shared and not self._is_discarded():
            if discard:
                self._move(lambda tensor: tensor.to("meta"))
                self._release_pinned()
            elif devices.is_cuda(self.device) and self.is_on_device and not self.quantised:
                self._has_pinned = True
                self._move(pinned.PinnedSlabs({slot.tensor for slot in slots(self._module)}).copy)
            else:
                self._move(lambda tensor: tensor.to("cpu"))
        devices.empty_cache(self.device)

    def restore(self, *, allocate: bool = False) -> None:
        """Undo `offload`. Discarded tensors come back, without values, only with `allocate`."""
        if self._is_discarded():
            if allocate:
                self._move(lambda tensor: torch.empty_like(tensor, device=self.device))
        elif not self.shared and not self.is_on_device:
            self._move(lambda tensor: tensor.to(self.device))

    def close(self) -> None:
        self._module, self._layout, self._compared = None, None, []
        self._release_pinned()
        devices.empty_cache(self.device)

    def _copy_from(self, source: Source, merge_lora: bool | None, *, deterministic: bool = False) -> None:
        """Become a private copy of the source's module. Its LoRA is merged in, or left for `take_lora`."""
        assert source.module is not None
        layout = Layout(skeleton_of(source.module, self.dtype))
        adapter = source.peft_tensors(layout)
        apart, why_merged = keep_apart(adapter, layout, merge_lora, lambda adapter: None, deterministic=deterministic)
        if apart is not None:
            self._lora = LoraUpdate(checked_copy(apart, layout))
            source.leave_out(apart)
        private = with_tensors(layout.skeleton, lambda tensor: torch.empty_like(tensor, device=self.device))
        self._module, self.shared, self._compared = private.to(self.device), False, []
        merger = Merger(layout, why_merged)

        def merged() -> Iterator[Weight]:
            for weight in map(merger.merge, source.as_given()):
                if weight.adapted:
                    self._merged.add(weight.name)
                yield weight

        write_all(LocalWriter(self), changed_blocks(merged(), layout, {}, self._lora.base) if self._lora else merged())
        merger.check_loss()

    def _make_private(self) -> None:
        with Source(self._module) as source:
            self._copy_from(source, merge_lora=True)  # an update that would leave a rounded merge is refused

    def _check_forwards(self) -> None:
        """For a `forward` that is replaced after the load, when the trainer sends no update."""
        overrides = forwards.find_overrides(self._module, None)
        if (functions := [override.function for override in overrides]) != self._compared:
            forwards.refuse(forwards.compare(self._module, overrides) if overrides else [])
            self._compared = functions

    def _move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._module = with_tensors(self._module, convert)

    def _release_pinned(self) -> None:
        if self._has_pinned:
            self._has_pinned = False
            pinned.release_unused()

    def _is_discarded(self) -> bool:
        return bool(self._module.device.type == "meta")

    def _current_embedding_shape(self) -> torch.Size:
        embedding: Any = peel(self._module.get_input_embeddings()).plain
        shape: torch.Size = embedding.weight.shape
        return shape


class LocalWriter(WeightWriter):
    """An engine goes on sharing a trainer's tensors for as long as it is sent those very ones."""

    def __init__(self, model: LocalModel) -> None:
        self._model = model
        self._shared = model.shared_tensors()
        self._targets: dict[str, Tensor] = {}
        self._written: set[Tensor] = set()

    def write(self, weight: Weight) -> None:
        if not self._targets and same_memory(self._shared.get(weight.name), weight.tensor):
            return
        self._targets = self._targets or self._model.writable_tensors()
        target = self._targets[weight.name]
        with devices.inference_mode():  # also permits writing to tensors that were made in that mode
            if target in self._written:
                if torch.equal(target, weight.tensor.to(target)):
                    return
                # Tied here but not in the source, as when LoRA trains the output head alone.
                target = self._model.untie(weight.name, target)
            target.copy_(weight.tensor)
        self._written.add(target)

    def destination(self, blank: Weight) -> Tensor | None:
        self._targets = self._targets or self._model.writable_tensors()
        target = self._targets.get(blank.name)
        if target is None or target in self._written:  # `write` compares a tied tensor with what it has
            return None
        fits = (target.shape, target.dtype) == (blank.tensor.shape, blank.tensor.dtype) and target.is_contiguous()
        return target if fits else None

    def commit(self) -> int:
        devices.synchronize(self._model.device)
        return sum(target.nbytes for target in self._written)


def why_unshareable(module: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    if is_sharded(module):
        return "it is sharded"
    for name, tensor, *_ in slots(module):
        if reason := why_unreadable(tensor):
            return f"{name} is {reason}"
        if tensor.device != device:
            return f"{name} is on {tensor.device} while the engine is on {device}"
    own = main_dtype(unwrap(module))
    return None if own == dtype else f"it is in {own} while the engine is in {dtype}"

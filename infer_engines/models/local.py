"""The weights that an in-process backend runs on: its own, or a trainer's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.backends.base import WeightSpec
from infer_engines.errors import EngineError
from infer_engines.models.mirror import mirror
from infer_engines.weights.modules import slots, why_unreadable, without_adapters


class LocalModel:
    def __init__(self, module: Any, device: torch.device, dtype: torch.dtype, *, shared: bool) -> None:
        self.device = device
        self.dtype = dtype
        self.shared = shared
        self._module = module
        self._embedding_shape = self._current_embedding_shape()

    @classmethod
    def copy_of(cls, module: Any, device: torch.device, dtype: torch.dtype) -> "LocalModel":
        model = cls(module, device, dtype, shared=True)
        model._make_private()
        return model

    def view(self) -> Any:
        """A module over the current weights that its caller may reconfigure. Take a new one after each update."""
        if self.shared:
            devices.synchronize(self.device)  # the trainer may have stepped on another stream
            if reason := why_unshareable(self._module, self.device, self.dtype):
                raise EngineError(f"the module that this engine shares has changed, and {reason}: load a new engine")
            if self._current_embedding_shape() != self._embedding_shape:
                raise EngineError("the module that this engine shares has a new vocabulary size: load a new engine")
        return mirror(self._module)

    def follows(self, module: nn.Module) -> bool:
        return self.shared and module is self._module

    def specs(self) -> dict[str, WeightSpec]:
        owners: dict[int, str] = {}
        specs = {
            name: WeightSpec(tuple(tensor.shape), tensor.dtype, owner=owners.setdefault(id(tensor), name))
            for name, tensor, _ in slots(self._module)
        }
        for name, buffer in self._module.named_buffers():
            specs.setdefault(name, WeightSpec(tuple(buffer.shape), buffer.dtype, owner=name, derived=True))
        return specs

    def write(self, weights: Iterable[tuple[str, Tensor]]) -> int:
        targets = {slot.name: slot for slot in slots(self._module)}
        written: set[int] = set()
        copied = 0
        for name, tensor in weights:
            if self.shared:
                if targets[name].lora is None and _same_memory(targets[name].tensor, tensor):
                    continue
                self._make_private()
                targets = {slot.name: slot for slot in slots(self._module)}
            target = targets[name].tensor
            with torch.inference_mode():  # also permits writing to tensors that were made in that mode
                if id(target) in written:
                    if torch.equal(target, tensor.to(target)):
                        continue
                    # Tied here but not in the source, as when LoRA trains the output head alone.
                    target = _install(self._module, name, torch.empty_like(target))
                target.copy_(tensor)
            written.add(id(target))
            copied += target.nbytes
        devices.synchronize(self.device)
        return copied

    def close(self) -> None:
        self._module = None
        devices.empty_cache(self.device)

    def _make_private(self) -> None:
        """Leave the trainer's tensors for copies of them, with any LoRA folded in."""
        live, private = self._module, mirror(self._module, without_adapters)
        recast = live.dtype != self.dtype  # if not, layers that the model keeps in float32 stay so
        copies: dict[tuple[int, int], Tensor] = {}
        with torch.no_grad():
            for slot in slots(live):
                if (key := (id(slot.tensor), id(slot.lora))) not in copies:
                    dtype = self.dtype if recast and slot.tensor.is_floating_point() else slot.tensor.dtype
                    copies[key] = slot.value().to(self.device, dtype, copy=True)
                copies[key] = _install(private, slot.name, copies[key])
        self._module = private.to(self.device)
        self.shared = False

    def _current_embedding_shape(self) -> torch.Size:
        shape: torch.Size = self._module.get_input_embeddings().weight.shape
        return shape


def why_unshareable(module: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    for name, tensor, _ in slots(module):
        if reason := why_unreadable(tensor):
            return f"{name} is {reason}"
        if tensor.device != device:
            return f"{name} is on {tensor.device} while the engine is on {device}"
    return None if module.dtype == dtype else f"it is in {module.dtype} while the engine is in {dtype}"


def _same_memory(ours: Tensor, theirs: Tensor) -> bool:
    def layout(tensor: Tensor) -> tuple[object, ...]:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.stride()

    return layout(ours) == layout(theirs)


def _install(model: nn.Module, name: str, tensor: Tensor) -> Tensor:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    if leaf in owner._parameters and not isinstance(tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(owner, leaf, tensor)
    return tensor

"""Reads a trainer's module through its wrappers, without changing it."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infer_engines.errors import WeightSyncError

# The child in which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


class Slot(NamedTuple):
    """One stored tensor under its unwrapped name, with the LoRA layer, if any, that adds to it."""

    name: str
    tensor: Tensor
    lora: Any

    def value(self) -> Tensor:
        return self.tensor if self.lora is None else _fold(self.lora, self.tensor)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any number of DDP, compile, checkpointing and PEFT wrappers. LoRA layers stay in it."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    for name in WRAPPER_NAMES:
        if (inner := module._modules.get(name)) is not None:
            return unwrap(inner)
    if _is_peft(module, "peft", "PeftModel"):
        wrapper: Any = module
        if wrapper.active_peft_config.is_prompt_learning:
            raise WeightSyncError("prompt-learning adapters are not supported, only LoRA")
        return unwrap(wrapper.get_base_model())
    return module


def without_adapters(module: nn.Module) -> nn.Module:
    """`unwrap`, and for a layer that PEFT replaced, the plain one that holds its weights."""
    layer: Any = unwrap(module)
    if _is_peft(layer, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        _check_plain_lora(layer)
        return without_adapters(layer.get_base_layer())
    if _is_peft(layer, "peft.utils.other", "ModulesToSaveWrapper"):
        trained = [name for name in layer.active_adapters if name in layer.modules_to_save]
        use_trained = trained and not layer.disable_adapters
        return without_adapters(layer.modules_to_save[trained[0]] if use_trained else layer.original_module)
    if _is_peft(layer, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        raise WeightSyncError(f"PEFT's {type(layer).__name__} is not supported, only plain LoRA")
    plain: nn.Module = layer
    return plain


def slots(module: nn.Module, prefix: str = "") -> Iterator[Slot]:
    """What a plain model's `state_dict` would hold."""
    layer, plain = unwrap(module), without_adapters(module)
    lora = layer if _is_peft(layer, "peft.tuners.lora", "LoraLayer") and _unmerged_adapters(layer) else None
    for name, tensor in (plain._parameters | plain._buffers).items():
        if tensor is not None and name not in plain._non_persistent_buffers_set:
            yield Slot(prefix + name, tensor, lora if name == "weight" else None)
    for name, child in plain._modules.items():
        if child is not None:
            yield from slots(child, f"{prefix}{name}.")


def why_unreadable(tensor: Tensor) -> str | None:
    if hasattr(tensor, "device_mesh") or (hasattr(tensor, "ds_numel") and not tensor.numel()):
        return "sharded: gather it first"
    if tensor.is_meta:
        return "on the meta device, with no values"
    return None


def _is_peft(module: nn.Module, package: str, class_name: str) -> bool:
    # Whoever holds a PEFT layer has imported peft, and nobody else should pay for that import.
    return isinstance(module, getattr(sys.modules.get(package), class_name, ()))


def _check_plain_lora(layer: Any) -> None:
    kind = type(layer)
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in ("Linear", "Embedding"):
        raise WeightSyncError(
            f"{kind.__module__}.{kind.__name__} is not supported, only plain LoRA on unquantised layers"
        )
    if layer.disable_adapters and layer.merged:
        raise WeightSyncError("the adapter is both merged and disabled: call unmerge_adapter() first")
    for name in _unmerged_adapters(layer):
        if name in layer.lora_variant or layer.lora_bias.get(name):
            variant = type(layer.lora_variant[name]).__name__ if name in layer.lora_variant else "lora_bias"
            raise WeightSyncError(f"adapter {name!r} uses {variant}, and only plain LoRA is supported")


def _unmerged_adapters(layer: Any) -> list[str]:
    """The adapters that the layer's forward pass adds to its base."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]


def _fold(layer: Any, base: Tensor) -> Tensor:
    """W + scale * BA in a new float32 tensor. Merging into the trainer's own and back would round it away."""
    with torch.no_grad(), torch.autocast(base.device.type, enabled=False):
        folded = base.to(torch.float32, copy=True)
        for name in _unmerged_adapters(layer):
            if name in layer.lora_embedding_A:
                down, up, transposed = layer.lora_embedding_A[name], layer.lora_embedding_B[name], True
            else:
                down, up, transposed = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.fan_in_fan_out
            left, right = (down.T, up.T) if transposed else (up, down)
            folded.addmm_(left.float(), right.float(), alpha=layer.scaling[name])
    return folded

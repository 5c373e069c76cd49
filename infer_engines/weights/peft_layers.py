"""What we know of the layers that PEFT puts into a model."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from infer_engines.errors import WeightSyncError
from infer_engines.lora import Lora

_DORA = ("DoraLinearVariant", "DoraEmbeddingVariant")
_NOT_MATRICES = ("Conv1d", "Conv2d", "Conv3d", "MultiheadAttention", "LoraParallelLinear")


def is_peft_model(module: nn.Module) -> bool:
    if not _is(module, "peft", "PeftModel"):
        return False
    wrapper: Any = module
    if wrapper.active_peft_config.is_prompt_learning:
        raise WeightSyncError("prompt-learning adapters are not supported, only LoRA")
    return True


def is_lora_layer(module: nn.Module) -> bool:
    """Raises for an adapter layer whose effect we cannot reproduce."""
    if not _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        return False
    layer: Any = module
    kind = next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith("torch.distributed"))
    if not kind.__module__.startswith("peft.tuners.lora.") or kind.__name__ in _NOT_MATRICES:
        raise WeightSyncError(f"{kind.__module__}.{kind.__name__} is not supported, only LoRA on matrices")
    if layer.disable_adapters and layer.merged:
        raise WeightSyncError("the adapter is both merged and disabled: call unmerge_adapter() first")
    if hasattr(layer.base_layer, "embed_scale") and not hasattr(layer, "_get_embed_scale"):
        raise WeightSyncError("this peft leaves an embedding's scale off its LoRA, which is not supported: upgrade it")
    variants = getattr(layer, "lora_variant", {})  # before peft 0.16 there is only DoRA
    for name in _unmerged_adapters(layer):
        variant = type(variants[name]).__name__ if name in variants else None
        if layer.lora_bias.get(name) or variant not in (None, *_DORA):
            raise WeightSyncError(f"adapter {name!r} uses {variant or 'lora_bias'}, which is not supported")
    return True


def has_trained_copy(module: nn.Module) -> bool:
    """Whether this is PEFT's wrapper for one of `modules_to_save`."""
    if _is(module, "peft.utils.other", "ModulesToSaveWrapper"):
        return True
    if _is(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        raise WeightSyncError(f"PEFT's {type(module).__name__} is not supported, only LoRA and modules_to_save")
    return False


def trained_copy(wrapper: Any) -> nn.Module | None:
    """The copy that the wrapper's forward pass uses in place of the original, if any."""
    active = wrapper.active_adapter
    names = [name for name in ([active] if isinstance(active, str) else active) if name in wrapper.modules_to_save]
    return wrapper.modules_to_save[names[0]] if names and not wrapper.disable_adapters else None


def adapts(layer: Any, tensor_name: str) -> bool:
    return bool(tensor_name == getattr(layer, "parameter_name", "weight"))


def read_loras(layer: Any, whole: Callable[[Tensor], Tensor]) -> list[Lora]:
    """What the layer's forward pass adds to its base. `whole` gathers a tensor."""
    loras = []
    for name in _unmerged_adapters(layer):
        if name in layer.lora_embedding_A:
            down, up, transposed = whole(layer.lora_embedding_A[name]), whole(layer.lora_embedding_B[name]), True
        else:
            down, up = whole(layer.lora_A[name].weight), whole(layer.lora_B[name].weight)
            transposed = getattr(layer, "fan_in_fan_out", False)
        if (experts := getattr(layer, "num_experts", 1)) > 1:
            down, up = down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)
            transposed = not getattr(layer, "_did_swap_in_out_features", False)
        magnitudes = layer.lora_magnitude_vector
        magnitude = whole(magnitudes[name].weight) if name in magnitudes else None
        loras.append(Lora(down, up, magnitude, float(layer.scaling[name]), transposed))
    return loras


def active_rank(module: Any) -> int:
    return sum(module.r[name] for name in _unmerged_adapters(module)) if is_lora_layer(module) else 0


def trains_biases(model: nn.Module) -> bool:
    return any(getattr(config, "bias", "none") != "none" for config in getattr(model, "peft_config", {}).values())


def _unmerged_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]


def _is(module: nn.Module, package: str, class_name: str) -> bool:
    # Whoever holds a PEFT layer has imported peft, and nobody else should pay for that import.
    return isinstance(module, getattr(sys.modules.get(package), class_name, ()))

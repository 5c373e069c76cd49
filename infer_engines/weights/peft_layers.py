"""What we know of the layers that PEFT puts into a model."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.errors import WeightSyncError
from infer_engines.lora import Lora

_DORA = ("DoraLinearVariant", "DoraEmbeddingVariant", "DoraConv1dVariant", "DoraConv2dVariant", "DoraConv3dVariant")
# These change only how a LoRA is trained.
_PLAIN_IN_EVAL = ("VeloraLinearVariant", "MontecloraLinearVariant", "MiCALinearVariant", "MiCAEmbeddingVariant")
_OTHER_FACTORS = ("BdLoraLinearVariant", "KasaLinearVariant")
_NOT_MATRICES = ("MultiheadAttention", "LoraParallelLinear")
_CONVOLUTION_SETTINGS = ("groups", "dilation", "padding_mode")  # which PEFT does not always give to `lora_A`


def is_peft_model(module: nn.Module) -> bool:
    if not _is(module, "peft", "PeftModel"):
        return False
    wrapper: Any = module
    if wrapper.active_peft_config.is_prompt_learning:
        raise WeightSyncError("prompt-learning adapters are not supported, only LoRA")
    return True


def is_lora_layer(module: nn.Module) -> bool:
    """Raises for an adapter layer whose effect we cannot reproduce."""
    if not _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer") or is_token_layer(module):
        return False
    layer: Any = module
    kind = next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith("torch.distributed"))
    if not kind.__module__.startswith("peft.tuners.lora.") or kind.__name__ in _NOT_MATRICES:
        raise WeightSyncError(f"{kind.__module__}.{kind.__name__} is not supported, only LoRA on matrices")
    _check_state(layer)
    for name in _unmerged_adapters(layer):
        if (variant := _variant(layer, name)) not in (None, *_DORA, *_PLAIN_IN_EVAL, *_OTHER_FACTORS):
            raise WeightSyncError(f"adapter {name!r} uses {variant}, which is not supported")
        if name in getattr(layer, "_lora_kasa_truncation_deferred", ()):
            raise WeightSyncError("KaSA has yet to truncate the base model: run one forward pass first")
        for setting in _CONVOLUTION_SETTINGS if hasattr(layer.base_layer, "kernel_size") else ():
            if (value := getattr(layer.base_layer, setting)) != getattr(layer.lora_A[name], setting):
                raise WeightSyncError(f"LoRA on a convolution with {setting}={value} is not supported")
    return True


def is_token_layer(module: nn.Module) -> bool:
    """Whether it runs an embedding or a head with the rows of `trainable_token_indices` replaced."""
    if not _is(module, "peft.tuners.trainable_tokens.layer", "TrainableTokensLayer"):
        return False
    layer: Any = module
    _check_state(layer)
    if getattr(layer.base_layer, "bias", None) is not None and "bias" not in layer.forward_adapters.__code__.co_names:
        raise WeightSyncError("this peft drops the bias of a head with trainable tokens: upgrade it")
    return True


def is_token_wrapper(module: nn.Module) -> bool:
    return _is(module, "peft.utils.other", "TrainableTokensWrapper")


def is_peft_layer(module: nn.Module) -> bool:
    return is_lora_layer(module) or is_token_layer(module) or has_trained_copy(module)


def has_trained_copy(module: nn.Module) -> bool:
    """Whether this is PEFT's wrapper for one of `modules_to_save`."""
    if _is(module, "peft.utils.other", "ModulesToSaveWrapper"):
        return True
    if _is(module, "peft.utils.other", "AuxiliaryTrainingWrapper") and not is_token_wrapper(module):
        raise WeightSyncError(f"PEFT's {type(module).__name__} is not supported")
    return False


def trained_copy(wrapper: Any) -> nn.Module | None:
    """The copy that the wrapper's forward pass uses in place of the original, if any."""
    active = wrapper.active_adapter
    names = [name for name in ([active] if isinstance(active, str) else active) if name in wrapper.modules_to_save]
    return wrapper.modules_to_save[names[0]] if names and not wrapper.disable_adapters else None


def adapts(layer: Any, tensor_name: str) -> bool:
    return bool(tensor_name == getattr(layer, "parameter_name", "weight"))


def read_loras(layer: Any, whole: Callable[[Tensor], Tensor]) -> list[Lora]:
    """What the layer's forward pass adds to its base's weight. `whole` gathers a tensor."""
    loras = []
    for name in _unmerged_adapters(layer):
        if name in layer.lora_embedding_A:
            down, up, transposed = whole(layer.lora_embedding_A[name]), whole(layer.lora_embedding_B[name]), True
        else:
            down, up = whole(layer.lora_A[name].weight), whole(layer.lora_B[name].weight)
            transposed = getattr(layer, "fan_in_fan_out", False)
        if down.ndim > 2:  # a convolution
            down, up = down.flatten(1), up.flatten(1)
        if (variant := _variant(layer, name)) == "KasaLinearVariant":
            up = up * whole(layer.lora_diag[name])
        elif variant == "BdLoraLinearVariant":
            down, up = _dense(layer.lora_A[name], down), _dense(layer.lora_B[name], up)
        if (experts := getattr(layer, "num_experts", 1)) > 1:
            down, up = down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)
            transposed = not getattr(layer, "_did_swap_in_out_features", False)
        magnitudes = layer.lora_magnitude_vector
        magnitude = whole(magnitudes[name].weight).flatten() if name in magnitudes else None
        loras.append(Lora(down, up, magnitude, float(layer.scaling[name]), transposed))
    return loras


def read_biases(layer: Any, whole: Callable[[Tensor], Tensor]) -> list[Lora]:
    """What `lora_bias` adds to the layer's bias, whether or not it has one."""
    names = [name for name in _unmerged_adapters(layer) if layer.lora_bias.get(name)]
    return [Lora.of_bias(whole(layer.lora_B[name].bias), float(layer.scaling[name])) for name in names]


def read_rows(layer: Any, whole: Callable[[Tensor], Tensor]) -> dict[int, Tensor]:
    """Those of a token layer, by their index."""
    rows: dict[int, Tensor] = {}
    for name in () if layer.disable_adapters or layer.merged else layer.active_adapters:
        if name in layer.trainable_tokens_delta:
            rows.update(
                zip(map(int, layer.token_indices[name]), whole(layer.trainable_tokens_delta[name]), strict=True)
            )
    return rows


def has_only_factors(layer: Any) -> bool:
    """Whether `read_loras` gives all that the layer adds, in the trainer's own tensors."""
    names = _unmerged_adapters(layer)
    return not any(layer.lora_bias.get(name) or _variant(layer, name) in _OTHER_FACTORS for name in names)


def active_rank(module: Any) -> int:
    return sum(module.r[name] for name in _unmerged_adapters(module)) if is_lora_layer(module) else 0


def trains_biases(model: nn.Module) -> bool:
    return any(getattr(config, "bias", "none") != "none" for config in _configs(model))


def layer_replication(model: nn.Module) -> Any:
    return next(filter(None, (getattr(config, "layer_replication", None) for config in _configs(model))), None)


def _configs(model: nn.Module) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


def _check_state(layer: Any) -> None:
    if layer.disable_adapters and layer.merged:
        raise WeightSyncError("the adapter is both merged and disabled: call unmerge_adapter() first")
    if hasattr(layer.base_layer, "embed_scale") and not hasattr(layer, "_get_embed_scale"):
        raise WeightSyncError("this peft leaves an embedding's scale off its LoRA, which is not supported: upgrade it")


def _variant(layer: Any, name: str) -> str | None:
    variants = getattr(layer, "lora_variant", {})  # before peft 0.16 there is only DoRA
    return type(variants[name]).__name__ if name in variants else None


def _dense(factor: Any, weight: Tensor) -> Tensor:
    """BD-LoRA stores only the blocks of one factor's diagonal."""
    dense: Tensor = torch.block_diag(*weight.chunk(getattr(factor, "nblocks", 1)))
    return dense


def _unmerged_adapters(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged or is_token_layer(layer):
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]


def _is(module: nn.Module, package: str, class_name: str) -> bool:
    # Whoever holds a PEFT layer has imported peft, and nobody else should pay for that import.
    return isinstance(module, getattr(sys.modules.get(package), class_name, ()))

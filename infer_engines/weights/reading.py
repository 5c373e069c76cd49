"""Reads the values out of a trainer's module."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from infer_engines.errors import WeightSyncError
from infer_engines.lora import AdapterWeights, Lora, Weight
from infer_engines.weights import peft_layers
from infer_engines.weights.modules import Slot, has_peft_layers, slots, unwrap
from infer_engines.weights.sharding import Ranks

_ADAPTER_ROUTE = "send its adapter alone, with update_weights(model, adapter=name)"


def read_weights(module: nn.Module, ranks: Ranks) -> Iterator[Weight]:
    """Every tensor, with its LoRA beside it."""
    return map(read_peft_tensors(module, ranks).on, read_base(module, ranks))


def read_base(module: nn.Module, ranks: Ranks) -> Iterator[Weight]:
    """Every tensor but PEFT's own. One that PEFT has merged a LoRA into is `adapted`."""
    _check_quantisation(unwrap(module))
    for slot in slots(module, trained_copies=False, visit=ranks.visit):
        yield Weight(slot.name, _value(slot, ranks), adapted=any(layer.merged for layer in slot.lora_layers))


def read_peft_tensors(module: nn.Module, ranks: Ranks) -> AdapterWeights:
    """The active LoRA and `modules_to_save`, which are all that `read_base` leaves out."""
    adapter = AdapterWeights({}, {})
    for slot in slots(module, visit=ranks.visit) if has_peft_layers(module) else ():
        if loras := _loras(slot, ranks):
            adapter.loras[slot.name] = loras
        if slot.is_trained_copy:
            adapter.replaced[slot.name] = _value(slot, ranks)
    return adapter


def read_adapter(module: nn.Module, ranks: Ranks) -> tuple[AdapterWeights, Weight | None]:
    """The active adapter, and one tensor of the base that it was trained on, unless that is quantised."""
    model = unwrap(module)
    if not any(map(peft_layers.is_lora_layer, model.modules())):
        raise WeightSyncError("the model has no LoRA layer, so there is no adapter to send")
    with_biases = peft_layers.trains_biases(model)
    adapter, base_weight = AdapterWeights({}, {}), None
    for slot in slots(module, visit=ranks.visit):
        if loras := _loras(slot, ranks):
            adapter.loras[slot.name] = loras
        if slot.is_trained_copy or slot.tensor.requires_grad or (with_biases and slot.name.endswith(".bias")):
            adapter.replaced[slot.name] = _value(slot, ranks)
        elif loras and base_weight is None and not getattr(model, "is_quantized", False):
            base_weight = Weight(slot.name, _value(slot, ranks))
    if not adapter.loras:
        raise WeightSyncError("the adapter acts on no module: it is disabled, merged or not the active one")
    return adapter, base_weight


def _loras(slot: Slot, ranks: Ranks) -> tuple[Lora, ...]:
    whole = partial(ranks.whole, f"the LoRA of {slot.name}")
    return tuple(lora for layer in slot.lora_layers for lora in peft_layers.read_loras(layer, whole))


def _value(slot: Slot, ranks: Ranks) -> Tensor:
    packed: Any = slot.tensor
    if getattr(packed, "quant_state", None) is None:
        return ranks.whole(slot.name, slot.tensor)
    if ranks.have_met:
        raise WeightSyncError(f"{slot.name} is both quantised and sharded: {_ADAPTER_ROUTE}")
    if getattr(packed.quant_state, "packing_format_for_cpu", False):
        raise WeightSyncError(f"bitsandbytes has repacked {slot.name} for inference on the CPU: {_ADAPTER_ROUTE}")
    from bitsandbytes.functional import dequantize_4bit

    restored: Tensor = dequantize_4bit(packed.data, packed.quant_state)
    return restored


def _check_quantisation(model: Any) -> None:
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        raise WeightSyncError(
            f"the model is quantised, and only bitsandbytes' 4-bit weights can be dequantised: {_ADAPTER_ROUTE}"
        )

"""Reads the values out of a trainer's module."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from infer_engines.errors import WeightSyncError
from infer_engines.lora import AdapterWeights, Weight, row_key
from infer_engines.weights import peft_layers
from infer_engines.weights.adapter_config import layer_order
from infer_engines.weights.modules import Slot, has_peft_layers, slots, unwrap
from infer_engines.weights.resizing import is_in_moved_layer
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
    """The active LoRA, trainable tokens and `modules_to_save`, which are all that `read_base` leaves out."""
    adapter = AdapterWeights({}, {})
    for slot in slots(module, visit=ranks.visit) if has_peft_layers(module) else ():
        _read_into(adapter, slot, ranks, is_trained=slot.is_trained_copy)
    return adapter


def read_adapter(module: nn.Module, ranks: Ranks, *, is_saved: bool = False) -> tuple[AdapterWeights, Weight | None]:
    """The active adapter, and one tensor of the base that it was trained on, unless that is quantised.

    Of a saved adapter, just the base's tensors that were in its file require a gradient.
    """
    model = unwrap(module)
    if not any(map(peft_layers.is_lora_layer, model.modules())):
        raise WeightSyncError("the model has no LoRA layer, so there is no adapter to send")
    with_biases = not is_saved and peft_layers.trains_biases(model)
    # With layers in another order, only one that has moved tells this base from the checkpoint's.
    has_moved = partial(is_in_moved_layer, order=layer_order(peft_layers.layer_replication(model)))
    adapter, base_weight = AdapterWeights({}, {}), None
    for slot in slots(module, visit=ranks.visit):
        is_trained = slot.is_trained_copy or slot.tensor.requires_grad or (with_biases and slot.name.endswith(".bias"))
        _read_into(adapter, slot, ranks, is_trained=is_trained)
        is_base = slot.name in adapter.loras and not is_trained and not getattr(model, "is_quantized", False)
        if is_base and (base_weight is None or has_moved(slot.name) > has_moved(base_weight.name)):
            base_weight = Weight(slot.name, _value(slot, ranks))
    if not adapter.loras:
        raise WeightSyncError("the adapter acts on no module: it is disabled, merged or not the active one")
    return adapter, base_weight


def _read_into(adapter: AdapterWeights, slot: Slot, ranks: Ranks, *, is_trained: bool) -> None:
    name, whole = slot.name, partial(ranks.whole, f"the LoRA of {slot.name}")
    if is_trained:
        adapter.replaced[name] = _value(slot, ranks)
    if loras := [lora for layer in slot.lora_layers for lora in peft_layers.read_loras(layer, whole)]:
        adapter.loras[name] = tuple(loras)
    if biases := [bias for layer in slot.lora_layers for bias in peft_layers.read_biases(layer, whole)]:
        adapter.loras[name.removesuffix("weight") + "bias"] = tuple(biases)
    for layer in filter(peft_layers.is_token_layer, slot.lora_layers):
        adapter.replaced.update({row_key(name, i): row for i, row in peft_layers.read_rows(layer, whole).items()})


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

"""Runs the LoRA layers of a shared PEFT model as the engine's own, over the trainer's tensors, so they get kernels."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from infer_engines.backends.native.graphs.module_signature import hooks_of
from infer_engines.models.lora_forward import add_loras_
from infer_engines.weights import peft_layers
from infer_engines.weights.trees import home_of

_HOME = "peft.tuners.lora.layer"
_PLAIN_PARTS = (nn.Linear, Conv1D, nn.ModuleDict, nn.ParameterDict, nn.Identity, nn.Dropout)


def replace_peft_layers_(view: Any) -> None:
    """Each becomes its base layer, with the LoRAs that are active now. PEFT goes on running any other kind."""
    for name, child in list(view._modules.items()):
        if child is None:
            continue
        if _is_plain_lora(child):
            view._modules[name] = child.base_layer
            if loras := peft_layers.read_loras(child, Tensor.detach):
                add_loras_(child.base_layer, loras)
        elif not peft_layers.is_lora_layer(child):
            replace_peft_layers_(child)


def _is_plain_lora(layer: nn.Module) -> bool:
    """Whether it computes base(x) + scale * B(A(x)), and nobody has hooked or patched any part of that."""
    kind = type(layer)
    if (kind.__module__, kind.__name__, home_of(kind.forward)) != (_HOME, "Linear", _HOME):
        return False
    return (
        peft_layers.is_lora_layer(layer)
        and peft_layers.has_only_factors(layer)
        and all(
            (part is layer or type(part) in _PLAIN_PARTS) and "forward" not in vars(part) and not hooks_of(part)
            for part in layer.modules()
        )
    )

"""A layer that computes with LoRAs beside its weight. It keeps its class, its tensors' names and its hooks."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from infer_engines.lora import Lora


@dataclass(eq=False)
class LoraForward:
    """Adds to a layer's output in the adapter's precision, as PEFT does, so no update is too small to count."""

    layer: Any  # a shallow copy. The layer itself would make a cycle, and keep the weights after they are dropped
    base: Callable[..., Tensor]  # the `forward` without the LoRAs
    loras: Sequence[Lora]
    output_scales: Sequence[Tensor | None]  # DoRA's, for each of them

    def __call__(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        layer, output = self.layer, self.base(x, *arguments, **options)
        for lora, output_scale in zip(self.loras, self.output_scales, strict=True):
            if lora.is_bias:
                output.add_(lora.up[:, 0], alpha=lora.scale)
                continue
            if isinstance(layer, nn.Embedding):
                low_rank = functional.embedding(x, lora.down.T) * getattr(layer, "embed_scale", 1)
            else:
                low_rank = functional.linear(x.to(lora.down.dtype), lora.down)
            update = functional.linear(low_rank, lora.up)
            if output_scale is None:
                output.add_(update, alpha=lora.scale)  # which sums in the wider dtype, and rounds once
            else:
                bias = 0 if getattr(layer, "bias", None) is None else layer.bias
                output = ((output.add(update, alpha=lora.scale) - bias) * output_scale + bias).to(output.dtype)
        return output


def add_loras_(layer: Any, loras: Sequence[Lora]) -> None:
    plain = copy.copy(layer)
    output_scales = [lora.output_scale(layer.weight.detach()) for lora in loras]
    vars(layer)["forward"] = LoraForward(plain, plain.forward, loras, output_scales)


def lora_forward_of(layer: nn.Module) -> LoraForward | None:
    forward = vars(layer).get("forward")
    return forward if isinstance(forward, LoraForward) else None

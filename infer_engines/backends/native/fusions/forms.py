"""What the kernels compute, in plain PyTorch. Given 16-bit tensors, each rounds where transformers' modules do."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class NormForm(NamedTuple):
    offset: float  # added to the weight
    epsilon: float
    is_gated: bool = False  # by the SiLU of a second input
    rounds_early: bool = False  # before and after the weight, as Llama does. Gemma rounds only the result

    def compute(self, x: Tensor, weight: Tensor, gate: Tensor | None = None) -> Tensor:
        between = x.dtype if self.rounds_early else torch.float32
        normed = x.float() * (x.float().square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        scaled = (normed.to(between) * (weight.float() + self.offset)).to(between)
        return (scaled if gate is None else scaled * functional.silu(gate.float())).to(x.dtype)


def gated_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """It copies a token's experts, so it is for small ones. Shapes are those of `KernelSet.experts`."""
    gate, up = (gate_up[chosen] @ x[:, None, :, None]).chunk(2, 2)
    return ((down[chosen] @ (functional.silu(gate) * up))[..., 0] * shares[..., None]).sum(1).to(x.dtype)

"""Mamba-2 in transformers applies `time_step_limit` in a forward pass, but not when it decodes one token."""

import math
from typing import Any

import torch
from torch import Tensor, nn


def limit_time_steps_(view: nn.Module) -> None:
    """Clamps them where they are projected, so that they are within the limit on either path."""
    for mixer in view.modules():
        low, high = vars(mixer).get("time_step_limit") or (0, math.inf)
        if (low > 0 or high < math.inf) and hasattr(mixer, "in_proj") and hasattr(mixer, "dt_bias"):
            _clamp_projection_(mixer, low, high)


def _clamp_projection_(mixer: Any, low: float, high: float) -> None:
    """Its last columns give each head's time step, as `softplus(column * scale + bias)`."""
    bias, scales = mixer.dt_bias, getattr(mixer, "mup_vector", None)
    heads, bounds = len(bias), (_inverse_softplus(low), _inverse_softplus(high))

    def clamp(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        scale = 1 if scales is None else scales[..., -heads:]
        least, most = (((bound - bias.float()) / scale).to(output.dtype) for bound in bounds)
        return torch.cat([output[..., :-heads], output[..., -heads:].clamp(least, most)], -1)

    mixer.in_proj.register_forward_hook(clamp)


def _inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value)) if value > 0 else -math.inf

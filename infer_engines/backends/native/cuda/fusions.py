"""The Triton kernels as a `KernelSet`."""

import inspect
import sys
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.backends.native.attention.rotation import Angles, PendingRotation
from infer_engines.backends.native.cuda import experts, pointwise
from infer_engines.backends.native.fusions.forms import NormForm
from infer_engines.backends.native.fusions.modules import Forward
from infer_engines.backends.native.fusions.rebinding import rebind

_MOE = "transformers.integrations.moe"
# Its ways to run experts that differ only in speed. "auto" takes another inside a capture than outside.
_EQUAL_IMPLEMENTATIONS = ("auto", "batched_mm", "grouped_mm")
_WIDEST_NORM = 1 << 15  # a program holds a whole row


class CudaKernelSet:
    keeps_roundings = True

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._device = device

    def takes_norm(self, weight: Tensor) -> bool:
        return self._can_read(weight) and weight.is_contiguous() and len(weight) <= _WIDEST_NORM

    def rms_norm(self, x: Tensor, weight: Tensor, form: NormForm, gate: Tensor | None = None) -> Tensor:
        return pointwise.rms_norm(x, weight, form, gate)

    def gated_mlp(self, activation: str, gate: Any, up: Any, down: Any, own: Forward) -> Forward:
        def mlp(x: Tensor) -> Any:
            gates, ups = gate(x), up(x)
            fits = self._can_read(gates) and self._can_read(ups) and gates.shape == ups.shape
            return down(pointwise.gated(activation, gates, ups)) if fits else own(x)

        return mlp

    def decoder_layer(self, layer: Any, form: object) -> None:
        """A GPU's graphs skip the Python between the kernels."""

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        angles = Angles(cos, sin)
        return PendingRotation.of(query, angles), PendingRotation.of(key, angles)

    def takes_experts(self, gate_up: Tensor, down: Tensor) -> bool:
        return self._can_read(gate_up) and self._can_read(down)

    def experts(self, x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return experts.experts(x, chosen, shares, gate_up, down)

    def other_experts(self, module: Any) -> Forward | None:
        """transformers' own grouped experts, which know of biases, clamps and layouts, over our grouped matmul."""
        forward, moe = type(module).forward, sys.modules.get(_MOE)
        if moe is None or getattr(forward, "__globals__", None) is not vars(moe) or not hasattr(moe, "_grouped_mm"):
            return None
        # Quantised experts have the same `forward` over an interface of their own.
        interface = inspect.getclosurevars(forward).nonlocals.get("experts_interface", moe.ALL_EXPERTS_FUNCTIONS)
        name = module.config._experts_implementation  # noqa: SLF001
        return (
            self._grouped_experts if interface is moe.ALL_EXPERTS_FUNCTIONS and name in _EQUAL_IMPLEMENTATIONS else None
        )

    @cached_property
    def _grouped_experts(self) -> Any:
        scope = vars(sys.modules[_MOE])

        def grouped_mm(x: Tensor, weight: Tensor, offs: Tensor) -> Any:
            multiply = experts.grouped_mm if self._can_read(weight) else scope["_grouped_mm"]
            return multiply(x.to(weight.dtype), weight, offs)

        linear = rebind(scope["_grouped_linear"], {"_grouped_mm": grouped_mm})
        return rebind(scope["grouped_mm_experts_forward"], {"_grouped_linear": linear})

    def _can_read(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) in (Tensor, nn.Parameter)
        return is_plain and tensor.dtype is self.dtype and tensor.device.type == self._device.type

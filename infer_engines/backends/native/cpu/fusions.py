"""The C kernels as a `KernelSet`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from infer_engines.backends.native.cpu.decoder_layer import FusedDecoderLayer
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.linears import KERNEL, FastLinear, base_and_lora, size_class
from infer_engines.backends.native.fusions.decoder_layer import DecoderLayerForm
from infer_engines.backends.native.fusions.forms import NormForm
from infer_engines.backends.native.fusions.modules import Forward
from infer_engines.backends.native.int8_matrix import Int8Matrix


class CpuKernelSet:
    keeps_roundings = False  # each kernel rounds only its result

    def __init__(self, kernels: Kernels, int8: Mapping[Tensor, Int8Matrix] | None = None) -> None:
        """Experts that have a copy in `int8` compute with that."""
        self._kernels = kernels
        self._int8 = {} if int8 is None else int8
        self.dtype = kernels.dtype

    def takes_norm(self, weight: Tensor) -> bool:
        return self._kernels.takes(weight)

    def rms_norm(self, x: Tensor, weight: Tensor, form: NormForm, gate: Tensor | None = None) -> Tensor:
        return self._kernels.rms_norm(x, weight, form.offset, form.epsilon, gate)

    def gated_mlp(self, activation: str, gate: Any, up: Any, down: Any, own: Forward) -> Forward | None:
        (gate_base, gate_lora), (up_base, up_lora) = base_and_lora(gate), base_and_lora(up)
        if not (activation == "silu" and isinstance(gate_base, FastLinear) and isinstance(up_base, FastLinear)):
            return None
        fuses = [
            gate.weight.shape == up.weight.shape and a == b == KERNEL
            for a, b in zip(gate_base.names, up_base.names, strict=True)
        ]
        linear: Any = self._kernels.linear
        operands = up_base.kernel_weight, up.bias, gate_base.kernel_weight, gate.bias, up_lora, gate_lora
        return lambda x: down.forward(linear(x, *operands)) if fuses[size_class(x)] else own(x)

    def decoder_layer(self, layer: Any, form: DecoderLayerForm) -> Forward | None:
        kernels = self._kernels
        return FusedDecoderLayer(kernels, layer, form) if FusedDecoderLayer.takes(kernels, layer, form) else None

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.rotate(query, cos, sin), self._kernels.rotate(key, cos, sin)

    def takes_experts(self, gate_up: Tensor, down: Tensor) -> bool:
        return self._kernels.takes_experts(gate_up, down)

    def experts(self, x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return self._kernels.experts(x, chosen, shares, self._int8.get(gate_up, gate_up), self._int8.get(down, down))

    def other_experts(self, module: Any) -> None:
        """A CPU's graphs can replay torch's grouped matmul as it is."""

"""The model's own linear layers in 8 bits, for `draft_model="self"`. The other tensors are the model's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from infer_engines import devices
from infer_engines.backends.native.cpu.fusions import CpuKernelSet
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.linears import FastLinear, linear_layers, use_matmul_
from infer_engines.backends.native.fusions.modules import Fusions
from infer_engines.backends.native.int8_matrix import Int8Matrix, allocate_together
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.errors import UnsupportedError
from infer_engines.models.local import LocalModel


class Int8Weights:
    """Views that `selection` prepares after `quantize` compute with the copy, and hold it for as long as they live."""

    def __init__(self, model: LocalModel, selection: KernelSelection) -> None:
        if selection.attention is None:
            raise UnsupportedError('draft_model="self" needs the C or Triton kernels, and this engine has none')
        self._model = model
        self._copies: dict[Tensor, Int8Matrix] = {}  # by the parameter that each was made from
        self._kernels = None if devices.is_cuda(model.device) else Kernels(model.dtype)
        self._matmul: Callable[..., Tensor] = self._kernels.linear if self._kernels else _triton_linear
        self.selection = replace(selection, use_int8_=self._use_in_)
        if self._kernels:
            self.selection = replace(self.selection, fusions=Fusions(CpuKernelSet(self._kernels, self._copies)))
        self.nbytes = sum(Int8Matrix.empty_like(each.to("meta")).nbytes for each in self._matrices().values())
        if not self.nbytes:
            raise UnsupportedError(
                'draft_model="self" needs linear layers that are not quantised, and on a CPU have '
                "a multiple of 32 inputs: this model has none"
            )

    def quantize(self) -> None:
        """In place, for each parameter that has a copy already."""
        matrices = self._matrices()
        for parameter in self._copies.keys() - matrices.keys():
            del self._copies[parameter]
        if new := {parameter: matrix for parameter, matrix in matrices.items() if parameter not in self._copies}:
            self._copies.update(zip(new, allocate_together([*new.values()]), strict=True))
        for parameter, matrix in matrices.items():
            self._copies[parameter].quantize_(matrix)

    def free(self) -> None:
        self._copies.clear()

    def _matrices(self) -> dict[Tensor, Tensor]:
        """Each parameter that gets a copy, as [..., outputs, inputs]."""
        view, kernels = self._model.view(), self._kernels
        matrices: dict[Tensor, Tensor] = {}
        for layer in linear_layers(view, self._model.dtype):
            matrix = layer.weight.T if type(layer) is Conv1D else layer.weight
            if kernels is None or kernels.takes_int8(matrix, layer.bias):
                matrices[layer.weight] = matrix.detach()
        for module in view.modules() if kernels else ():
            pair = [*module.parameters(recurse=False)]
            if kernels and len(pair) == 2 and any(kernels.takes_experts(*each) for each in (pair, pair[::-1])):
                matrices |= {weight: weight.detach() for weight in pair if kernels.takes_int8(weight, None)}
        return matrices

    def _use_in_(self, view: Any) -> None:
        for layer in linear_layers(view, self._model.dtype):
            if copy := self._copies.get(layer.weight):
                use_matmul_(layer, FastLinear.always(self._matmul, copy, layer.bias), self._kernels)


def _triton_linear(x: Tensor, weight: Int8Matrix, bias: Tensor | None) -> Tensor:
    from infer_engines.backends.native.cuda.int8 import linear

    return linear(x, *weight, bias)

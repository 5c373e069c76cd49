"""A CPU's batch-invariant operators."""

import ctypes

import torch
from torch import Tensor

from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.deterministic.operators import POINTWISE, InvariantOperators


class _Matrices(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p), ("is_float", ctypes.c_int64), ("strides", ctypes.c_int64 * 3))


class CpuOperators(InvariantOperators):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._matmul = kernels.function("strided_matmul", "pppp iiii i")
        self._sum_rows = kernels.function("sum_rows", "pp ii i")
        names = {torch.float32: "pointwise", torch.float64: "double_pointwise"}
        self._pointwise = {dtype: kernels.function(name, "i ppp i i") for dtype, name in names.items()}

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return self._multiply(a, b).to(a.dtype)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._kernels.takes(weight, bias):
            return self._kernels.linear(x, weight, bias)
        product = self._multiply(x[None], weight.T[None])[0]
        return (product if bias is None else product.add_(bias)).to(x.dtype)

    def grouped_matmul(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return self._multiply(x[None], weights, ends.long().contiguous())[0].to(x.dtype)

    def sum_rows(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x))
        self._sum_rows(x.data_ptr(), out.data_ptr(), *x.shape, torch.get_num_threads())
        return out

    def pointwise(self, name: str, *inputs: Tensor) -> Tensor:
        out, (x, y, *_) = inputs[0].new_empty(inputs[0].shape), [*(each.data_ptr() for each in inputs), None]
        self._pointwise[out.dtype](POINTWISE.index(name), x, y, out.data_ptr(), out.numel(), torch.get_num_threads())
        return out

    def _multiply(self, a: Tensor, b: Tensor, ends: Tensor | None = None) -> Tensor:
        """In float32. Rows that are in no group are left as they are allocated, as torch leaves them."""
        a, b = (each if each.dtype is self._kernels.dtype else each.float() for each in (a, b))
        out = a.new_empty(*a.shape[:2], b.shape[2], dtype=torch.float32)
        operands = (_Matrices(each.data_ptr(), each.dtype is torch.float32, each.stride()) for each in (a, b))
        self._matmul(
            *(*map(ctypes.byref, operands), None if ends is None else ends.data_ptr(), out.data_ptr()),
            *(len(b), *a.shape[1:], b.shape[2], torch.get_num_threads()),
        )
        return out

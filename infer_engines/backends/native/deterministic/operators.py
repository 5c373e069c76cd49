"""The few operators that a device supplies, from which all of a model's other arithmetic is composed."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

# torch's names. Each takes one tensor, but for `pow`.
POINTWISE = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "sigmoid", "erf", "pow")


class InvariantOperators(ABC):
    """The bits of an output may depend on its own inputs and on the length of its sum, but on no other size.

    No tensor is empty. Those of a matmul have any strides and one dtype, of 16 or 32 bits, and are summed in float32.
    """

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """[batch, rows, depth] @ [batch, depth, columns]"""

    @abstractmethod
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[rows, depth] @ [columns, depth].T + [columns]"""

    @abstractmethod
    def grouped_matmul(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """x: [rows, depth]; weights: [groups, depth, columns]; ends: [groups], the row at which each group ends."""

    @abstractmethod
    def sum_rows(self, x: Tensor) -> Tensor:
        """[rows, width] -> [rows], both contiguous and in float32."""

    def pointwise(self, name: str, *inputs: Tensor) -> Tensor:
        """One of `POINTWISE`, on contiguous tensors of one shape, in float32 or float64. A GPU computes all alike."""
        result: Tensor = getattr(torch, name)(*inputs)
        return result

"""The weight-only int8 matmul. It reads a byte for each weight, and widens it in registers."""

import torch
from torch import Tensor

from infer_engines.backends.native.cuda.matmul import Tile, multiply
from infer_engines.backends.native.int8_matrix import GROUP


def linear(x: Tensor, weight_int8: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Over the tensors of an `Int8Matrix`, in the dtype of `x`, and in one launch that a graph can hold."""
    if weight_int8.dtype is not torch.int8 or weight_int8.ndim != 2:
        raise ValueError(f"the weight must be a matrix of int8, not {weight_int8.dtype} {tuple(weight_int8.shape)}")
    rows, columns = x.shape[:-1].numel(), len(weight_int8)
    if x.itemsize == 4:
        tile = Tile(16, 64, 32)
    elif rows <= 16:  # the weights' bytes are the cost, so each multiprocessor should have many in flight
        tile = Tile(16, 32, GROUP, stages=8)
    else:
        tile = Tile(64, 64, GROUP)
    return multiply(x.reshape(1, rows, x.shape[-1]), weight_int8[None], scales, bias, tile).view(*x.shape[:-1], columns)

"""torch's operators that are one call of a device's `InvariantOperators`, under torch's names and signatures."""

from typing import Any

import torch
from torch import Tensor

from infer_engines.backends.native.deterministic.operators import InvariantOperators


def linear(operators: InvariantOperators, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2:
        raise NotImplementedError
    _check_operands(x, weight, x.shape[-1], weight.shape[1])
    if not x.numel():
        return x.new_zeros(*x.shape[:-1], len(weight))
    if bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype):
        return linear(operators, x, weight).add_(bias)
    return operators.linear(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def matmul(operators: InvariantOperators, a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 1:
        return matmul(operators, a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(operators, a[None], b)[..., 0, :]
    _check_operands(a, b, a.shape[-1], b.shape[-2])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = *batch, a.shape[-2], b.shape[-1]
    if not (a.numel() and b.numel()):
        return a.new_zeros(shape)
    if b.ndim == 2:
        return operators.matmul(a.reshape(1, -1, len(b)), b[None]).view(shape)
    a, b = (each.expand(*batch, -1, -1).reshape(-1, *each.shape[-2:]) for each in (a, b))
    return operators.matmul(a, b).view(shape)


def grouped_matmul(
    operators: InvariantOperators, x: Tensor, weights: Tensor, offs: Tensor, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    if (x.ndim, weights.ndim, offs.shape) != (2, 3, weights.shape[:1]) or bias is not None or out_dtype is not None:
        raise NotImplementedError
    _check_operands(x, weights, x.shape[1], weights.shape[1])
    return operators.grouped_matmul(x, weights, offs) if x.numel() else x.new_zeros(len(x), weights.shape[2])


def total(
    operators: InvariantOperators,
    x: Tensor,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if x.dtype is torch.float64 or x.is_complex():
        raise NotImplementedError
    if not x.numel() or not x.ndim:
        return x.sum(dim, keepdim, dtype=dtype)
    summed = sorted(each % x.ndim for each in dim or range(x.ndim))
    kept = [each for each in range(x.ndim) if each not in summed]
    rows = x.permute(*kept, *summed).float().contiguous().flatten(len(kept))
    sums = operators.sum_rows(rows.view(-1, rows.shape[-1])).to(dtype or x.dtype)
    return sums.view([size if each in kept else 1 for each, size in enumerate(x.shape) if keepdim or each in kept])


def pointwise(name: str, operators: InvariantOperators, *inputs: Any) -> Tensor:
    """One of `pow`'s two inputs may be a number."""
    dtype = torch.result_type(*inputs) if len(inputs) > 1 else inputs[0].dtype
    if dtype.is_complex:
        raise NotImplementedError
    like, wide = next(each for each in inputs if isinstance(each, Tensor)), torch.promote_types(dtype, torch.float32)
    tensors = [each if isinstance(each, Tensor) else like.new_full((), each, dtype=wide) for each in inputs]
    tensors = [each.to(wide).contiguous() for each in torch.broadcast_tensors(*tensors)]
    result = operators.pointwise(name, *tensors) if tensors[0].numel() else tensors[0].clone()
    return result.to(dtype) if dtype.is_floating_point else result


def _check_operands(a: Tensor, b: Tensor, width: int, depth: int) -> None:
    """A kernel takes bare addresses, so nothing else would notice."""
    if a.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise NotImplementedError
    if a.dtype is not b.dtype or a.device != b.device or width != depth:
        raise RuntimeError(f"cannot multiply {a.dtype} of shape {[*a.shape]} by {b.dtype} of shape {[*b.shape]}")

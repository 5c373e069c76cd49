"""torch's other operators, under its names and signatures, in terms of simpler ones that `InvariantMode` then runs.

Each computes in float32 and rounds once, as torch does. It raises `NotImplementedError` for a form that it lacks.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

FORMULAS: dict[str, Callable[..., Any]] = {}

_SCORES = 1 << 24  # that an image encoder's attention holds at a time
Dims = Sequence[int] | None


def _stands_for(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        FORMULAS.update(dict.fromkeys(names, formula))
        return formula

    return register


def _wide(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.bfloat16, torch.float16) else x


@_stands_for("add")
def _add(a: Tensor, b: Any, alpha: float = 1) -> Any:
    """torch's vector loop fuses the multiplication with the sum, and its scalar loop may not."""
    return (a + _wide(b) * alpha).to(torch.result_type(a, b))


@_stands_for("sub")
def _sub(a: Tensor, b: Any, alpha: float = 1) -> Any:
    return _add(a, b, -alpha)


@_stands_for("addcmul")
def _addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Any:
    return (x + _wide(a) * b * value).to(torch.promote_types(x.dtype, torch.result_type(a, b)))


@_stands_for("addmm", "baddbmm", "addmv")
def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if (x.ndim, b.ndim, beta, alpha) == (1, 2, 1, 1):  # as GPT-2's layers call it
        return functional.linear(a, b.T, x)
    product = _wide(a @ b) * alpha
    return (product + _wide(x) * beta if beta else product).to(a.dtype)


@_stands_for("rsqrt")
def _rsqrt(x: Tensor) -> Any:
    return _wide(x).sqrt().reciprocal().to(torch.result_type(x, 1.0))


@_stands_for("silu")
def _silu(x: Tensor) -> Any:
    return (_wide(x).sigmoid() * x).to(x.dtype)


@_stands_for("gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Any:
    y = _wide(x)
    if approximate == "tanh":
        return ((y * (y * y * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid() * y).to(x.dtype)
    return (((y * math.sqrt(0.5)).erf() + 1) * y * 0.5).to(x.dtype)


@_stands_for("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    scaled = _wide(x) * beta
    return torch.where(scaled > threshold, x, (scaled.exp().log1p() / beta).to(x.dtype))


@_stands_for("log_sigmoid")
def _log_sigmoid(x: Tensor) -> Any:
    return -_softplus(-x)


@_stands_for("polar")
def _polar(length: Tensor, angle: Tensor) -> Any:
    return torch.complex(length * angle.cos(), length * angle.sin())


@_stands_for("mul")
def _complex_product(a: Any, b: Any) -> Any:
    if not all(isinstance(each, Tensor) and each.is_complex() for each in (a, b)):
        return torch.complex(a.real * b, a.imag * b) if isinstance(b, int | float) else _complex_product(a + 0j, b + 0j)
    return torch.complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@_stands_for("mean")
def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    sums = _wide(x).sum(dim, keepdim)
    return (sums / (x.numel() // max(sums.numel(), 1))).to(dtype or x.dtype)


@_stands_for("var")
def _var(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    centred = _wide(x) - _wide(x).mean(dim, True)
    sums = (centred * centred).sum(dim, keepdim)
    return (sums / (x.numel() // max(sums.numel(), 1) - (1 if correction is None else correction))).to(x.dtype)


@_stands_for("std")
def _std(x: Tensor, dim: Dims = None, **options: Any) -> Any:
    return _var(_wide(x), dim, **options).sqrt().to(x.dtype)


@_stands_for("linalg_vector_norm")
def _norm(x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if order not in (1, 2):
        raise NotImplementedError
    y = _wide(x)
    return (y.abs().sum(dim, keepdim) if order == 1 else (y * y).sum(dim, keepdim).sqrt()).to(dtype or x.dtype)


@_stands_for("cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    sums = _wide(x).movedim(dim, 0)
    for step in (1 << bit for bit in range(max(len(sums) - 1, 0).bit_length())):
        sums = torch.cat([sums[:step], sums[step:] + sums[:-step]])
    return sums.movedim(0, dim).to(dtype or x.dtype, copy=True)


@_stands_for("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    weights = (_wide(x) - x.amax(dim, True)).exp()
    return (weights / weights.sum(dim, True)).to(torch.float32 if half_to_float else x.dtype)


@_stands_for("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    shifted = _wide(x) - x.amax(dim, True)
    return (shifted - shifted.exp().sum(dim, True).log()).to(torch.float32 if half_to_float else x.dtype)


@_stands_for("rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    y = _wide(x)
    y = y / ((y * y).mean([*range(-len(shape), 0)], True) + (torch.finfo(y.dtype).eps if eps is None else eps)).sqrt()
    return (y if weight is None else y * weight).to(x.dtype).contiguous()


@_stands_for("layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    y = _rms_norm(_wide(x) - _wide(x).mean([*range(-len(shape), 0)], True), shape, weight, eps)
    return (y if bias is None else y + bias).to(x.dtype).contiguous()


@_stands_for("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    """Of tied values, the first."""
    return tuple(each.narrow(dim, 0, k).contiguous() for each in x.sort(stable=True, dim=dim, descending=largest))


@_stands_for("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return tuple(x.sort(stable=True, dim=dim, descending=descending))


@_stands_for("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Any:
    """In the order of `index`: each round adds the next of each row's terms."""
    places, order = index.long().sort(stable=True)
    turns = torch.arange(len(places), device=x.device) - torch.searchsorted(places, places)
    sums = x.clone()
    for turn in range(int(turns.max()) + 1 if len(places) else 0):
        rows, terms = places[turns == turn], source.index_select(dim, order[turns == turn])
        sums.index_copy_(dim, rows, sums.index_select(dim, rows).add(terms, alpha=alpha))
    return sums


@_stands_for("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """x: [batch, channels, *sizes]; weight: [outputs, channels / groups, *taps]"""
    strides, paddings, dilations, is_transposed, _, groups = geometry
    if is_transposed:
        raise NotImplementedError
    axes = weight.ndim - 2
    strides, paddings, dilations = (each * (axes // len(each)) for each in (strides, paddings, dilations))
    windows = functional.pad(x, [side for padding in paddings[::-1] for side in (padding, padding)])
    for axis, (taps, stride, dilation) in enumerate(zip(weight.shape[2:], strides, dilations, strict=True), 2):
        windows = windows.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
    if axes == 1 and groups == len(weight) == x.shape[1]:  # each channel alone, as in a hybrid's mixer
        terms = (tap * each[:, None] for tap, each in zip(windows.unbind(-1), _wide(weight)[:, 0].T, strict=True))
        *_, out = itertools.accumulate(terms)
        return (out if bias is None else out + bias[:, None]).to(x.dtype)
    windows = windows.movedim(1, 1 + axes).flatten(1 + axes)  # [batch, *sizes, channels * taps]
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = map(functional.linear, windows.chunk(groups, -1), weight.flatten(1).chunk(groups), biases)
    return torch.cat([*parts], -1).movedim(-1, 1).contiguous()


@_stands_for("avg_pool2d")
def _average_pool(x: Tensor, sizes: list[int], strides: Sequence[int] = (), *others: Any) -> Any:
    if others:  # such as padding
        raise NotImplementedError
    strides = strides or sizes
    return x.unfold(-2, sizes[0], strides[0]).unfold(-2, sizes[-1], strides[-1]).mean((-2, -1))


@_stands_for("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """An image encoder's. The decoder's is paged."""
    if dropout or is_causal or enable_gqa:
        raise NotImplementedError
    scaled, key, value = _wide(query) * (query.shape[-1] ** -0.5 if scale is None else scale), _wide(key), _wide(value)
    size, parts = max(_SCORES // key.shape[:-1].numel(), 1), []
    for start in range(0, query.shape[-2], size):
        scores = scaled[..., start : start + size, :] @ key.mT
        if mask is not None:
            own = mask if mask.shape[-2] == 1 else mask[..., start : start + size, :]
            scores = scores.masked_fill(~own, -math.inf) if own.dtype is torch.bool else scores + own
        parts.append(scores.softmax(-1).masked_fill(scores.amax(-1, True) == -math.inf, 0) @ value)
    return torch.cat(parts, -2).to(query.dtype)


@_stands_for("pow")
def _power(x: Tensor, exponent: float) -> Any:
    *_, product = itertools.accumulate([_wide(x)] * int(exponent), torch.mul)
    return product.to(torch.result_type(x, exponent))

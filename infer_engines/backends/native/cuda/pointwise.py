"""The RMS norm and the gated activation in Triton.

torch's own fused norm rounds only its result, while most of transformers' norms also round before the weight.
"""

import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.cuda.alignment import aligned_rows
from infer_engines.backends.native.fusions.forms import NormForm

_ELEMENTS = 1024  # of one program, at least


def rms_norm(x: Tensor, weight: Tensor, form: NormForm, gate: Tensor | None = None) -> Tensor:
    """x, gate: [..., len(weight)]"""
    (rows, stride), out, padded = aligned_rows(x), x.new_empty(x.shape), triton.next_power_of_2(len(weight))
    gates, together = (None, 0) if gate is None else aligned_rows(gate), max(_ELEMENTS // padded, 1)
    rms_norm_kernel[(triton.cdiv(len(rows), together),)](
        *(rows, stride, *gates, weight, out, len(rows), form.offset, form.epsilon),
        DIM=len(weight),
        WIDTH=padded,
        ROWS=together,
        ROUNDS_EARLY=form.rounds_early,
        num_warps=min(max(padded // 512, 4), 16),
        enable_fp_fusion=False,
    )
    return out


def gated(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    """`ACTIVATIONS[activation](gate) * up`, for tensors of one shape and dtype."""
    (ups, stride), out = aligned_rows(up), up.new_empty(up.shape)
    gated_kernel[len(ups), triton.cdiv(ups.shape[1], _ELEMENTS)](
        *(*aligned_rows(gate), ups, stride, out, ups.shape[1]),
        IS_GELU={"silu": False, "gelu_tanh": True}[activation],
        COLUMNS=_ELEMENTS,
        enable_fp_fusion=False,  # which the compiler may apply to some of a thread's elements only
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    inputs, input_stride, gates, gate_stride, weight, out, rows, offset, epsilon,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, ROUNDS_EARLY: tl.constexpr,
):  # fmt: skip
    row, at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    is_real = (row < rows) & (at < DIM)
    x = tl.load(inputs + row * input_stride + at, is_real, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
    if ROUNDS_EARLY:
        x = x.to(out.dtype.element_ty).to(tl.float32)
    x *= tl.load(weight + at, at < DIM, 0.0).to(tl.float32) + offset
    if gates is not None:
        if ROUNDS_EARLY:
            x = x.to(out.dtype.element_ty).to(tl.float32)
        gate = tl.load(gates + row * gate_stride + at, is_real, 0.0).to(tl.float32)
        x *= gate / (1 + tl.exp(-gate))
    tl.store(out + row * DIM + at, x.to(out.dtype.element_ty), is_real)


@triton.jit
def gated_kernel(gates, gate_stride, ups, up_stride, out, dim, IS_GELU: tl.constexpr, COLUMNS: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(gates + row * gate_stride + at, at < dim, 0.0).to(tl.float32)
    logit = gate
    if IS_GELU:  # (1 + tanh(y)) / 2 is sigmoid(2 * y), and the factor is 2 * sqrt(2 / pi)
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    activated = (gate / (1 + tl.exp(-logit))).to(out.dtype.element_ty).to(tl.float32)
    up = tl.load(ups + row * up_stride + at, at < dim, 0.0).to(tl.float32)
    tl.store(out + row * dim + at, (activated * up).to(out.dtype.element_ty), at < dim)

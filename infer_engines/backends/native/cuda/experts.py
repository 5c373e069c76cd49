"""The experts of an MoE as grouped matmuls that never wait for the device, so that a graph can hold them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.cuda.alignment import aligned
from infer_engines.backends.native.cuda.matmul import products
from infer_engines.backends.native.cuda.pointwise import gated
from infer_engines.backends.native.graphs.host_reads import has_grouped_mm_kernel

_COLUMNS = 64
_TORCH_GROUPS = 1024  # torch's kernel takes fewer than this


def experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """As `KernelSet.experts`. It rounds where transformers' `grouped_mm` experts do, which a trainer runs."""
    (tokens, top_k), width = chosen.shape, down.shape[1]
    if x.shape != (tokens, width) or shares.shape != chosen.shape:
        raise ValueError(f"cannot send tokens of shape {tuple(x.shape)} to experts of width {width}")
    ids, order = chosen.flatten().sort()
    ends = torch.searchsorted(ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, 1)
    rows = grouped_mm(gated("silu", gate, up), down.mT, ends)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, width)
    return (by_token * shares[..., None]).sum(1).to(x.dtype)


def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor, *, invariant: bool = False) -> Tensor:
    """x: [rows, depth], sorted by group; weight: [groups, depth, columns]; ends: [groups] of their rows, in int32"""
    x, (groups, depth, columns) = aligned(x), weight.shape
    if x.shape[1:] != (depth,) or ends.shape != (groups,):
        raise ValueError(f"cannot multiply {len(ends)} groups of {tuple(x.shape)} by {tuple(weight.shape)}")
    may_use_torch = not invariant and has_grouped_mm_kernel(weight)  # which chooses its tiles by the batch
    if may_use_torch and groups < _TORCH_GROUPS and _is_aligned(x) and _is_aligned(weight):
        return torch._grouped_mm(x, weight, offs=ends)  # noqa: SLF001
    # The tiles do not depend on the batch, so neither does a row's result. float32 has no tensor cores to fill.
    out, together = x.new_empty(len(x), columns), 64 if x.itemsize == 2 else 16
    most_tiles = min(len(x), len(x) // together + groups)
    grouped_mm_kernel[most_tiles, triton.cdiv(columns, _COLUMNS)](
        *(x, weight, *weight.stride(), ends, out, groups, columns),
        DEPTH=depth,
        GROUPS_WIDTH=triton.next_power_of_2(groups),
        ROWS=together,
        COLUMNS=_COLUMNS,
        STEP=128 // x.itemsize,
        num_stages=3,
    )
    return out


def _is_aligned(matrices: Tensor) -> bool:
    """As torch's kernel needs them. A trainer's weight may be a view at any offset of a flat buffer."""
    is_dense = matrices.is_contiguous() or matrices.mT.is_contiguous()
    return is_dense and matrices.data_ptr() % 16 == 0 and all(size % 8 == 0 for size in matrices.shape[1:])


@triton.jit
def grouped_mm_kernel(
    x, weight, group_stride, depth_stride, column_stride, ends, out, groups, columns,
    DEPTH: tl.constexpr, GROUPS_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each group's rows are cut into tiles of `ROWS`. A program finds its own tile, and has none past the last."""
    tile, each = tl.program_id(0), tl.arange(0, GROUPS_WIDTH)
    group_ends = tl.load(ends + each, each < groups, 0)
    group_starts = tl.load(ends + each - 1, (each > 0) & (each < groups), 0)
    tiles = (group_ends - group_starts + ROWS - 1) // ROWS
    tiles_so_far = tl.cumsum(tiles, 0)
    group = tl.sum((tiles_so_far <= tile).to(tl.int32), 0)
    if group < groups:
        first = tl.sum(tl.where(each == group, group_starts + (tile - tiles_so_far + tiles) * ROWS, 0), 0)
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        is_row, is_column = row < tl.load(ends + group), column < columns
        matrix = weight + group.to(tl.int64) * group_stride + column * column_stride
        total = products(x + row * DEPTH, is_row, matrix, depth_stride, is_column, DEPTH, STEP)
        tl.store(out + row * columns + column, total.to(out.dtype.element_ty), is_row & is_column)

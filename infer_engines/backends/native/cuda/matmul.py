"""A matmul in Triton. One program sums the whole depth of its outputs, from the first term to the last."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.cuda.alignment import aligned
from infer_engines.backends.native.int8_matrix import GROUP

_NEIGHBOURS = 8  # tiles of rows that run side by side, so that they find each other's weights in the L2 cache


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3


def multiply(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, tile: Tile) -> Tensor:
    """x: [groups, rows, depth]; weight: [groups, columns, depth], with any strides; bias: [columns]

    `scales` are those of an `Int8Matrix`, and then the tile's depth must divide its `GROUP`.
    """
    (groups, rows, depth), columns = x.shape, weight.shape[1]
    expected = (weight, (groups, columns, depth)), (scales, (columns, triton.cdiv(depth, GROUP))), (bias, (columns,))
    if any(tensor is not None and tensor.shape != shape for tensor, shape in expected):
        shapes = ", ".join(str(tuple(each.shape)) for each in (x, weight, scales, bias) if each is not None)
        raise ValueError(f"cannot multiply tensors of the shapes {shapes}")
    out, vectors = x.new_empty(groups, rows, columns), [None if t is None else t.contiguous() for t in (scales, bias)]
    if out.numel():
        matmul_kernel[(groups * triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns),)](
            *(aligned(x), weight, *weight.stride(), *vectors, out, rows, columns),
            DEPTH=depth,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            STEP=tile.depth,
            NEIGHBOURS=_NEIGHBOURS,
            GROUP=GROUP,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x: [rows, depth]. The tile depends on the weight alone, so a row has the same bits in any batch."""
    if x.itemsize == 4:  # without tensor cores, spare rows cost time
        tile = Tile(32, 64, 32)
    elif len(weight) >= 8192:
        tile = Tile(128, 128, 64, warps=8)
    else:  # narrower, so that a few rows still reach many multiprocessors
        tile = Tile(64, 64 if len(weight) >= 2048 else 32, 128)
    return multiply(x[None], weight[None], None, bias, tile)[0]


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x, weight, group_stride, column_stride, depth_stride, scales, bias, out, rows, columns,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, NEIGHBOURS: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    group = (tl.program_id(0) // (row_tiles * column_tiles)).to(tl.int64)
    tile = tl.program_id(0) % (row_tiles * column_tiles)
    first, index = tile // (NEIGHBOURS * column_tiles) * NEIGHBOURS, tile % (NEIGHBOURS * column_tiles)
    height = tl.minimum(row_tiles - first, NEIGHBOURS)
    row = ((first + index % height) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (index // height * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row, is_column, row = row < rows, column < columns, group * rows + row
    matrix = weight + group * group_stride + column.to(tl.int64) * column_stride
    if scales is None:
        total = products(x + row * DEPTH, is_row, matrix, depth_stride, is_column, DEPTH, STEP)
    else:
        own_scales = scales + column * ((DEPTH + GROUP - 1) // GROUP)
        total = products(x + row * DEPTH, is_row, matrix, depth_stride, is_column, DEPTH, STEP, own_scales, GROUP)
    if bias is not None:
        total += tl.load(bias + column, is_column, 0.0).to(tl.float32)
    tl.store(out + row * columns + column, total.to(out.dtype.element_ty), is_row & is_column)


@triton.jit
def products(
    rows, is_row, columns, depth_stride, is_column, DEPTH: tl.constexpr, STEP: tl.constexpr,
    scales=None, GROUP: tl.constexpr = 1,
):  # fmt: skip
    """rows: [ROWS, 1]; columns, scales: [1, COLUMNS]. They point to the first terms. Weights take the rows' dtype."""
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for start in range(0, DEPTH, STEP):
        at = start + tl.arange(0, STEP)
        inputs = tl.load(rows + at[None, :], is_row & (at[None, :] < DEPTH), 0.0)
        weights = tl.load(columns + at[:, None] * depth_stride, (at[:, None] < DEPTH) & is_column, 0)
        if scales is None:
            total = tl.dot(inputs, weights.to(inputs.dtype), total, input_precision="ieee")
        else:
            unscaled = tl.dot(inputs, weights.to(inputs.dtype), input_precision="ieee")
            total += unscaled * tl.load(scales + start // GROUP, is_column, 0.0)
    return total

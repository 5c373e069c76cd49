"""What CUDA supplies for `deterministic=True`. No kernel's tile, and so no order of a sum, depends on the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.cuda import experts, matmul
from infer_engines.backends.native.cuda.alignment import aligned
from infer_engines.backends.native.deterministic.mode import NotInvariantError
from infer_engines.backends.native.deterministic.operators import InvariantOperators

_ELEMENTS = 1024  # that a program adds at a time
_ANY_MATMUL = matmul.Tile(32, 32, 32)  # either operand may be the one that holds the tokens


class TritonOperators(InvariantOperators):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return matmul.multiply(self._checked(a), b.mT, None, None, _ANY_MATMUL)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return matmul.linear(self._checked(x), weight, bias)

    def grouped_matmul(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return experts.grouped_mm(self._checked(x), weights, ends.contiguous(), invariant=True)

    def sum_rows(self, x: Tensor) -> Tensor:
        (rows, width), out = self._checked(x).shape, x.new_empty(len(x))
        step = min(triton.next_power_of_2(width), _ELEMENTS)
        together = _ELEMENTS // step
        sum_rows_kernel[(triton.cdiv(rows, together),)](aligned(x), out, rows, width, ROWS=together, STEP=step)
        return out

    def _checked(self, x: Tensor) -> Tensor:
        if x.device.type != self._device.type:
            raise NotInvariantError(
                f"the model sums floats on {x.device.type}, where deterministic=True has no kernels"
            )
        return x


@triton.jit(do_not_specialize=["rows"])
def sum_rows_kernel(x, out, rows, width, ROWS: tl.constexpr, STEP: tl.constexpr):
    row, sums = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.zeros((ROWS, STEP), tl.float32)
    for start in range(0, width, STEP):
        at = start + tl.arange(0, STEP)[None, :]
        sums += tl.load(x + row[:, None] * width + at, (row[:, None] < rows) & (at < width), 0.0)
    tl.store(out + row, tl.sum(sums, 1), row < rows)

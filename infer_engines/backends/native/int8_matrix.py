"""A weight in 8 bits, with a scale for each group of an output's inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from infer_engines import cpu

GROUP = 64  # as in int8.h. With one scale for each output, a draft's probabilities are twice as far off
_ALIGNMENT = 256  # bytes
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 18, 1 << 24  # that are converted at a time


class Int8Matrix(NamedTuple):
    values: Tensor  # [..., outputs, inputs], int8 and contiguous
    scales: Tensor  # [..., outputs, groups], float32 and contiguous. The last group may be short

    @classmethod
    def empty_like(cls, weight: Tensor) -> "Int8Matrix":
        scales = weight.new_empty(*weight.shape[:-1], -(-weight.shape[-1] // GROUP), dtype=torch.float32)
        return cls(weight.new_empty(weight.shape, dtype=torch.int8), scales)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @torch.inference_mode()
    def quantize_(self, weight: Tensor) -> "Int8Matrix":
        inputs = weight.shape[-1]
        rows = max((_CPU_ELEMENTS if weight.is_cpu else _DEVICE_ELEMENTS) // inputs, 1)
        for source, values, scales in zip(*(each.flatten(0, -2).split(rows) for each in (weight, *self)), strict=True):
            groups = functional.pad(source, (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
            scales.copy_(groups.abs().amax(2)).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
            values.copy_((groups / scales[:, :, None]).round_().flatten(1)[:, :inputs])
        return self


def allocate_together(weights: Sequence[Tensor]) -> list[Int8Matrix]:
    """In one buffer, since each alone would be too small for a CPU's huge pages."""
    blanks = [tensor for weight in weights for tensor in Int8Matrix.empty_like(weight.to("meta"))]
    sizes = [blank.nbytes + -blank.nbytes % _ALIGNMENT for blank in blanks]
    buffer = weights[0].new_empty(sum(sizes), dtype=torch.uint8)
    parts = (cpu.prefer_huge_pages_(buffer) if buffer.is_cpu else buffer).split(sizes)
    tensors = [part[: like.nbytes].view(like.dtype).view(like.shape) for part, like in zip(parts, blanks, strict=True)]
    return [*map(Int8Matrix, tensors[::2], tensors[1::2])]

"""A weight in 8 bits, with a scale for each output."""

from typing import NamedTuple

import torch
from torch import Tensor

_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 18, 1 << 24  # that are converted at a time


class Int8Matrix(NamedTuple):
    values: Tensor  # [..., outputs, inputs], int8 and contiguous
    scales: Tensor  # [..., outputs], float32

    @classmethod
    def empty_like(cls, weight: Tensor) -> "Int8Matrix":
        return cls(
            weight.new_empty(weight.shape, dtype=torch.int8), weight.new_empty(weight.shape[:-1], dtype=torch.float32)
        )

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @torch.inference_mode()
    def quantize_(self, weight: Tensor) -> "Int8Matrix":
        rows = max((_CPU_ELEMENTS if weight.is_cpu else _DEVICE_ELEMENTS) // weight.shape[-1], 1)
        tensors = weight.flatten(0, -2), self.values.flatten(0, -2), self.scales.view(-1, 1)
        for source, values, scales in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            scales.copy_(source.abs().amax(1, keepdim=True)).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
            values.copy_((source / scales).round_())
        return self

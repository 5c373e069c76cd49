"""A number for a tensor that changes with any one of its bits, and is the same on every device."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from infer_engines.lora import Weight

_CHUNK = 1 << 20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class BaseFingerprint(NamedTuple):
    """Of one tensor of the base that an adapter was trained on."""

    name: str
    dtype: torch.dtype
    fingerprint: int


def fingerprint(weight: Weight, dtype: torch.dtype) -> int:
    """Of the weight as an engine holds it in `dtype`, and of any LoRA that is kept beside it."""
    loras = [
        (lora.scale, *(_of_tensor(tensor, torch.float32) for tensor in lora.tensors().values()))
        for lora in weight.loras
    ]
    return hash((_of_tensor(weight.tensor, dtype), *loras))  # of numbers alone, so the same in every process


def _of_tensor(tensor: Tensor, dtype: torch.dtype) -> int:
    # Integer sums wrap around and are exact in any order, which floating-point ones are not.
    multipliers = _multipliers().to(tensor.device)
    sums = [
        (chunk.to(dtype).view(_INTEGERS[dtype.itemsize]) * multipliers[: len(chunk)]).sum()
        for chunk in tensor.detach().contiguous().view(-1).split(_CHUNK)
    ]
    return hash((*tensor.shape, *torch.stack(sums).tolist()))


@cache
def _multipliers() -> Tensor:
    """Odd, so that no change to one element can cancel out."""
    return torch.randint(2**62, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu") * 2 + 1

"""How a self-test fails, and the precision to which it holds a model."""

import torch
from torch import nn


class NotNativeError(Exception):
    """Says why, as the end of a sentence about the model."""


class MismatchError(Exception):
    pass


def matmul_precision(device: torch.device, dtype: torch.dtype) -> str:
    """What torch rounds a matmul's operands to, which a trainer may have lowered for the whole process.

    It is measured, because several switches and environment variables set it, and a device may ignore them all.
    """
    if dtype != torch.float32:
        return "16 bits"
    x, weight = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    exact = x.double() @ weight.double().T
    error = (nn.functional.linear(x.to(device), weight.to(device)).cpu() - exact).norm() / exact.norm()
    # It is 3e-7 in float32, 3e-4 in TF32, or 8e-4 if that truncates, and 2e-3 in bfloat16.
    return "float32" if error < 1e-5 else "tf32" if error < 1.5e-3 else "16 bits"

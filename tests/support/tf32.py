"""A trainer's TF32. A CPU has none, so there the operands of torch's matmuls are rounded as a GPU would round them."""

import contextlib

import pytest
import torch

from infer_engines.backends.native.attention import reference


def _rounded(tensor):
    """To 10 bits, by dropping the others, which is the coarser of the two ways in which GPUs do it."""
    if tensor.dtype != torch.float32:
        return tensor
    return (tensor.detach().view(torch.int32) & -(1 << 13)).view(torch.float32)


def _rounding(multiply):
    return lambda x, weight, *others, **options: multiply(_rounded(x), _rounded(weight), *others, **options)


@contextlib.contextmanager
def tf32(device="cpu"):
    """On every thread. The C kernels stay exact, as the Triton kernels do."""
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setattr(torch.nn.functional, "linear", _rounding(torch.nn.functional.linear))
            patch.setattr(torch, "matmul", _rounding(torch.matmul))
            patch.setattr(torch.Tensor, "__matmul__", _rounding(torch.Tensor.__matmul__))
            patch.setattr(reference, "has_fused_attention", lambda device: False)
        else:
            patch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        yield

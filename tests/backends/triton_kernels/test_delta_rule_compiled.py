"""The gated delta rule is compiled for real GPUs, and never run."""

import pytest
import torch

from infer_engines.backends.native.cuda.delta_rule import delta_rule_
from tests.backends.triton_kernels.test_compiled import SHARED_BYTES, compiled  # noqa: F401


@pytest.mark.parametrize(
    ("key_dim", "dtype", "by_channel"), [(128, torch.bfloat16, False), (96, torch.float32, True)], ids=str
)
def test_prefill_and_decode(compiled, key_dim, dtype, by_channel):  # noqa: F811
    for batch, tokens in [(1, 33), (1, 16), (5, 1)]:
        key, value = (torch.empty(batch, tokens, *size, dtype=dtype) for size in [(2, key_dim), (4, 128)])
        g, beta = torch.empty(batch, tokens, 4, *[key_dim] * by_channel), torch.empty(batch, tokens, 4, dtype=dtype)
        delta_rule_(torch.empty(batch, 4, key_dim, 128), key, key, value, g, beta)

    [kernel] = {kernel.hash: kernel for kernel in compiled}.values()  # whatever the batch and the number of tokens
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    assert kernel.metadata.shared <= SHARED_BYTES

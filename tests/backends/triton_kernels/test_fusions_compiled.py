"""The fused kernels are compiled for real GPUs, and never run."""

import pytest
import torch

from infer_engines.backends.native.attention.interface import AttentionOptions
from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import Packer
from infer_engines.backends.native.attention.rotation import Angles
from infer_engines.backends.native.cuda import cache_write, experts, pointwise
from infer_engines.backends.native.fusions.forms import NormForm
from infer_engines.backends.native.scheduler import Sequence, Span
from tests.backends.triton_kernels.test_compiled import SHARED_BYTES, compiled  # noqa: F401

TOKENS = 1, 16, 33  # which must not cost another compilation


def distinct(launched):
    kernels = [*{kernel.hash: kernel for kernel in launched}.values()]
    for kernel in kernels:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert kernel.metadata.shared <= SHARED_BYTES
    return kernels


def test_norms_and_activations(compiled):  # noqa: F811
    for tokens in TOKENS:
        x, heads = (torch.empty(1, tokens, *size, dtype=torch.bfloat16) for size in [(4096,), (8, 128)])
        pointwise.rms_norm(x, x[0, 0], NormForm(0.0, 1e-6, rounds_early=True))
        pointwise.rms_norm(heads, heads[0, 0, 0], NormForm(1.0, 1e-6, is_gated=True), heads)
        pointwise.gated("silu", x, x)
        pointwise.gated("gelu_tanh", x.float(), x.float())
    assert ["ld.global.v4" in kernel.asm["ptx"] for kernel in distinct(compiled)] == [True] * 4


@pytest.mark.parametrize(("rotated", "dtype"), [(128, torch.bfloat16), (32, torch.float32)])
def test_rotary_with_the_cache_write(compiled, rotated, dtype):  # noqa: F811
    cache = KVCache([shape := LayerShape(28, 4, 128, 128, dtype)], 3, torch.device("cpu"))
    for tokens in TOKENS:
        batch = Packer(cache, 8).pack([Span(Sequence([0] * tokens, 0, blocks=[0, 1, 2]), 0, tokens, 0, [])])
        heads = [torch.empty(1, tokens, count, 128, dtype=dtype).transpose(1, 2) for count in (28, 4, 4)]
        angles = Angles(*torch.empty(2, 1, tokens, rotated, dtype=dtype))
        cache_write.store(*heads, cache, 0, batch, AttentionOptions.of(shape, {}, angles))
    [kernel] = distinct(compiled)
    assert "fma.rn.f32" not in kernel.asm["ptx"], "a product is not rounded"


@pytest.mark.parametrize(("dtype", "is_transposed"), [(torch.bfloat16, True), (torch.float32, False)])
def test_grouped_matmul(compiled, dtype, is_transposed):  # noqa: F811
    weight = torch.empty(128, 256, 256, dtype=dtype)
    for tokens in TOKENS:
        x, ends = torch.empty(8 * tokens, 256, dtype=dtype), torch.empty(128, dtype=torch.int32)
        experts.grouped_mm(x, weight.mT if is_transposed else weight, ends)
    [kernel] = distinct(compiled)
    assert ("mma" in kernel.asm["ptx"]) == (dtype is torch.bfloat16), "tensor cores are for 16 bits, and never TF32"
    assert "cp.async" in kernel.asm["ptx"], "the weights are not read in whole vectors"

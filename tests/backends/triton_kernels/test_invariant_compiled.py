"""The batch-invariant kernels and the int8 matmul are compiled for real GPUs, and never run.

A kernel that is compiled once for all batches runs the same machine code for a row in each of them.
"""

import pytest
import torch

from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.cuda import int8, pointwise
from infer_engines.backends.native.cuda.sampling import TritonSampling
from infer_engines.backends.native.fusions.forms import NormForm
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Sequence, Span
from tests.backends.triton_kernels.test_compiled import compiled, spilled_bytes  # noqa: F401
from tests.backends.triton_kernels.test_fusions_compiled import TOKENS, distinct
from tests.support.invariant_kernels import attend, operators_on
from tests.support.sampling import sample_with, sampler_with

OPERATORS = operators_on("cpu")


def rows_of(tokens, width, dtype=torch.bfloat16):
    """Each number of tokens lies at another alignment, and its rows at another distance."""
    return torch.empty(tokens, width + tokens, dtype=dtype)[:, tokens:]


@pytest.mark.parametrize(
    "shape", [LayerShape(16, 8, 128, 128, torch.bfloat16), LayerShape(9, 3, 64, 64, torch.float32)], ids=["16", "32"]
)
def test_prefill_and_decode(compiled, shape, tmp_path):  # noqa: F811
    runner = Runner(KVCache([shape], 4, torch.device("cpu")), attend)
    for tokens in TOKENS:
        spans = [Span(Sequence([0] * tokens, 0, blocks=[0, 1, 2]), 0, tokens, 0, [])]
        counts = shape.heads, shape.kv_heads, shape.kv_heads
        heads = [torch.empty(1, tokens, count, shape.key_dim, dtype=shape.dtype).transpose(1, 2) for count in counts]
        runner.attention(spans, runner.packer.pack(spans)).attend(None, *heads, {})
    *_, attending, merging = kernels = distinct(compiled)
    assert (len(kernels), attending.name, merging.name) == (5, "attend_kernel", "merge_in_order_kernel")
    assert attending.metadata.target.arch != 90 or spilled_bytes(attending, tmp_path) <= 64  # a few scalars
    for instruction in ("ex2.approx", "div.full"):  # the two kernels must round alike
        assert instruction in attending.asm["ptx"]
        assert instruction in merging.asm["ptx"]
    assert "fma" not in merging.asm["ptx"]
    assert ("mma" in attending.asm["ptx"]) == (shape.dtype.itemsize == 2)


def test_matmuls(compiled, tmp_path):  # noqa: F811
    for tokens in TOKENS:
        for columns, dtype in (8192, torch.bfloat16), (2048, torch.bfloat16), (64, torch.bfloat16), (64, torch.float32):
            OPERATORS.linear(rows_of(tokens, 512, dtype), torch.empty(columns, 512, dtype=dtype), None)
    kernels = distinct(compiled)
    assert ["mma" in kernel.asm["ptx"] for kernel in kernels] == [True, True, True, False], "and float32 is never TF32"
    for kernel in kernels:
        assert "cp.async.cg" in kernel.asm["ptx"], "the weights are not read in whole vectors"
        assert spilled_bytes(kernel, tmp_path) == 0


def test_rotary_angles(compiled):  # noqa: F811
    OPERATORS.matmul(torch.empty(1, 64, 1), torch.empty(1, 1, 33))
    assert len(distinct(compiled)) == 1


def test_sums_and_norms(compiled):  # noqa: F811
    for tokens in TOKENS:
        OPERATORS.sum_rows(torch.empty(tokens * 129)[tokens:].view(tokens, 128))
        pointwise.rms_norm(rows_of(tokens, 128), torch.empty(128, dtype=torch.bfloat16), NormForm(0.0, 1e-6))
    assert [kernel.name for kernel in distinct(compiled)] == ["sum_rows_kernel", "rms_norm_kernel"]


def test_draw_beside_a_row_with_a_bias(compiled, monkeypatch):  # noqa: F811
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # no kernel writes the ids
    sampler = sampler_with(TritonSampling(invariant=True), vocab_size=4096)
    for others in [], [sample_with({"logit_bias": {3: 1.0}})]:
        samples = [sample_with({}), *others]
        sampler.advance(torch.empty(len(samples), 4096, dtype=torch.bfloat16), samples)
    assert len(distinct(compiled)) == 1


def test_int8_linear(compiled, tmp_path):  # noqa: F811
    weight, scales = torch.empty(1024, 1024, dtype=torch.int8), torch.empty(1024, 16)
    for dtype in torch.bfloat16, torch.float32:
        for tokens in TOKENS:
            int8.linear(torch.empty(1, tokens, 1024, dtype=dtype), weight, scales, None)
    kernels = distinct(compiled)
    assert ["mma" in kernel.asm["ptx"] for kernel in kernels] == [True, True, False]
    for kernel in kernels:
        assert "cp.async.cg" in kernel.asm["ptx"], "the weights are not read in whole vectors"
        assert spilled_bytes(kernel, tmp_path) == 0

"""The fused kernels and the grouped matmul. On a CPU, Triton's interpreter runs them, in float16 for bfloat16."""

import pytest
import torch

from tests.gpu.monitor import DEVICE
from tests.gpu.support import Oracle, generate, sized
from tests.gpu.target import FAST
from tests.support.architectures import tiny_of
from tests.support.engines import request, rollout

fusions = pytest.importorskip("tests.support.fusions", reason="Triton is not installed")

in_each_dtype = pytest.mark.parametrize("dtype", sized([torch.float32, torch.bfloat16], [torch.float16]), ids=str)


@in_each_dtype
def test_norms_and_activations(dtype):
    for kind in fusions.NORMS:
        fusions.assert_normalises(kind, sized(4096, 80), dtype, DEVICE)
    for name in fusions.ACTIVATIONS:
        fusions.assert_activates(name, dtype, DEVICE)


@in_each_dtype
def test_rotary_with_the_cache_write(dtype):
    for sizes in fusions.HEADS:
        fusions.assert_rotates_and_stores(sizes, dtype, DEVICE)


@in_each_dtype
@pytest.mark.parametrize("may_use_torch", sized([True, False], [False]))
def test_grouped_matmul(monkeypatch, may_use_torch, dtype):
    """So that a GPU on which torch has a kernel also runs ours."""
    if not may_use_torch:
        monkeypatch.setattr(fusions.experts, "has_grouped_mm_kernel", lambda weight: False)
    for is_transposed in (False, True):
        fusions.assert_multiplies_groups(fusions.GROUP_SIZES[0], is_transposed, dtype, DEVICE)


def test_graphs_of_an_moe_in_bfloat16(load):
    """Each token takes all the experts, so that no rounding can send it another way."""
    model = tiny_of("qwen3_moe", num_experts_per_tok=8).to(DEVICE, torch.bfloat16)
    responses, replays = generate(load(model, **FAST), [request(40)], rollout(n=3, max_tokens=9))
    Oracle(model).assert_matches("an MoE", responses)
    assert replays >= 8

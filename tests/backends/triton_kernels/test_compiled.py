"""Each launch that the engine makes is compiled for real GPUs, and never run. The driver is a stand-in."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.cuda.attention import attend
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Sequence, Span

SHARED_BYTES = 99 << 10  # the least that a block gets on any GPU from sm_80 on
SHAPES = [
    LayerShape(16, 8, 128, 128, torch.bfloat16),
    LayerShape(9, 3, 64, 64, torch.float32),
    LayerShape(8, 4, 256, 256, torch.bfloat16, softcap=50.0),
    LayerShape(64, 8, 64, 64, torch.bfloat16, has_sinks=True),
    LayerShape(4, 4, 192, 128, torch.float16),
]


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path):
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    kernels, run = [], JITFunction.run
    monkeypatch.setattr(JITFunction, "run", lambda *a, **k: kernels.append(run(*a, **k | {"warmup": True})))
    yield kernels
    assert {kernel.metadata.target.arch for kernel in kernels} == {request.param}


def spilled_bytes(kernel, folder):
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"{shape.key_dim}-{shape.dtype}")
def test_prefill_and_decode(compiled, shape, tmp_path):
    runner = Runner(KVCache([shape] * 3, 4, torch.device("cpu")), attend)
    sizes = (shape.heads, shape.key_dim), (shape.kv_heads, shape.key_dim), (shape.kv_heads, shape.value_dim)
    options = {"softcap": shape.softcap, "s_aux": torch.empty(shape.heads) if shape.has_sinks else None}
    for tokens in (40, 33, 1):
        spans = [Span(Sequence([0] * tokens, 0, blocks=[0, 1, 2]), 0, tokens, 0, [])]
        attention = runner.attention(spans, runner.packer.pack(spans))
        for window in ({}, {"sliding_window": 21}, {"attention_chunk_size": 1}):
            heads = [torch.empty(1, tokens, *size, dtype=shape.dtype).transpose(1, 2) for size in sizes]
            attention.attend(None, *heads, options | window)

    # Neither the layer, the window, the chunk nor the number of tokens costs another compilation.
    kernels = list({kernel.hash: kernel for kernel in compiled}.values())
    names = ["store_kernel", "compare_tables_kernel", "cut_segments_kernel", "attend_kernel", "merge_kernel"]
    assert [kernel.name for kernel in kernels] == names + ["attend_kernel"] * (shape.dtype == torch.float32)
    for kernel in kernels:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert kernel.metadata.shared <= SHARED_BYTES
        assert kernel.metadata.target.arch != 90 or spilled_bytes(kernel, tmp_path) == 0
    if shape.dtype.itemsize == 2:
        ptx = kernels[names.index("attend_kernel")].asm["ptx"]
        assert "mma" in ptx, "the tensor cores are not used"
        assert "cp.async.cg" in ptx, "the cache is not read in whole vectors"

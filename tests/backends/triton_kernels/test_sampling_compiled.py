"""The sampler's kernels are compiled for real GPUs, and never run."""

import torch

from infer_engines.backends.native.cuda.sampling import TritonSampling
from tests.backends.triton_kernels.test_compiled import SHARED_BYTES, compiled  # noqa: F401
from tests.support.sampling import sample_with, sampler_with


def test_batches(compiled, monkeypatch):  # noqa: F811
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # no kernel writes the ids
    for rows, vocab_size in [(1, 151_936), (16, 151_669)]:
        sampler = sampler_with(TritonSampling(), vocab_size=vocab_size)
        for settings in ({}, {"top_p": 0.9, "temperature": 0.7}, {"repetition_penalty": 1.1}):
            samples = [sample_with(settings) for _ in range(rows)]
            for _ in range(2):
                sampler.advance(torch.empty(rows, 151_936, dtype=torch.bfloat16), samples)

    # Neither the batch, the step, the filters nor the unsampleable ids cost another compilation.
    kernels = list({kernel.hash: kernel for kernel in compiled}.values())
    assert [kernel.name for kernel in kernels] == ["draw_kernel", "penalize_kernel", "draw_kernel"]
    for kernel in kernels:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert kernel.metadata.shared <= SHARED_BYTES

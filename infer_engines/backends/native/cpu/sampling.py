"""The sampler's C kernels, as functions of tensors."""

import torch
from torch import Tensor

from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.sampling.gumbel import BLOCK
from infer_engines.sampling.kernels import Picks, SamplingKernels
from infer_engines.sampling.settings import Settings


class CpuSampling(SamplingKernels):
    def __init__(self, kernels: Kernels) -> None:
        self._dtype = kernels.dtype
        self._penalize = kernels.function("penalize", "ppppp ii i")
        self._draw = kernels.function("draw", "pi pp ppi ii ppp i")

    def rows_at_a_time(self, logits: Tensor) -> int:
        return len(logits)

    def penalize_(self, logits: Tensor, counts: Tensor, rows: Tensor, slots: Tensor, penalties: Tensor) -> None:
        addresses = (each.data_ptr() for each in (logits, counts, rows, slots, penalties))
        self._penalize(*addresses, len(rows), logits.shape[1], torch.get_num_threads())

    def draw(self, logits: Tensor, restricted: Tensor, unsampleable: Tensor | None, settings: Settings) -> Picks:
        (rows, vocab), threads = logits.shape, min(torch.get_num_threads(), len(logits))
        readable = logits if logits.dtype is self._dtype else logits.float()
        banned = None if unsampleable is None else unsampleable.int()
        token_ids = logits.new_empty(rows, dtype=torch.long)
        results = logits.new_empty(3, rows, dtype=torch.float32)
        scratch = results.new_empty(threads, 2, vocab + -vocab % BLOCK)
        self._draw(
            *(readable.data_ptr(), readable.dtype is torch.float32),
            *(None if restricted is logits else restricted.data_ptr(), None if banned is None else banned.data_ptr()),
            *(settings.reals.data_ptr(), settings.integers.data_ptr(), settings.steps, rows, vocab),
            *(token_ids.data_ptr(), results.data_ptr(), scratch.data_ptr(), threads),
        )
        return Picks(token_ids, *results)

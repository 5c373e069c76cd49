"""The sampler's kernels, with ties among the top logprobs in a fixed order, and scores by the same arithmetic."""

import torch
from torch import Tensor

from infer_engines.sampling.kernels import Picks, SamplingKernels
from infer_engines.sampling.settings import Settings

_SCORED_LOGITS = 1 << 24  # at a time


class InvariantSampling(SamplingKernels):
    """Over kernels that compute each row alone."""

    def __init__(self, kernels: SamplingKernels) -> None:
        self._kernels = kernels

    def rows_at_a_time(self, logits: Tensor) -> int:
        return self._kernels.rows_at_a_time(logits)

    def penalize_(self, logits: Tensor, counts: Tensor, rows: Tensor, slots: Tensor, penalties: Tensor) -> None:
        self._kernels.penalize_(logits, counts, rows, slots, penalties)

    def draw(self, logits: Tensor, restricted: Tensor, unsampleable: Tensor | None, settings: Settings) -> Picks:
        return self._kernels.draw(logits, restricted, unsampleable, settings)

    def topk(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Of tied ids, the lowest comes first. torch's order depends on `count`, which is the batch's largest."""
        values, ids = logits.topk(count)
        if not count:
            return values, ids
        is_last = values == values[:, -1:]
        all_ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        tied = torch.where(logits == values[:, -1:], all_ids, logits.shape[1] - 1).topk(count, largest=False).values
        ids = torch.where(is_last, tied.gather(1, (is_last.cumsum(1) - 1).clamp_(min=0)), ids).sort().values
        values, order = logits.gather(1, ids).sort(stable=True, descending=True)
        return values, ids.gather(1, order)

    def score(self, logits: Tensor, targets: Tensor, temperature: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
        size = max(_SCORED_LOGITS // logits.shape[1], 1)
        parts = zip(logits.split(size), targets.split(size), strict=True)
        logprobs, top, ids = zip(*(self._score(*part, temperature, count) for part in parts), strict=True)
        return torch.cat(logprobs), torch.cat(top), torch.cat(ids)

    def _score(self, logits: Tensor, targets: Tensor, temperature: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """A draw in which every id but the target is banned."""
        logits, settings = logits.contiguous(), _Greedy(len(logits), temperature, logits.device)
        forced = torch.full_like(logits, -torch.inf, dtype=torch.float32).scatter_(1, targets[:, None], 0)
        picks = self.draw(logits, forced, None, settings)
        values, ids = self.topk(logits, count)
        top = picks.logprobs_of_top(values, settings.reals[:, 3:])
        return picks.logprobs.masked_fill(picks.token_ids < 0, torch.nan), top, ids


class _Greedy(Settings):
    """All that a kernel reads of the settings, for rows that have no sample."""

    def __init__(self, rows: int, logprobs_temperature: float, device: torch.device) -> None:
        super().__init__([], 0, device)
        self.reals = torch.tensor([[1, 1, 0, logprobs_temperature]] * rows, dtype=torch.float32, device=device)
        self.integers = torch.tensor([[0, 0, 0, 0, 1]] * rows, device=device)

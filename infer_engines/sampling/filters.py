"""Temperature, top-k, top-p and min-p on float32 logits, [rows, vocab], with a setting for each row."""

import torch
from torch import Tensor

from infer_engines.sampling.settings import Settings

_SHORTLIST = 1024  # top-p nearly always ends within this many tokens


def scaled(logits: Tensor, temperatures: Tensor) -> Tensor:
    """temperatures: [rows, 1]. A row at 1 stays as it is, to the bit."""
    # With the largest logit at zero, a tiny temperature cannot overflow.
    return (logits - logits.amax(-1, keepdim=True).masked_fill_(temperatures == 1, 0)).div_(temperatures)


def floors(logits: Tensor, settings: Settings) -> Tensor:
    """The least logit that each row keeps, [rows, 1], so that tied tokens stay together.

    Top-k comes first, then top-p of what is left, then min-p.
    """
    _, top_p, min_p, _ = settings.reals.split(1, -1)
    floor = torch.full_like(min_p, -torch.inf)
    if (rows := settings.top_k_rows) is not None:
        floor[rows] = logits[rows].topk(settings.largest_top_k).values.gather(1, settings.integers[rows, 3:4] - 1)
    if (rows := settings.top_p_rows) is not None:
        left = logits[rows]
        left.masked_fill_(left < floor[rows], -torch.inf)
        floor[rows] = floor[rows].maximum(_nucleus_floor(left, top_p[rows]))
    return floor.maximum(logits.amax(-1, keepdim=True) + min_p.log())


def _nucleus_floor(logits: Tensor, top_p: Tensor) -> Tensor:
    """The logit at which the mass, summed from the top, reaches `top_p`."""
    best, log_sum = logits.topk(min(_SHORTLIST, logits.shape[1])).values, logits.logsumexp(-1, keepdim=True)
    falls_short = (best - log_sum).exp().cumsum(-1) < top_p
    floor = best.gather(1, falls_short.sum(-1, keepdim=True).clamp_(max=best.shape[1] - 1))
    if best.shape != logits.shape and len(flat := falls_short[:, -1].nonzero()[:, 0]):  # this waits for the device
        floor[flat] = _search(logits[flat], (logits[flat] - log_sum[flat]).exp(), top_p[flat])
    return floor


def _search(logits: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """The highest floor that keeps the `target` weight, found bit by bit."""
    rank = torch.full_like(target, -(1 << 31), dtype=torch.long)
    for bit in reversed(range(32)):
        higher = rank + (1 << bit)
        kept = torch.where(logits >= _float_of(higher), weights, 0).sum(-1, keepdim=True)
        rank = torch.where(kept >= target, higher, rank)
    floor = _float_of(rank)
    return floor.masked_fill_(floor.isnan(), -torch.inf)


def _float_of(rank: Tensor) -> Tensor:
    """The float32 values in their order, with 0.0 at rank 0 and NaN beyond the infinities."""
    return torch.where(rank < 0, -(1 << 31) - 1 - rank, rank).int().view(torch.float32)

"""Tensor functions on float32 logits, [rows, vocab], with a setting for each row."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.sampling.jobs import Decoding

_SHORTLIST = 1024  # top-p nearly always ends within this many tokens, and sorting a vocabulary is slow
_MIN_TEMPERATURE = 1e-30  # float32 would round a smaller one to zero


def column(values: Sequence[float], like: Tensor) -> Tensor:
    return devices.send(values, like.device, torch.float32)[:, None]


def indices(values: Sequence[int], like: Tensor) -> Tensor:
    """Indexing a GPU's tensor with a list would wait for the GPU."""
    return devices.send(values, like.device, torch.long)


def scaled(logits: Tensor, temperatures: Sequence[float]) -> Tensor:
    if all(temperature == 1 for temperature in temperatures):
        return logits
    # With the largest logit at zero, a tiny temperature cannot overflow.
    return (logits - logits.amax(-1, keepdim=True)).div_(column(temperatures, logits).clamp_(min=_MIN_TEMPERATURE))


def add_bias_(logits: Tensor, decodings: Sequence[Decoding]) -> None:
    """Some models have no logit for their image token, which then needs no ban."""
    vocab = logits.shape[1]
    entries = [
        (row, token_id, bias)
        for row, decoding in enumerate(decodings)
        for token_id, bias in decoding.logit_bias.items()
        if token_id < vocab
    ]
    if entries:
        rows, token_ids, biases = zip(*entries, strict=True)
        logits[indices(rows, logits), indices(token_ids, logits)] += column(biases, logits)[:, 0]


def penalize_(logits: Tensor, decoding: Decoding, token_ids: list[int], generated: int) -> None:
    """On one row. As in transformers, repetition counts the prompt; as at OpenAI, the other two do not."""
    if (penalty := decoding.repetition_penalty) != 1:
        seen = indices(token_ids, logits)
        before = logits[seen]
        logits[seen] = torch.where(before < 0, before * penalty, before / penalty)
    if generated and (decoding.presence_penalty or decoding.frequency_penalty):
        counts = Counter(token_ids[-generated:])
        amounts = [decoding.presence_penalty + decoding.frequency_penalty * count for count in counts.values()]
        logits[indices([*counts], logits)] -= column(amounts, logits)[:, 0]


def truncates(decoding: Decoding) -> bool:
    return decoding.top_k > 0 or decoding.top_p < 1 or decoding.min_p > 0


def truncated(logits: Tensor, decodings: Sequence[Decoding]) -> Tensor:
    """Top-k, then top-p of what is left, then min-p. Each is a floor on the logit, so tied tokens stay together."""
    vocab = logits.shape[1]
    floor = logits.amax(-1, keepdim=True) + column([decoding.min_p for decoding in decodings], logits).log()
    if rows := [row for row, decoding in enumerate(decodings) if 0 < decoding.top_k < vocab]:
        ranks = [decodings[row].top_k - 1 for row in rows]
        best = logits[at := indices(rows, logits)].topk(max(ranks) + 1).values
        top_k_floor = torch.full_like(floor, -torch.inf)
        top_k_floor[at] = best.gather(1, indices(ranks, logits)[:, None])
        logits = logits.masked_fill(logits < top_k_floor, -torch.inf)
    if rows := [row for row, decoding in enumerate(decodings) if decoding.top_p < 1]:
        top_p = column([decodings[row].top_p for row in rows], logits)
        at = indices(rows, logits)
        shortlist = vocab if devices.is_cuda(logits.device) else min(_SHORTLIST, vocab)  # which needs a host read
        floor[at] = floor[at].maximum(_nucleus_floor(logits[at], top_p, shortlist))
    return logits.masked_fill(logits < floor, -torch.inf)


def _nucleus_floor(logits: Tensor, top_p: Tensor, shortlist: int) -> Tensor:
    """The logit at which the mass, summed from the top, reaches `top_p`: [rows, 1]."""
    best = logits.topk(shortlist).values
    falls_short = (best - logits.logsumexp(-1, keepdim=True)).exp().cumsum(-1) < top_p
    floor = best.gather(1, falls_short.sum(-1, keepdim=True).clamp_(max=shortlist - 1))
    if shortlist < logits.shape[1] and (flat := falls_short[:, -1]).any():
        floor[flat] = _nucleus_floor(logits[flat], top_p[flat], logits.shape[1])
    return floor

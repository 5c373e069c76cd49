"""From the ids and logprobs that another library returns to our tokens and scores."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from infer_engines.backends.base import Failure, ModelInfo, ScoreJob, Scores, Token
from infer_engines.errors import EngineError
from infer_engines.sampling.allowed import allowed_ids
from infer_engines.sampling.constraints.matcher import Bitmask
from infer_engines.sampling.sampler import Sample, Sampler, likeliest, not_finite


def append_token(
    sample: Sample, token_id: int, logprob: float, top: Iterable[tuple[int, float]], cached_tokens: int = 0
) -> Token:
    """Add a token to the sample, and report as much about it as the request asked for. `top` may be in any order."""
    job, top = sample.job, likeliest(top, sample.job.decoding.top_logprobs)
    reported = logprob if job.decoding.logprobs_mode else None
    return Token(job.id, sample.index, token_id, reported, top, sample.append(token_id), cached_tokens)


def check_finite(sample: Sample, logprob: float) -> float:
    """A library's own sampler picks some token even from NaN logits, and only its logprob shows that."""
    if not math.isfinite(logprob):
        raise not_finite(sample.job.id).error
    return logprob


def scores(job: ScoreJob, logprobs: list[float], tops: Iterable[Iterable[tuple[int, float]]]) -> Scores | Failure:
    """`tops` has each position's likeliest ids, in any order. It is read only if the job asks for them."""
    if any(map(math.isnan, logprobs)):
        return not_finite(job.id)
    return Scores(job.id, logprobs, [likeliest(top, job.top_logprobs) for top in tops] if job.top_logprobs else [])


def ended_early(library: str, reason: object) -> EngineError:
    return EngineError(f"{library} ended the request early, with {reason!r}")


class Resampler:
    """A library's own sampler may pick an id that pads the vocabulary or stands for an image.

    Banning those ids would change the logprobs of all the others, so such a token, which is rare, is sampled again.
    """

    def __init__(self, info: ModelInfo) -> None:
        self._vocab_size = info.vocab_size
        self._unsampleable = frozenset(info.unsampleable_ids)
        self._sampler = Sampler(info, torch.device("cpu"))

    def rejects(self, token_id: int) -> bool:
        return token_id in self._unsampleable or token_id >= self._vocab_size

    def allowed(self, sample: Sample) -> Bitmask | int | None:
        self._sampler.give_matcher(sample)
        return allowed_ids(sample)

    def advance(self, sample: Sample, logits: Tensor) -> Token | Failure:
        """Add a token from our sampler to the sample. logits: [1, vocab], on the CPU."""
        return self._sampler.advance(logits, [sample])[0]

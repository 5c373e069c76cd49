"""The sampler's two passes over the vocabulary, in plain PyTorch. The native engine has the same in C and Triton."""

from typing import NamedTuple

import torch
from torch import Tensor

from infer_engines.sampling import filters, gumbel
from infer_engines.sampling.settings import Settings

NOT_FINITE, RULED_OUT = -1, -2  # in place of an id
_CPU_LOGITS = 1 << 20  # at a time. Larger temporaries leave the cache, and cost page faults in every step


class Picks(NamedTuple):
    """Each is [rows]. The logprob of a logit x is (x - the largest) / temperature - log_sum."""

    token_ids: Tensor
    logprobs: Tensor  # in the mode that the row asked for
    log_sums: Tensor  # in that mode too
    floors: Tensor  # on the logits that `filters.scaled` gives

    def logprobs_of_top(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        """logits: [rows, some], from the largest down. It rounds as the kernels do for the chosen id."""
        return (logits.float() - logits[:, :1]) / temperatures - self.log_sums[:, None]


class SamplingKernels:
    def rows_at_a_time(self, logits: Tensor) -> int:
        return max(_CPU_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(logits)

    def penalize_(self, logits: Tensor, counts: Tensor, rows: Tensor, slots: Tensor, penalties: Tensor) -> None:
        """As in transformers, repetition counts the prompt. As at OpenAI, the other two do not.

        logits: [batch, vocab], float32 and contiguous; counts: the table of a `TokenCounts`; rows, slots: [penalized];
        penalties: [penalized, 3], for repetition, presence and frequency.
        """
        places, token_ids = counts[slots].nonzero().unbind(1)  # this waits for the device
        repetition, presence, frequency = penalties[places].unbind(1)
        before, generated = logits[rows[places], token_ids], counts[slots[places], token_ids] // 2
        after = torch.where(before < 0, before * repetition, before / repetition)
        logits[rows[places], token_ids] = torch.where(generated > 0, after - (presence + frequency * generated), after)

    def draw(self, logits: Tensor, restricted: Tensor, unsampleable: Tensor | None, settings: Settings) -> Picks:
        """Draws from `restricted`, which is `logits` itself or a float32 copy after biases, penalties and bans.

        Both are contiguous, and are left as they are. unsampleable: [vocab], bool.
        """
        is_plain = restricted is logits and unsampleable is None and not settings.scales and not settings.truncates
        shaped = shape(restricted, unsampleable, settings)
        if settings.truncates:
            floors = filters.floors(shaped, settings)
            shaped = shaped.masked_fill(shaped < floors, -torch.inf)
        else:
            floors = shaped.new_full((len(shaped), 1), -torch.inf)
        sampled = shaped.log_softmax(-1)
        reported = sampled if is_plain else _reported(logits, sampled, settings)
        token_ids = _choose(sampled, settings)
        logprobs, log_sums = reported.gather(1, token_ids[:, None])[:, 0], -reported.amax(-1)
        failed = sampled[:, 0].isnan() | logprobs.isnan()  # a NaN fills its whole row
        reasons = torch.where(logits.amax(-1).isfinite(), RULED_OUT, NOT_FINITE)
        return Picks(torch.where(failed, reasons, token_ids), logprobs, log_sums, floors[:, 0])

    def topk(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The largest logits of each row, and their ids."""
        return logits.topk(count)

    def score(self, logits: Tensor, targets: Tensor, temperature: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The targets' logprobs, [rows], which are NaN for a row that fails. Then the top `count`, and their ids."""
        logits = logits.float()
        if temperature != 1:
            logits = filters.scaled(logits, logits.new_full((1, 1), temperature))
        logprobs = logits.log_softmax(-1)
        return logprobs.gather(1, targets[:, None])[:, 0], *self.topk(logprobs, count)


def shape(restricted: Tensor, unsampleable: Tensor | None, settings: Settings) -> Tensor:
    """The float32 logits to which the floors apply."""
    shaped = restricted.float() if unsampleable is None else restricted.float().masked_fill(unsampleable, -torch.inf)
    return filters.scaled(shaped, settings.reals[:, :1]) if settings.scales else shaped


def _choose(logprobs: Tensor, settings: Settings) -> Tensor:
    greedy = settings.greedy_rows
    if greedy is not None and len(greedy) == len(logprobs):
        return logprobs.argmax(-1)
    chosen = gumbel.draw(logprobs, settings.noise_keys())
    if greedy is not None:
        chosen[greedy] = logprobs[greedy].argmax(-1)
    return chosen.clamp_(max=logprobs.shape[1] - 1)  # a row of NaN may pick the noise's padding


def _reported(logits: Tensor, sampled: Tensor, settings: Settings) -> Tensor:
    in_use, temperatures = settings.logprobs_temperatures, settings.reals[:, 3:]
    if in_use == {0}:
        return sampled
    reported = (logits.float() if in_use <= {0, 1} else filters.scaled(logits.float(), temperatures)).log_softmax(-1)
    return torch.where(temperatures == 0, sampled, reported) if 0 in in_use else reported

"""What changes a batch's logits before the temperature: biases, penalties, the checkpoint's processors, and bans."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.sampling.allowed import allowed_ids, has_rules
from infer_engines.sampling.constraints.matcher import Bitmask
from infer_engines.sampling.counts import TokenCounts
from infer_engines.sampling.extras import processors_for
from infer_engines.sampling.kernels import SamplingKernels
from infer_engines.sampling.samples import Sample

# [256, 8]: for each byte of a bitmask, the highest that the logits of its ids may be
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


class Restrictions:
    """Its tensors are sent once, and serve for as long as the same samples gain a token in each step."""

    def __init__(self, samples: Sequence[Sample], counts: TokenCounts, kernels: SamplingKernels) -> None:
        self._counts, self._kernels = counts, kernels
        self._copy: Tensor | None = None
        vocab, self._device = counts.table.shape[1], counts.table.device
        decodings = [sample.job.decoding for sample in samples]
        self._with_extras = [row for row, decoding in enumerate(decodings) if decoding.extras]
        self._with_rules = [row for row, sample in enumerate(samples) if has_rules(sample.job)]

        biases = {
            (row, token_id): bias
            for row, decoding in enumerate(decodings)
            for token_id, bias in decoding.logit_bias.items()
            if token_id < vocab  # some models have no logit for their image token, which then needs no ban
        }
        self._biases = (*self._columns([*biases]), self._reals([*biases.values()])) if biases else None

        self._penalized = [row for row, decoding in enumerate(decodings) if decoding.penalizes]
        if rows := self._penalized:
            slots = counts.rows_of([samples[row] for row in rows])
            self._rows, self._slots = self._columns([*zip(rows, slots, strict=True)])
            chosen = (decodings[row] for row in rows)
            self._penalties = self._reals(
                [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in chosen]
            )

        stops = [
            (row, token_id, sample.job.min_tokens - sample.generated, bool(decodings[row].extras))
            for row, sample in enumerate(samples)
            if sample.generated < sample.job.min_tokens
            for token_id in decodings[row].stop_token_ids
            if token_id < vocab
        ]
        self._steps_with_bans = max((steps for _, _, steps, _ in stops), default=0)
        self._stops = self._columns(stops) if stops else ()

    def applied(self, logits: Tensor, samples: Sequence[Sample], step: int) -> Tensor:
        """A float32 copy, or the very same tensor when there is nothing to apply."""
        allowed = {row: ids for row in self._with_rules if (ids := allowed_ids(samples[row])) is not None}
        if not (self._biases or self._penalized or self._with_extras or allowed or step < self._steps_with_bans):
            return logits
        logits = self._copy_of(logits)
        if self._biases:
            rows, token_ids, biases = self._biases
            logits[rows, token_ids] += biases
        if self._penalized:
            self._kernels.penalize_(logits, self._counts.table, self._rows, self._slots, self._penalties)
        for row in self._with_extras:
            _process_(logits[row], samples[row])
        self._ban_(logits, step, allowed)
        return logits

    def count(self, samples: Sequence[Sample], token_ids: Tensor) -> None:
        if self._penalized:
            self._counts.add([samples[row] for row in self._penalized], self._slots, token_ids[self._rows])

    def _copy_of(self, logits: Tensor) -> Tensor:
        """On a CPU, new memory in each step would cost more in page faults than the copy itself."""
        copy = logits.to(torch.float32, copy=True) if self._copy is None else self._copy.copy_(logits)
        self._copy = copy if copy.is_cpu else None
        return copy

    def _ban_(self, logits: Tensor, step: int, allowed: Mapping[int, Bitmask | int]) -> None:
        """The one place where a row loses the ids that it may not take in this step."""
        if step < self._steps_with_bans:
            rows, token_ids, steps, has_extras = self._stops
            is_banned = steps > step
            if self._with_extras:  # an EOS that the checkpoint forces stands
                is_banned &= (has_extras == 0) | (logits.isfinite().sum(-1)[rows] != 1)
            logits[rows, token_ids] = logits[rows, token_ids].masked_fill_(is_banned, -torch.inf)
        if masks := {row: ids for row, ids in allowed.items() if not isinstance(ids, int)}:
            self._keep_(logits, masks)
        if forced := [(row, ids) for row, ids in allowed.items() if isinstance(ids, int)]:
            rows, token_ids = self._columns(forced)
            logits.index_fill_(0, rows, -torch.inf)
            logits[rows, token_ids] = logits.new_zeros(())

    def _keep_(self, logits: Tensor, masks: Mapping[int, Bitmask]) -> None:
        bits = np.full((len(logits), -(-logits.shape[1] // 8)), 255, np.uint8)
        for row, mask in masks.items():
            bits[row, : len(mask)], bits[row, len(mask) :] = mask[: bits.shape[1]], 0
        if logits.is_cpu:  # several times as fast as `masked_fill_`, which is not vectorised
            for row in masks:
                values = logits[row].numpy()
                np.minimum(values, _CEILINGS.take(bits[row], 0).ravel()[: len(values)], out=values)
            return
        banned = np.unpackbits(~bits, axis=1, count=logits.shape[1], bitorder="little").view(np.bool_)
        logits.masked_fill_(devices.send(banned, self._device), -torch.inf)

    def _columns(self, entries: Sequence[tuple[int, ...]]) -> tuple[Tensor, ...]:
        return devices.send([*zip(*entries, strict=True)], self._device, torch.long).unbind()

    def _reals(self, values: Sequence[object]) -> Tensor:
        return devices.send(values, self._device, torch.float32)


def _process_(logits: Tensor, sample: Sample) -> None:
    """transformers' processors take one row's whole history."""
    if sample.extras is None:
        sample.extras = processors_for(sample.job, len(sample.token_ids) - sample.generated, logits.device)
    history = devices.send([sample.token_ids], logits.device, torch.long)
    for process in sample.extras:
        logits.copy_(process(history, logits[None])[0])

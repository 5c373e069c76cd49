"""The device's work for the samples of one batch, step after step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.sampling.counts import TokenCounts
from infer_engines.sampling.kernels import Picks, SamplingKernels, shape
from infer_engines.sampling.masks import Masks
from infer_engines.sampling.restrictions import Restrictions
from infer_engines.sampling.samples import Sample
from infer_engines.sampling.settings import Settings


class Launched(NamedTuple):
    token_ids: Tensor
    table: devices.Download  # [rows, 1 + top logprobs, 2]: ids, each with its logprob
    masks: Masks | None  # of the rows that want one


class Batch:
    """It keeps no sample alive."""

    def __init__(
        self, samples: Sequence[Sample], counts: TokenCounts, unsampleable: Tensor | None, kernels: SamplingKernels
    ) -> None:
        self._settings = Settings(samples, counts.table.shape[1], counts.table.device)
        self._restrictions = Restrictions(samples, counts, kernels)
        self._unsampleable, self._kernels = unsampleable, kernels

    def launch(self, logits: Tensor, samples: Sequence[Sample]) -> Launched:
        settings = self._settings
        restricted = self._restrictions.applied(logits, samples, settings.steps)
        picks = self._kernels.draw(logits, restricted, self._unsampleable, settings)
        token_ids = picks.token_ids.clamp(min=0)
        self._restrictions.count(samples, token_ids)
        settings.steps += 1

        # One table, for one read. float32 holds ids up to 16 million exactly.
        table = torch.stack([picks.token_ids.float(), picks.logprobs], -1)[:, None]
        kept = masks = None
        if settings.mask_rows is not None or (settings.most_top_logprobs and 0 in settings.logprobs_temperatures):
            shaped = shape(restricted, self._unsampleable, settings)
            kept = shaped.masked_fill(shaped < picks.floors[:, None], -torch.inf)
            if settings.mask_rows is not None:
                masks = Masks(kept[settings.mask_rows], settings.largest_top_k)
        if settings.most_top_logprobs:
            table = torch.cat([table, self._top_logprobs(logits, restricted, kept, picks)], 1)
        return Launched(token_ids, devices.Download(table), masks)

    def _top_logprobs(self, logits: Tensor, restricted: Tensor, kept: Tensor | None, picks: Picks) -> Tensor:
        """Ranked before the temperature, as `score` ranks them: the scaling can round two logits to one."""
        reals = self._settings.reals
        is_sampled = reals[:, 3:] == 0
        if kept is not None:
            logits = torch.where(is_sampled, restricted.masked_fill(kept == -torch.inf, -torch.inf), logits)
        values, ids = self._kernels.topk(logits, self._settings.most_top_logprobs)
        temperatures = torch.where(is_sampled, reals[:, :1], reals[:, 3:])
        return torch.stack([ids.float(), picks.logprobs_of_top(values, temperatures)], -1)

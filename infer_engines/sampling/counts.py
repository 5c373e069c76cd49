"""How often each id has come up in each penalized sample, kept on the device from step to step."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.sampling.samples import Sample

_TABLE_BYTES = 256 << 20  # unless one batch needs more


@dataclass(slots=True)
class _Slot:
    row: int
    length: int = -1  # of the token ids that the row has counted


class TokenCounts:
    """A row of `table` has twice an id's count in the answer, plus 1 if the prompt has it.

    A sample keeps its row while other batches run. If the table is full, the one that has waited longest loses it,
    and is counted again when it returns. So is a sample whose ids someone else has changed in number.
    """

    def __init__(self, vocab: int, device: torch.device) -> None:
        self.table = torch.empty(0, vocab, dtype=torch.int32, device=device)
        self._slots: OrderedDict[ref[Sample], _Slot] = OrderedDict()  # the least recently used first

    def assign(self, samples: Sequence[Sample]) -> None:
        """Gives each of a batch's penalized samples a row that is up to date."""
        self._forget([key for key in self._slots if key() is None])
        keys = [*map(ref, samples)]
        for key in filter(self._slots.__contains__, keys):
            self._slots.move_to_end(key)
        if new := [key for key in keys if key not in self._slots]:
            self._slots.update(zip(new, map(_Slot, self._free_rows(len(new), len(keys))), strict=False))
        if stale := [sample for sample in samples if self._slots[ref(sample)].length != len(sample.token_ids)]:
            self._count(stale)

    def rows_of(self, samples: Sequence[Sample]) -> list[int]:
        return [self._slots[ref(sample)].row for sample in samples]

    def add(self, samples: Sequence[Sample], rows: Tensor, token_ids: Tensor) -> None:
        """Counts a token for each sample, which the host need not have read."""
        self.table[rows, token_ids] += 2
        for sample in samples:
            self._slots[ref(sample)].length += 1

    def release(self, samples: Sequence[Sample]) -> None:
        self._forget([*map(ref, samples)])

    def _forget(self, keys: list[ref[Sample]]) -> None:
        for key in keys:
            self._slots.pop(key, None)
        if len(self.table) and not self._slots:
            self.table = self.table.new_empty(0, self.table.shape[1])

    def _free_rows(self, count: int, batch: int) -> list[int]:
        """At least `count`, of which none belongs to the batch."""
        (size, vocab), needed = self.table.shape, len(self._slots) + count
        limit = max(_TABLE_BYTES // (vocab * self.table.itemsize), batch)
        if size < min(needed, limit):
            table = self.table.new_empty(min(max(needed, 2 * size), limit), vocab)
            table[:size] = self.table
            self.table = table
        for _ in range(needed - len(self.table)):
            self._slots.popitem(last=False)
        return sorted({*range(len(self.table))} - {slot.row for slot in self._slots.values()})

    def _count(self, samples: Sequence[Sample]) -> None:
        rows, vocab = self.rows_of(samples), self.table.shape[1]
        prompt: list[int] = []
        distinct, entries = np.empty(0, dtype=np.int64), []
        for sample, row in zip(samples, rows, strict=True):
            start = len(sample.token_ids) - sample.answered
            if sample.token_ids[:start] != prompt:  # the samples of a group are neighbours
                prompt = sample.token_ids[:start]
                distinct = np.fromiter({*prompt}, np.int64)
            answer = np.array([*Counter(sample.token_ids[start:]).items()], dtype=np.int64).reshape(-1, 2)
            token_ids = np.concatenate([distinct, answer[:, 0]])
            amounts = np.concatenate([np.ones_like(distinct), 2 * answer[:, 1]])
            has_logit = token_ids < vocab  # an image token may have none
            entries.append(np.stack([row * vocab + token_ids, amounts])[:, has_logit])
        cells, values = devices.send(np.concatenate(entries, 1), self.table.device)
        self.table.index_fill_(0, devices.send(rows, self.table.device), 0)
        self.table.view(-1).index_add_(0, cells, values.int())
        for sample in samples:
            self._slots[ref(sample)].length = len(sample.token_ids)

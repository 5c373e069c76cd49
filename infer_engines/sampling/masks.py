"""The ids that each token was drawn from, on their way from the device to the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer_engines import devices

_ROOM = 256  # ids beyond top-k, for ties and for rows that have top-p alone


class Masks:
    """Only a shortlist is sent ahead, because finding all the ids would wait for the device."""

    def __init__(self, kept: Tensor, top_k: int) -> None:
        """kept: [rows, vocab], logits that are -inf where an id had no chance"""
        self._survivors = kept > -torch.inf
        best = kept.topk(min(top_k + _ROOM, kept.shape[1]), sorted=False)
        self._shortlist = devices.Download(best.indices.masked_fill_(best.values == -torch.inf, -1))

    def read(self) -> list[NDArray[np.int64]]:
        """For each row, the ids in order."""
        shortlist = self._shortlist.wait().numpy()
        if shortlist.min(1).max() < 0:  # each has room to spare
            return [np.sort(row[row >= 0]) for row in shortlist]
        rows, token_ids = self._survivors.nonzero().cpu().numpy().T
        return np.split(token_ids, np.searchsorted(rows, range(1, len(shortlist))))

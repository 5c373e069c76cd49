"""Block tables that stay on the device, so that a step sends only the entries that have changed."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from infer_engines import devices


class BlockTables:
    """A row for each table, with a copy on the host. The rows move only if a step needs more than they can hold."""

    def __init__(self, device: torch.device, rows: int = 0, width: int = 0) -> None:
        self._allocate(device, rows, width)

    def update(self, tables: Sequence[list[int]]) -> NDArray[np.int64]:
        """Returns where each starts in `on_device`."""
        if len(tables) > len(self._sent) or max(map(len, tables)) > self._width:
            rows, width = max(len(self._sent), 2 * len(tables)), max(self._width, 2 * max(map(len, tables)))
            self._allocate(self.on_device.device, rows, width)
        rows_in_use = self._rows_for([*map(id, tables)])
        # By value, so it does no harm that a new list may get the id of an old one.
        changed = [(row, table) for row, table in zip(rows_in_use, tables, strict=True) if table != self._sent[row]]
        if changed:
            self._send(changed)
        return np.array(rows_in_use, np.int64) * self._width

    def _allocate(self, device: torch.device, rows: int, width: int) -> None:
        self.on_device = torch.zeros(rows * width, dtype=torch.int32, device=device)
        self.on_host = np.zeros(rows * width, np.int32)
        self._width = width
        self._sent: list[list[int]] = [[] for _ in range(rows)]
        self._row_of: dict[int, int] = {}  # by the id of a table, which keeps no sequence alive
        self._free = [*reversed(range(rows))]

    def _rows_for(self, keys: list[int]) -> list[int]:
        row_of = self._row_of
        if new := dict.fromkeys(key for key in keys if key not in row_of):
            if len(new) > len(self._free):
                self._free += [row_of.pop(key) for key in row_of.keys() - keys]
            row_of |= {key: self._free.pop() for key in new}
        return [row_of[key] for key in keys]

    def _send(self, changed: list[tuple[int, list[int]]]) -> None:
        places: list[int] = []
        blocks: list[int] = []
        for row, table in changed:
            indices = _differences(self._sent[row], table)
            places += [row * self._width + index for index in indices]
            blocks += [table[index] for index in indices]
        changes = np.array([places, blocks], np.int32)
        with torch.inference_mode():
            sent = devices.send(changes, self.on_device.device)
            self.on_device[sent[0]] = sent[1]
        self.on_host[changes[0]] = changes[1]
        for row, table in changed:  # last, in case the device is out of memory
            self._sent[row] = table.copy()


def _differences(old: list[int], new: list[int]) -> list[int]:
    appended = range(len(old), len(new))
    if new[: len(old)] == old:
        return [*appended]
    return [*(index for index, (was, now) in enumerate(zip(old, new, strict=False)) if was != now), *appended]

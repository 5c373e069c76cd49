"""Block tables that stay on the device, so that a step sends only the entries that have changed."""

import contextlib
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
        with contextlib.suppress(KeyError):  # in most steps, none is new
            return [row_of[key] for key in keys]
        new = dict.fromkeys(key for key in keys if key not in row_of)
        if len(new) > len(self._free):
            self._free += [row_of.pop(key) for key in row_of.keys() - keys]
        row_of |= {key: self._free.pop() for key in new}
        return [row_of[key] for key in keys]

    def _send(self, changed: list[tuple[int, list[int]]]) -> None:
        places: list[int] = []
        blocks: list[int] = []
        try:
            for row, table in changed:
                for index in _update_(self._sent[row], table):
                    places.append(row * self._width + index)
                    blocks.append(table[index])
            changes = np.array([places, blocks], np.int32)
            with torch.inference_mode():
                sent_places, sent_blocks = devices.send(changes, self.on_device.device).unbind()
                self.on_device.index_put_((sent_places,), sent_blocks)
            self.on_host[changes[0]] = changes[1]
        except BaseException:  # as when the device is out of memory
            for row, _ in changed:
                self._sent[row] = []
            raise


def _update_(old: list[int], new: list[int]) -> Sequence[int]:
    """Makes `old` equal `new`, and returns the indices at which it did not. Mostly `new` has just one more block."""
    appended = range(len(old), len(new))
    old += new[len(old) :]
    if old == new:
        return appended
    replaced = [index for index, (was, now) in enumerate(zip(old, new, strict=False)) if was != now]
    old[:] = new
    return [*replaced, *appended]

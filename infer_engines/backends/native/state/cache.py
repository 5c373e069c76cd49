"""The states of all sequences and snapshots.

Recurrent states are the rows of a pool. Those that decode together are kept in its first rows, so a mixer updates them
in place through one view, at addresses that a graph can keep. A row moves only when the batch changes.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.scheduler import Span, State
from infer_engines.backends.native.state.layout import Place, StateLayout


class StateCache:
    def __init__(self, layout: StateLayout, device: torch.device, rows_for: Callable[[int], int]) -> None:
        """`rows_for` gives the number of rows that go with a number of KV blocks."""
        self.layout = layout
        self.device = device
        self.rows_for = rows_for
        self.pool: dict[tuple[int, Place], Tensor] = {}
        self._owners: list[State | None] = []  # of each row

    def allocate(self, num_blocks: int) -> None:
        rows = self.rows_for(num_blocks)
        with torch.inference_mode():
            self.pool = {
                key: torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype, device=self.device)
                for mixer in self.layout.recurrent
                for key, tensor in mixer.tensors.items()
            }
            self.graph_indices = torch.zeros(2, rows, dtype=torch.int64, device=self.device)
        self._owners = [None] * rows

    def free(self) -> None:
        self.pool, self._owners = {}, []

    @property
    def rows(self) -> int:
        return len(self._owners)

    def begin(self, spans: Sequence[Span]) -> None:
        """Gives each sequence that starts a row, with its snapshot if it has one."""
        starting = [state for span in spans if (state := span.state).row is None]
        self._place([(state.snapshot, state) for state in starting])
        for state in starting:
            state.snapshot = None

    def end(self, spans: Sequence[Span]) -> None:
        """Copies each span's new state to its forks, and to its snapshot."""
        targets = [(span, span.snapshot) for span in spans if span.snapshot]
        targets += [(span, fork.state) for span in spans for fork in span.forks if fork.state]
        self._place([(span.state, target) for span, target in targets])

    def move_to_front(self, states: Sequence[State], rows: int) -> bool:
        """Leaves `states` alone in the first `rows` rows. False if the others have nowhere to go."""
        members = set(states)
        outside = [row for state in states if (row := self.row_of(state)) >= rows]
        others = [row for row, owner in enumerate(self._owners[:rows]) if _holds(owner) and owner not in members]
        if not (outside or others):
            return rows <= self.rows
        free = self._free_rows()
        behind = outside + [row for row in free if row >= rows]
        if rows > self.rows or len(others) > len(behind):
            return False
        in_front = others + [row for row in free if row < rows]
        moves = [*zip(outside, in_front, strict=False), *zip(others, behind, strict=False)]
        self._copy_rows(moves)
        owners = [self._owners[source] for source, _ in moves]
        for source, _ in moves:
            self._owners[source] = None
        for owner, (_, target) in zip(owners, moves, strict=True):
            assert owner is not None
            self._owners[target], owner.row = owner, target
        return True

    @contextlib.contextmanager
    def kept(self, rows: int) -> Iterator[None]:
        """Undoes what the block does to the first rows. The copy is on the host, as the device may be full."""
        used = [row for row, owner in enumerate(self._owners[:rows]) if _holds(owner)]
        index = devices.send(used, self.device, torch.int64)
        saved = [tensor[index].cpu() for tensor in self.pool.values()]
        try:
            yield
        finally:
            for tensor, values in zip(self.pool.values(), saved, strict=True):
                tensor[index] = values.to(self.device)

    @staticmethod
    def row_of(state: State) -> int:
        assert state.row is not None
        return state.row

    def _place(self, pairs: Sequence[tuple[State | None, State]]) -> None:
        """Each new state takes the lowest free row, and starts as a copy of the state that it is paired with."""
        if not pairs:
            return
        copies = []
        for (source, state), row in zip(pairs, self._free_rows()[: len(pairs)], strict=True):
            self._owners[row], state.row = state, row
            if source is not None:
                copies.append((self.row_of(source), row))
            if self.layout.unpaged:
                state.cache = copy.deepcopy(source.cache) if source else self.layout.new_cache()
        self._copy_rows(copies)

    def _free_rows(self) -> list[int]:
        return [row for row, owner in enumerate(self._owners) if not _holds(owner)]

    def _copy_rows(self, copies: Sequence[tuple[int, int]]) -> None:
        if copies and self.pool:
            sources, targets = devices.send(copies, self.device).T
            # The largest first, so that running out of memory leaves no row half moved.
            for tensor in sorted(self.pool.values(), key=lambda each: -each.nbytes):
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))


def _holds(owner: State | None) -> bool:
    return owner is not None and not owner.is_released

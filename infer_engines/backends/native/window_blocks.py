"""The pool of blocks for the layers that have a window, to which a sequence gives back those that it has passed."""

from collections.abc import Callable
from typing import Protocol

from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.window import Window

PASSED = -1  # in a block table, which keeps an entry for each block from the start of its sequence


class Holder(Protocol):
    """What it takes of the scheduler's `Sequence`."""

    window_blocks: list[int]
    reuse_points: tuple[int, ...]
    computed: int


class WindowBlocks:
    def __init__(self, window: Window, full: BlockAllocator, blocks_for: Callable[[int], int]) -> None:
        """`blocks_for` gives the size of this pool for each size of the other layers' pool, which is `full`."""
        self._window = window
        self._blocks_for = blocks_for
        self._block_size = full.block_size
        self.resize(full.num_blocks)

    def resize(self, full_blocks: int) -> None:
        self.allocator = BlockAllocator(self._blocks_for(full_blocks), self._block_size)

    def longest_prefix(self, hashes: list[bytes]) -> int:
        """The most of these blocks from which a sequence could go on. It needs only the last window of them."""
        count = len(hashes)
        for index in reversed(range(count)):
            if index < self._first_read_by(count):
                break
            if not self.allocator.holds(hashes[index]):
                count = index
        return count

    def admit(self, sequence: Holder, hashes: list[bytes], total: int, spare: int) -> bool:
        """Gives it the last window of a published prefix and a block to write to, if there is room for it to run.

        It has `total` blocks' worth of tokens, and must leave `spare` blocks to others.
        """
        passed = self._first_read_by(len(hashes))
        reused = self.allocator.lookup(hashes[passed:])
        fresh = min(total - passed, self._window.blocks(self._block_size)) - len(reused)
        if fresh + self.allocator.count_cached(reused) + spare > self.allocator.available:
            return False
        self.allocator.share(reused)
        sequence.window_blocks = [PASSED] * passed + reused + [self.allocator.allocate()]
        return True

    def extend(self, sequence: Holder, end: int, spare: int) -> int:
        """Gives it blocks for up to `end` tokens, and returns the number of tokens that it has blocks for."""
        table = sequence.window_blocks
        while len(table) * self._block_size < end and self.allocator.available > spare:
            table.append(self.allocator.allocate())
        return min(end, len(table) * self._block_size)

    def fork(self, parent: Holder, fork: Holder) -> None:
        self.allocator.share(_held(parent))
        fork.window_blocks, fork.reuse_points = [*parent.window_blocks], parent.reuse_points

    def release_passed(self, sequence: Holder) -> None:
        """Between steps. A passed block is seldom wanted again, so it is evicted before any other."""
        table = sequence.window_blocks
        index = self._first_read_by(sequence.computed // self._block_size) - 1
        while index >= 0 and table[index] != PASSED:
            is_wanted = any(self._first_read_by(point) <= index < point for point in sequence.reuse_points)
            self.allocator.release([table[index]], evict_first=not is_wanted)
            table[index] = PASSED
            index -= 1

    def release(self, sequence: Holder) -> None:
        self.allocator.release(_held(sequence))
        sequence.window_blocks = []

    def _first_read_by(self, index: int) -> int:
        """The index of the first block that any query in the block at `index` sees."""
        return self._window.first_key(index * self._block_size) // self._block_size


def _held(sequence: Holder) -> list[int]:
    return [block for block in sequence.window_blocks if block != PASSED]

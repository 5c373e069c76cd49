"""Schedules sequences that have a state. A state cannot be rolled back, so a prefix is reused only from a snapshot.

A snapshot is taken where a later request is likely to go on: where a prompt leaves a prefix that another has had, at
the last full block of a prompt, and where a sequence ends.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import islice

from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.scheduler import Scheduler, Sequence, State, Step, bucket_of
from infer_engines.backends.native.window_blocks import WindowBlocks


@dataclass(eq=False, slots=True)
class Snapshot:
    state: State
    length: int
    key: bytes  # the hash of all its tokens
    prefix: bytes  # and of its full blocks


class StatefulScheduler(Scheduler):
    """Running sequences and snapshots share `num_states`. With `grows`, a state also takes a block's bytes a block."""

    def __init__(
        self,
        allocator: BlockAllocator,
        max_num_seqs: int,
        max_batch_tokens: int,
        window: WindowBlocks | None,
        states_for: Callable[[int], int],
        *,
        grows: bool,
    ) -> None:
        super().__init__(allocator, max_num_seqs, max_batch_tokens, window)
        self._states_for = states_for  # by the number of blocks
        self.num_states = states_for(allocator.num_blocks)
        self._grows = grows
        self._snapshots: OrderedDict[Snapshot, None] = OrderedDict()  # least recently used first
        self._by_prefix: dict[bytes, dict[bytes, Snapshot]] = {}
        self._stops: dict[Sequence, list[int]] = {}  # the lengths at which a prefill has yet to leave a snapshot
        self._written: set[Snapshot] = set()  # by this step, so none can be read before the next
        self._read: set[Snapshot] = set()

    def schedule(self) -> Step:
        self._written, self._read = set(), set()
        while self._grows and len(self.running) > max(self._spare_blocks(), 1):
            self._preempt_newest()
        step = super().schedule()
        self._evict()
        return step

    def remove(self, sequence: Sequence) -> None:
        if sequence.state is not None and not sequence.stale and self._publish_tail(sequence):
            self._keep(sequence, sequence.state)
            sequence.state = None
        super().remove(sequence)

    def flush(self) -> None:
        super().flush()
        self._drop_all()

    def resize(self, num_blocks: int) -> None:
        super().resize(num_blocks)
        self.num_states = self._states_for(num_blocks)
        self._drop_all()

    def _release(self, sequence: Sequence) -> None:
        super()._release(sequence)
        self._stops.pop(sequence, None)
        if sequence.state is not None:
            sequence.state.release()
            sequence.state = None

    def _admit_next(self, step: Step) -> Sequence | None:
        """It passes over those that will share what this step computes, and keeps their places free."""
        prefilling = {each.fork_key for each in self._stops if each.prompt is not None and not each.stale}
        for passed, sequence in enumerate(islice(self.waiting, self.max_num_seqs)):
            if passed >= self._vacancies(sequence):
                break
            if sequence.fork_key in prefilling:
                continue
            blocks = self._cached_blocks(sequence)
            if (snapshot := self._find(sequence, len(blocks))) not in self._written:
                return sequence if self._resume(sequence, snapshot, blocks, step) else None
        return None

    def _resume(self, sequence: Sequence, snapshot: Snapshot | None, blocks: list[int], step: Step) -> bool:
        if snapshot and snapshot not in self._read and not self._has_room(snapshot.length, len(sequence.token_ids)):
            if self.running:
                return False
            snapshot = None  # the two would never fit together
        length = snapshot.length if snapshot else 0
        full = length // self._block_size
        tail = self.allocator.lookup([snapshot.key]) if snapshot and length % self._block_size else []
        window_tail = self.window.allocator.lookup([snapshot.key]) if snapshot and tail and self.window else []
        if not self._has_row(beside=snapshot) or not self._admit(sequence, blocks, length):
            return False
        step.copies += [(block, sequence.blocks[full]) for block in tail]
        step.window_copies += [(block, sequence.window_blocks[full]) for block in window_tail]
        if snapshot:
            assert sequence.state is not None
            sequence.state.snapshot = snapshot.state
            self._read.add(snapshot)
            self._snapshots.move_to_end(snapshot)
        stops = {count * self._block_size for count in sequence.reuse_points}
        self._stops[sequence] = sorted(stop for stop in stops if stop > length)
        return True

    def _start(self, sequence: Sequence, shared_blocks: list[int], computed: int) -> None:
        super()._start(sequence, shared_blocks, computed)
        sequence.state = State()

    def _extend(self, sequence: Sequence, step: Step, limit: int | None = None) -> None:
        stops = self._stops.get(sequence)
        super()._extend(sequence, step, stops[0] if stops else None)
        if stops and sequence.computed == stops[0]:
            del stops[0]
            if not sequence.stale and self._has_row() and self._has_room(sequence.computed):
                step.spans[-1].snapshot = state = State()
                self._written.add(self._keep(sequence, state))
        elif sequence.computed == len(sequence.token_ids):
            self._stops.pop(sequence, None)

    def _vacancies(self, sequence: Sequence) -> int:
        # With a whole bucket at most, a graph always finds rows for its padding.
        most = min(self.max_num_seqs, _bucket_below(self.num_states))
        count = min(most, self.num_states - len(self._written | self._read)) - len(self.running)
        if self._grows and self.running:
            blocks = len(sequence.token_ids) // self._block_size + 2
            return max(min(count, (self._spare_blocks() - len(self.running)) // blocks), 0)
        return max(count, 0)

    def _has_row(self, beside: Snapshot | None = None) -> bool:
        return len(self.running) + len({*self._written, *self._read, beside} - {None}) < self.num_states

    def _has_room(self, *lengths: int) -> bool:
        """For more growing states, beside a block that each running sequence may yet take in this step."""
        return not self._grows or sum(map(self._blocks_for, lengths)) + len(self.running) <= self._spare_blocks()

    def _spare_blocks(self) -> int:
        """No two sequences share any of a growing state. This step's snapshots cannot be evicted, so they count."""
        in_use = sum(self._blocks_for(snapshot.length) for snapshot in self._written | self._read)
        return self.allocator.num_blocks - in_use - sum(len(sequence.blocks) for sequence in self.running)

    def _find(self, sequence: Sequence, cached_blocks: int) -> Snapshot | None:
        """The longest whose keys and values are still in the KV cache."""
        size = self._block_size
        for count in range(cached_blocks, -1, -1):
            candidates = self._by_prefix.get(sequence.hash_of(count * size, size), {}).values()
            for snapshot in sorted(candidates, key=lambda each: -each.length):
                length, key = snapshot.length, snapshot.key
                is_prefix = length <= sequence.logits_from and sequence.hash_of(length, size) == key
                if is_prefix and self._has_blocks(sequence, snapshot):
                    return snapshot
        return None

    def _has_blocks(self, sequence: Sequence, snapshot: Snapshot) -> bool:
        """Its partly filled block, and the last window of its full ones."""
        count, rest = divmod(snapshot.length, self._block_size)
        if rest and not all(allocator.holds(snapshot.key) for allocator, _ in self._pools(sequence)):
            return False
        return not self.window or self.window.longest_prefix(sequence.hashes(count, self._block_size)) == count

    def _publish_tail(self, sequence: Sequence) -> bool:
        """Its last, partly filled block, unless a fork may still write there."""
        index, rest = divmod(sequence.computed, self._block_size)
        pools = self._pools(sequence) if rest else []
        if any(allocator.references(table[index]) > 1 for allocator, table in pools):
            return False
        for allocator, table in pools:
            allocator.publish(table[index], sequence.hash_of(sequence.computed, self._block_size))
        return True

    def _keep(self, sequence: Sequence, state: State) -> Snapshot:
        length, size = sequence.computed, self._block_size
        snapshot = Snapshot(state, length, *(sequence.hash_of(at, size) for at in (length, length // size * size)))
        self._by_prefix.setdefault(snapshot.prefix, {})[snapshot.key] = snapshot
        self._snapshots[snapshot] = None
        return snapshot

    def _evict(self) -> None:
        rows = len(self._snapshots) + (bucket_of(len(self.running)) if self.running else 0) - self.num_states
        if rows <= 0 and not self._grows:
            return
        idle = [each for each in self._snapshots if each not in self._read and each not in self._written]
        blocks = sum(self._blocks_for(each.length) for each in idle) - self._spare_blocks() if self._grows else 0
        for snapshot in idle:
            if rows > 0 or blocks > 0:
                rows, blocks = rows - 1, blocks - self._blocks_for(snapshot.length)
                self._drop(snapshot)

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._block_size)

    def _drop(self, snapshot: Snapshot) -> None:
        snapshot.state.release()
        del self._snapshots[snapshot]
        if (siblings := self._by_prefix.get(snapshot.prefix, {})).get(snapshot.key) is snapshot:  # or a newer one is
            del siblings[snapshot.key]
            if not siblings:
                del self._by_prefix[snapshot.prefix]

    def _drop_all(self) -> None:
        for snapshot in [*self._snapshots]:
            self._drop(snapshot)


@cache
def _bucket_below(count: int) -> int:
    return next(size for size in range(count - 1, 0, -1) if bucket_of(size) == size)

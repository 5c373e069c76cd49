"""Decides which tokens each step computes, and in which blocks. Holds no tensors."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from infer_engines.backends.base import Job
from infer_engines.backends.native.blocks import BlockAllocator, hash_block

if TYPE_CHECKING:
    from infer_engines.backends.native.vision.image_embeddings import PromptImages
    from infer_engines.backends.native.window_blocks import WindowBlocks
    from infer_engines.lora import Adapter
    from infer_engines.sampling.sampler import Sample

MAX_SCORED_TOKENS = 1024  # in a step, since each has logits as wide as the vocabulary

_NO_JOB = Job(())  # for the sequences of the self-test and of graph capture


@dataclass(eq=False, slots=True)
class State:
    """Stands for what a sequence or a snapshot keeps beside its blocks. `StateCache` holds the values."""

    snapshot: State | None = None  # to start from
    row: int | None = None
    cache: Any = None  # transformers' own, for the layers that are not paged
    is_released: bool = False

    def release(self) -> None:
        self.is_released, self.cache = True, None


@dataclass(eq=False, slots=True)
class Sequence:
    """All the state of one sample that is being generated, or of one list of tokens that is being scored."""

    token_ids: list[int]  # the last is negative while only the device has it, as an index into `Step.drawn`
    logits_from: int  # the first position whose logits are still wanted
    job: Job = _NO_JOB
    images: PromptImages | None = None
    sample: Sample | None = None  # None if it is scored
    prompt: tuple[int, ...] | None = None  # set while it can still be forked from an equal prompt
    blocks: list[int] = field(default_factory=list)  # its block table
    window_blocks: list[int] = field(default_factory=list)  # and that of the layers with a window, if there are any
    reuse_points: tuple[int, ...] = ()  # the numbers of its blocks from which a later request is likely to go on
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    computed: int = 0  # tokens whose keys and values are in `blocks`, or will be by the end of the step
    drafted: int = 0  # likewise for a draft model that has keys and values of its own
    cached_tokens: int | None = None  # of the prompt, when it first started
    stale: bool = False  # its blocks predate a flush, so nobody else may reuse them
    state: State | None = None  # while it runs, on a model that has any
    room_until: int = 0  # before this position, a token goes to a block that is its own, and does not fill it
    has_ended: bool = False  # a step that was launched before this was known may still have it

    @property
    def fork_key(self) -> Hashable:
        return self.job.adapter, self.job.wants_routing, self.images and self.images.keys, self.prompt

    def table(self, is_windowed: bool) -> list[int]:
        return self.window_blocks if is_windowed else self.blocks

    def hashes(self, count: int, block_size: int) -> list[bytes]:
        """Of its first `count` blocks. They cover the adapter and the images, which also decide what a block holds."""
        self.hash_of(count * block_size, block_size)
        return self.block_hashes[:count]

    def hash_of(self, length: int, block_size: int) -> bytes:
        """Of its first `length` tokens."""
        hashes, (count, rest) = self.block_hashes, divmod(length, block_size)
        for index in range(len(hashes), count):
            hashes.append(hash_block(self._hash_before(index), self._content(index, block_size, block_size)))
        before = self._hash_before(count)
        return hash_block(before, self._content(count, rest, block_size)) if rest else before

    def _hash_before(self, index: int) -> bytes:
        if index:
            return self.block_hashes[index - 1]
        # Only a sequence that wants its routing leaves a record of it beside its blocks.
        return (self.job.adapter.id if self.job.adapter else 0).to_bytes(16) + bytes([self.job.wants_routing])

    def _content(self, index: int, count: int, block_size: int) -> list[int]:
        tokens = self.token_ids[index * block_size : index * block_size + count]
        if self.images:
            tokens += [number for key in self.images.keys if key[0] // block_size == index for number in key]
        return [count, *tokens]


@dataclass(slots=True)
class Span:
    """Positions `start` to `end` of a sequence. Its `forks` have the same tokens and take the same logits."""

    sequence: Sequence
    start: int
    end: int
    logits_from: int
    forks: Collection[Sequence]
    snapshot: State | None = None  # which takes a copy of its state at `end`

    @property
    def state(self) -> State:
        assert self.sequence.state is not None
        return self.sequence.state


@dataclass(slots=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) blocks, copied before the forward pass
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    tokens: int = 0
    scored: int = 0
    drawn: Any = None  # the int32 ids that the step before has left on the device, if the host has not read them

    def by_adapter(self) -> dict[Adapter | None, list[Span]]:
        groups = defaultdict(list)
        for span in self.spans:
            groups[span.sequence.job.adapter].append(span)
        return groups


class Scheduler:
    """First come, first served. When blocks run out the newest sequence gives up its own, and is recomputed later."""

    def __init__(
        self, allocator: BlockAllocator, max_num_seqs: int, max_batch_tokens: int, window: WindowBlocks | None = None
    ) -> None:
        self.allocator = allocator
        self.window = window
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.preemptions = 0
        self._block_size = allocator.block_size
        self.max_num_seqs = max_num_seqs
        self._max_batch_tokens = max_batch_tokens
        self._waiting_by_prompt: dict[Hashable, dict[Sequence, None]] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        if sequence.prompt is not None:
            self._waiting_by_prompt.setdefault(sequence.fork_key, {})[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """It may have been removed already."""
        self._stop_waiting(sequence)
        self._release(sequence)

    def resolve(self, sequence: Sequence, token_id: int) -> None:
        """Gives it the id of its last token, which may have been scheduled already."""
        sequence.token_ids[-1] = token_id
        if (end := sequence.computed) % self._block_size == 0 and end == len(sequence.token_ids):
            self._publish(sequence, end - 1, end)

    def flush(self) -> None:
        self.allocator.forget_prefixes()
        if self.window:
            self.window.allocator.forget_prefixes()
        for sequence in self.running:
            sequence.stale = True

    def resize(self, num_blocks: int) -> None:
        """For a new and empty cache, in which the running sequences are recomputed."""
        while self.running:
            self._preempt_newest()
        self.allocator = BlockAllocator(num_blocks, self._block_size)
        if self.window:
            self.window.resize(num_blocks)

    def too_long(self) -> list[Sequence]:
        """Those that are next to run and would not fit in the whole cache. The caller must remove them."""
        tokens = self.allocator.num_blocks * self._block_size
        return [each for each in (*self.running, *islice(self.waiting, 1)) if len(each.token_ids) > tokens]

    def schedule(self) -> Step:
        """The caller must run the step, or else remove its sequences and flush."""
        step = Step()
        preemptions = self.preemptions
        if self.window:
            for sequence in self.running:
                self.window.release_passed(sequence)
        for sequence in [*self.running]:
            if step.tokens >= self._max_batch_tokens:
                break
            if (start := sequence.computed) < sequence.room_until:  # most tokens, for which `_extend` would do no more
                step.spans.append(Span(sequence, start, start + 1, start, ()))
                step.tokens += 1
                sequence.computed = sequence.logits_from = start + 1
            elif sequence in self.running and self._make_room(sequence, step):
                self._extend(sequence, step)
        while self.waiting and self.preemptions == preemptions and step.tokens < self._max_batch_tokens:
            if (admitted := self._admit_next(step)) is None:
                break
            self._extend(admitted, step)
        return step

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Gives it blocks for up to `end` tokens, as far as they can be spared. Returns the `end` that they reach."""
        spare = len(self.running) - 1
        while len(sequence.blocks) * self._block_size < end and self.allocator.available > spare:
            sequence.blocks.append(self.allocator.allocate())
        end = min(end, len(sequence.blocks) * self._block_size)
        return self.window.extend(sequence, end, spare) if self.window else end

    def advance(self, sequence: Sequence) -> None:
        """Its last token was drafted, so the keys and values of that are in a reserved block already."""
        sequence.computed = sequence.logits_from = end = len(sequence.token_ids)
        self._publish(sequence, end - 1, end)

    def release_reserved(self, sequence: Sequence) -> None:
        """The blocks that no accepted draft has reached."""
        needed = -(-sequence.computed // self._block_size)
        for allocator, table in self._pools(sequence):
            allocator.release(table[needed:])
            del table[needed:]
        sequence.drafted = min(sequence.drafted, sequence.computed)

    def _admit_next(self, step: Step) -> Sequence | None:
        if not self._vacancies(sequence := next(iter(self.waiting))):
            return None
        count = len(cached := self._cached_blocks(sequence))
        if self.window:
            count = self.window.longest_prefix(sequence.hashes(count, self._block_size))
        return sequence if self._admit(sequence, cached, count * self._block_size) else None

    def _vacancies(self, sequence: Sequence) -> int:
        """How many more like it may run."""
        return self.max_num_seqs - len(self.running)

    def _pools(self, sequence: Sequence) -> list[tuple[BlockAllocator, list[int]]]:
        """Each allocator, with the sequence's table of its blocks."""
        full = self.allocator, sequence.blocks
        return [full, (self.window.allocator, sequence.window_blocks)] if self.window else [full]

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        return self.allocator.lookup(sequence.hashes(sequence.logits_from // self._block_size, self._block_size))

    def _admit(self, sequence: Sequence, cached: list[int], computed: int) -> bool:
        """It reuses as many of the `cached` blocks as its `computed` tokens fill."""
        size = self._block_size
        reused, total = cached[: computed // size], -(-len(sequence.token_ids) // size)
        fresh, spare = total - len(reused), len(self.running)
        # A spare block for each running sequence keeps a newcomer from being preempted straight away.
        if fresh + self.allocator.count_cached(reused) + spare > self.allocator.available:
            return False
        if self.window and not self.window.admit(sequence, sequence.hashes(len(reused), size), total, spare):
            return False
        # Where it leaves a prefix that another has had, and the last full block of its prompt.
        sequence.reuse_points = len(cached), sequence.logits_from // size
        self._start(sequence, reused, computed)
        sequence.blocks += [self.allocator.allocate() for _ in range(fresh)]
        return True

    def _start(self, sequence: Sequence, shared_blocks: list[int], computed: int) -> None:
        self._stop_waiting(sequence)
        self.running[sequence] = None
        self.allocator.share(shared_blocks)
        sequence.blocks, sequence.computed = [*shared_blocks], computed
        if sequence.cached_tokens is None:
            sequence.cached_tokens = computed

    def _make_room(self, sequence: Sequence, step: Step) -> bool:
        """Give the sequence a block of its own to write to, in each pool. False if it had to preempt itself."""
        return self._own_block(sequence, sequence.blocks, self.allocator, step.copies) and (
            not self.window
            or self._own_block(sequence, sequence.window_blocks, self.window.allocator, step.window_copies)
        )

    def _own_block(
        self, sequence: Sequence, table: list[int], allocator: BlockAllocator, copies: list[tuple[int, int]]
    ) -> bool:
        index = sequence.computed // self._block_size
        while index == len(table) or allocator.references(table[index]) > 1:
            if not allocator.available:
                if self._preempt_newest() is sequence:
                    return False
            elif index == len(table):
                table.append(allocator.allocate())
            else:
                shared, table[index] = table[index], allocator.allocate()
                copies.append((shared, table[index]))
                allocator.release([shared])
        return True

    def _release(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        self.allocator.release(sequence.blocks)
        if self.window:
            self.window.release(sequence)
        sequence.blocks, sequence.stale = [], False
        sequence.computed = sequence.drafted = sequence.room_until = 0

    def _preempt_newest(self) -> Sequence:
        victim = next(reversed(self.running))
        self._release(victim)
        self.add(victim)
        self.waiting.move_to_end(victim, last=False)
        self.preemptions += 1
        return victim

    def _extend(self, sequence: Sequence, step: Step, limit: int | None = None) -> None:
        start = sequence.computed
        end = min(limit or len(sequence.token_ids), start + self._max_batch_tokens - step.tokens)
        if end > (first := max(start, sequence.logits_from)) + 1:
            end = min(end, first + max(MAX_SCORED_TOKENS - step.scored, 1))
            step.scored += end - first
        if self.window:
            end = self.window.extend(sequence, end, spare=len(self.running) - 1)
        forks = self._fork(sequence) if end == len(sequence.token_ids) else []
        step.spans.append(Span(sequence, start, end, min(max(start, sequence.logits_from), end), forks))
        step.tokens += end - start
        for member in (sequence, *forks):
            member.computed, member.logits_from = end, max(member.logits_from, end)
        if end == len(sequence.token_ids) and end % self._block_size and not forks:
            sequence.room_until = end - end % self._block_size + self._block_size - 1
        # Now, not after the step: each layer stores all of a step's keys before it reads any.
        self._publish(sequence, start, end if sequence.token_ids[end - 1] >= 0 else end - 1)

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        """The blocks that these positions fill."""
        filled = range(start // self._block_size, end // self._block_size)
        if filled and not sequence.stale:
            hashes = [sequence.hash_of((index + 1) * self._block_size, self._block_size) for index in filled]
            for allocator, table in self._pools(sequence):
                for index, block_hash in zip(filled, hashes, strict=True):
                    allocator.publish(table[index], block_hash)

    def _fork(self, parent: Sequence) -> list[Sequence]:
        """Start the waiting sequences with the same prompt on the parent's blocks."""
        if (prompt := parent.prompt) is None:
            return []
        waiting = () if parent.stale else self._waiting_by_prompt.get(parent.fork_key, ())
        parent.prompt = None
        forks = [*waiting][: self._vacancies(parent)]
        for fork in forks:
            self._start(fork, parent.blocks, computed=len(prompt))
            fork.prompt, fork.block_hashes = None, [*parent.block_hashes]
            if self.window:
                self.window.fork(parent, fork)
        return forks

    def _stop_waiting(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            if sequence.prompt is not None:
                group = self._waiting_by_prompt[sequence.fork_key]
                del group[sequence]
                if not group:
                    del self._waiting_by_prompt[sequence.fork_key]


def bucket_of(sequences: int) -> int:
    """The batch size that a graph pads to: 1, 2, 4, 8, then two sizes to a doubling."""
    power = 1 << (sequences - 1).bit_length()
    return power * 3 // 4 if 8 < sequences <= power * 3 // 4 else power

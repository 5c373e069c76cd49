"""Decides which tokens each step computes, and in which blocks. Holds no tensors."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from infer_engines.backends.native.blocks import BlockAllocator, hash_block


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]  # its owner appends each sampled token
    logits_from: int  # the first position whose logits are still wanted
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    computed: int = 0  # tokens whose keys and values are in `blocks`, or will be by the end of the step
    cached_tokens: int | None = None  # of the prompt, when it first started
    prompt: tuple[int, ...] | None = None  # set while it can still be forked from an equal prompt
    adapter_id: int = 0  # blocks are shared only among sequences with the same
    images: tuple[tuple[int, int], ...] = ()  # where each starts, and a number that names its features
    rotary_shift: int = 0  # from the index of a token after its images to that token's rotary position
    stale: bool = False  # its blocks predate a flush, so nobody else may reuse them

    @property
    def fork_key(self) -> Hashable:
        return self.adapter_id, self.images, self.prompt


@dataclass(slots=True)
class Span:
    """Positions `start` to `end` of a sequence. Its `forks` have the same tokens and take the same logits."""

    sequence: Sequence
    start: int
    end: int
    logits_from: int
    forks: list[Sequence]


@dataclass(slots=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) blocks, copied before the forward pass
    tokens: int = 0


class Scheduler:
    """First come, first served. When blocks run out the newest sequence gives up its own, and is recomputed later."""

    def __init__(self, allocator: BlockAllocator, max_num_seqs: int, max_batch_tokens: int) -> None:
        self.allocator = allocator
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
        self._stop_waiting(sequence)
        self.running.pop(sequence, None)
        self.allocator.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.stale = [], 0, False

    def flush(self) -> None:
        self.allocator.forget_prefixes()
        for sequence in self.running:
            sequence.stale = True

    def schedule(self) -> Step:
        """The caller must run the step, or else remove its sequences and flush."""
        step = Step()
        preemptions = self.preemptions
        for sequence in [*self.running]:
            if step.tokens < self._max_batch_tokens and sequence in self.running and self._make_room(sequence, step):
                self._extend(sequence, step)
        while self.waiting and self.preemptions == preemptions and step.tokens < self._max_batch_tokens:
            sequence = next(iter(self.waiting))
            if not self._admit(sequence):
                break
            self._extend(sequence, step)
        return step

    def _admit(self, sequence: Sequence) -> bool:
        if len(self.running) >= self.max_num_seqs:
            return False
        reused = self.allocator.lookup(self._block_hashes(sequence, sequence.logits_from // self._block_size))
        fresh = -(-len(sequence.token_ids) // self._block_size) - len(reused)
        revived = sum(self.allocator.references(block) == 0 for block in reused)
        # A spare block for each running sequence keeps a newcomer from being preempted straight away.
        if fresh + revived + len(self.running) > self.allocator.available:
            return False
        self._start(sequence, reused, computed=len(reused) * self._block_size)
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
        """Give the sequence a block of its own to write to. False if it had to preempt itself."""
        index = sequence.computed // self._block_size
        while index == len(sequence.blocks) or self.allocator.references(sequence.blocks[index]) > 1:
            if not self.allocator.available:
                if self._preempt_newest() is sequence:
                    return False
            elif index == len(sequence.blocks):
                sequence.blocks.append(self.allocator.allocate())
            else:
                shared, sequence.blocks[index] = sequence.blocks[index], self.allocator.allocate()
                step.copies.append((shared, sequence.blocks[index]))
                self.allocator.release([shared])
        return True

    def _preempt_newest(self) -> Sequence:
        victim = next(reversed(self.running))
        self.remove(victim)
        self.add(victim)
        self.waiting.move_to_end(victim, last=False)
        self.preemptions += 1
        return victim

    def _extend(self, sequence: Sequence, step: Step) -> None:
        start = sequence.computed
        end = min(len(sequence.token_ids), start + self._max_batch_tokens - step.tokens)
        forks = self._fork(sequence) if end == len(sequence.token_ids) else []
        step.spans.append(Span(sequence, start, end, min(max(start, sequence.logits_from), end), forks))
        step.tokens += end - start
        for member in (sequence, *forks):
            member.computed, member.logits_from = end, max(member.logits_from, end)
        # Published now, not after the step: each layer stores all of a step's keys before it reads any.
        filled = range(start // self._block_size, end // self._block_size)
        if filled and not sequence.stale:
            block_hashes = self._block_hashes(sequence, filled.stop)
            for index in filled:
                self.allocator.publish(sequence.blocks[index], block_hashes[index])

    def _fork(self, leader: Sequence) -> list[Sequence]:
        """Start the waiting sequences with the same prompt on the leader's blocks."""
        waiting = self._waiting_by_prompt.get(leader.fork_key, ())
        prompt, leader.prompt = leader.prompt, None
        if prompt is None or leader.stale:
            return []
        twins = [*waiting][: self.max_num_seqs - len(self.running)]
        for twin in twins:
            self._start(twin, leader.blocks, computed=len(prompt))
            twin.prompt, twin.block_hashes = None, [*leader.block_hashes]
        return twins

    def _stop_waiting(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            if sequence.prompt is not None:
                twins = self._waiting_by_prompt[sequence.fork_key]
                del twins[sequence]
                if not twins:
                    del self._waiting_by_prompt[sequence.fork_key]

    def _block_hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        block_hashes, size = sequence.block_hashes, self._block_size
        for index in range(len(block_hashes), count):
            tokens = sequence.token_ids[index * size : (index + 1) * size]
            tokens += [number for image in sequence.images if image[0] // size == index for number in image]
            block_hashes.append(
                hash_block(block_hashes[-1] if block_hashes else sequence.adapter_id.to_bytes(16), tokens)
            )
        return block_hashes[:count]

"""Decides which tokens each step computes, and in which blocks. Holds no tensors."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from infer_engines.backends.base import Job
from infer_engines.backends.native.blocks import BlockAllocator, hash_block

if TYPE_CHECKING:
    from infer_engines.backends.native.vision.image_embeddings import PromptImages
    from infer_engines.lora import Adapter
    from infer_engines.sampling.sampler import Sample

_NO_JOB = Job(())  # for the sequences of the self-test and of graph capture


@dataclass(eq=False, slots=True)
class Sequence:
    """All the state of one sample that is being generated, or of one list of tokens that is being scored."""

    token_ids: list[int]  # the same list as its sample's, to which the sampler appends
    logits_from: int  # the first position whose logits are still wanted
    job: Job = _NO_JOB
    images: PromptImages | None = None
    sample: Sample | None = None  # None if it is scored
    prompt: tuple[int, ...] | None = None  # set while it can still be forked from an equal prompt
    blocks: list[int] = field(default_factory=list)  # its block table
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    computed: int = 0  # tokens whose keys and values are in `blocks`, or will be by the end of the step
    cached_tokens: int | None = None  # of the prompt, when it first started
    stale: bool = False  # its blocks predate a flush, so nobody else may reuse them

    @property
    def fork_key(self) -> Hashable:
        return self.job.adapter, self.images and self.images.keys, self.prompt

    def hashes(self, count: int, block_size: int) -> list[bytes]:
        """Of its first `count` blocks. They cover the adapter and the images, which also decide what a block holds."""
        hashes, adapter_id = self.block_hashes, self.job.adapter.id if self.job.adapter else 0
        for index in range(len(hashes), count):
            tokens = self.token_ids[index * block_size : (index + 1) * block_size]
            if self.images:
                tokens += [number for key in self.images.keys if key[0] // block_size == index for number in key]
            hashes.append(hash_block(hashes[-1] if hashes else adapter_id.to_bytes(16), tokens))
        return hashes[:count]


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

    def by_adapter(self) -> dict[Adapter | None, list[Span]]:
        groups = defaultdict(list)
        for span in self.spans:
            groups[span.sequence.job.adapter].append(span)
        return groups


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
        """It may have been removed already."""
        self._stop_waiting(sequence)
        self.running.pop(sequence, None)
        self.allocator.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.stale = [], 0, False

    def flush(self) -> None:
        self.allocator.forget_prefixes()
        for sequence in self.running:
            sequence.stale = True

    def resize(self, num_blocks: int) -> None:
        """For a new and empty cache, in which the running sequences are recomputed."""
        while self.running:
            self._preempt_newest()
        self.allocator = BlockAllocator(num_blocks, self._block_size)

    def too_long(self) -> list[Sequence]:
        """Those that are next to run and would not fit in the whole cache. The caller must remove them."""
        tokens = self.allocator.num_blocks * self._block_size
        return [each for each in (*self.running, *islice(self.waiting, 1)) if len(each.token_ids) > tokens]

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
        reused = self.allocator.lookup(sequence.hashes(sequence.logits_from // self._block_size, self._block_size))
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
            hashes = sequence.hashes(filled.stop, self._block_size)
            for index in filled:
                self.allocator.publish(sequence.blocks[index], hashes[index])

    def _fork(self, parent: Sequence) -> list[Sequence]:
        """Start the waiting sequences with the same prompt on the parent's blocks."""
        if (prompt := parent.prompt) is None:
            return []
        waiting = () if parent.stale else self._waiting_by_prompt.get(parent.fork_key, ())
        parent.prompt = None
        forks = [*waiting][: self.max_num_seqs - len(self.running)]
        for fork in forks:
            self._start(fork, parent.blocks, computed=len(prompt))
            fork.prompt, fork.block_hashes = None, [*parent.block_hashes]
        return forks

    def _stop_waiting(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            if sequence.prompt is not None:
                group = self._waiting_by_prompt[sequence.fork_key]
                del group[sequence]
                if not group:
                    del self._waiting_by_prompt[sequence.fork_key]

"""`StatefulScheduler` and the rows of `StateCache` under random traffic. A state is the tokens that it has seen."""

import random
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from infer_engines.backends.base import Job
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.scheduler import Sequence, Span, State, bucket_of
from infer_engines.backends.native.state.cache import StateCache
from infer_engines.backends.native.state.mixers import decodes
from infer_engines.backends.native.state.scheduler import StatefulScheduler
from infer_engines.backends.native.window import FULL, Window
from infer_engines.backends.native.window_blocks import WindowBlocks
from infer_engines.lora import Adapter, AdapterWeights

BLOCK = 4
LONGEST = 28
JOBS = Job(()), Job((), adapter=Adapter(AdapterWeights({}, {})))
WINDOWS = Window(sliding=5), Window(chunk=6)
GARBAGE = -1


class FakeEngine:
    """A row, an unpaged cache and a slot each hold the number of an entry in `seen`: its job, tokens and version."""

    def __init__(self, rng, grows):
        self.rng, self.grows = rng, grows
        rows = rng.choice([2, 3, 5, 9, 20])
        mixers = [SimpleNamespace(tensors={"row": torch.zeros(1, dtype=torch.int64)})]
        layout = SimpleNamespace(recurrent=mixers, unpaged=grows, new_cache=list)
        self.states = StateCache(layout, torch.device("cpu"), lambda blocks: rows)
        allocator, window = BlockAllocator(rng.choice([8, 14, 60]), BLOCK), rng.choice([None, None, *WINDOWS])
        extra = rng.choice([0, 4, 30])
        pool = window and WindowBlocks(window, allocator, lambda blocks: window.blocks(BLOCK) + extra)
        self.layers = {False: FULL} | ({True: window} if window else {})  # by whether their blocks are the window's
        limits = rng.choice([1, 3, 16]), rng.choice([1, 5, 64])
        self.scheduler = StatefulScheduler(allocator, *limits, pool, self.states.rows_for, grows=grows)
        self.seen, self.version, self.resumed = [], 0, 0
        self.final_length, self.oldest_version = {}, {}
        self.texts = [tuple(rng.choices((0, 1), k=18)) for _ in range(2)]
        self.empty_the_cache()

    def add(self):
        """A group of samples, or a text to score. It may go on from an earlier answer."""
        rng, job = self.rng, self.rng.choice([JOBS[0], *JOBS])
        text = rng.choice([*self.texts[:2], *self.texts[-3:]])
        prompt = (*text[: rng.choice([rng.randint(0, 18), LONGEST - 4])], *rng.choices((0, 1), k=rng.randint(1, 2)))
        if rng.random() < 0.2:
            sequences = [Sequence([*prompt], rng.randrange(len(prompt)), job)]
        else:
            sequences = [Sequence([*prompt], len(prompt) - 1, job, prompt=prompt) for _ in range(rng.choice([1, 1, 4]))]
        for sequence in sequences:
            answer = rng.randint(1, 10) if sequence.prompt else 0
            self.final_length[sequence] = min(len(prompt) + answer, LONGEST)
            self.oldest_version[sequence] = self.version
            self.scheduler.add(sequence)

    def remove(self, sequence):
        del self.final_length[sequence]
        self.texts.append(tuple(sequence.token_ids))
        self.scheduler.remove(sequence)

    def update_weights(self):
        self.version += 1
        self.scheduler.flush()

    def empty_the_cache(self):
        self.slots = {}
        self.states.allocate(blocks := self.scheduler.allocator.num_blocks)
        self.rows.fill_(GARBAGE)
        self.scheduler.resize(blocks)

    @property
    def rows(self):
        return self.states.pool["row"]

    def step(self, may_fail=True):
        step = self.scheduler.schedule()
        assert step.tokens > 0
        before = dict(self.slots)
        for layer, copies in ((False, step.copies), (True, step.window_copies)):
            for source, target in copies:
                self.slots |= {(layer, target, at): before.get((layer, source, at)) for at in range(BLOCK)}
        failed, done = [], []
        for spans in step.by_adapter().values():
            self.states.begin(spans)
            if may_fail and self.rng.random() < 0.02:
                self.rows[[span.state.row for span in spans]] = GARBAGE
                failed += [sequence for span in spans for sequence in (span.sequence, *span.forks)]
            else:
                self.forward(spans)
                self.states.end(spans)
                done += spans
            self.audit_memory()
        for span in done:
            self.sample(span)
        if failed:
            self.scheduler.flush()
        for sequence in failed:
            self.remove(sequence)
        self.audit_what_is_kept()

    def forward(self, spans):
        decoding = [span.state for span in spans if decodes(span)]
        front = bucket_of(len(spans)) if len(decoding) == len(spans) else len(decoding)
        if not self.states.move_to_front(decoding, front):
            self.states.move_to_front(decoding, front := len(decoding))
        assert all(state.row < front for state in decoding)
        self.rows[sorted({*range(front)} - {state.row for state in decoding})] = GARBAGE  # as a graph's padding does
        for span in spans:
            sequence, state, version = span.sequence, span.state, self.version
            if span.start:
                self.audit(number := int(self.rows[state.row]), sequence, span.start)
                *_, version = self.seen[number]  # what follows from a stale state is stale
            if self.grows:
                assert state.cache == sequence.token_ids[: span.start]
                state.cache += sequence.token_ids[span.start : span.end]
            for position in range(span.start, span.end):
                self.slots |= {slot(layer, sequence, position): len(self.seen) for layer in self.layers}
                self.seen.append((sequence.job, sequence.token_ids[: position + 1], version))
            self.rows[state.row] = len(self.seen) - 1
        for span, (layer, window) in product(spans, self.layers.items()):
            for position in range(window.first_key(span.start), span.end):
                self.audit(self.slots[slot(layer, span.sequence, position)], span.sequence, position + 1)

    def sample(self, span):
        for sequence in (span.sequence, *span.forks) if span.end == len(span.sequence.token_ids) else ():
            assert (sequence.job, sequence.token_ids) == (span.sequence.job, span.sequence.token_ids[: span.end])
            if span.end < self.final_length[sequence]:
                sequence.token_ids.append(self.rng.randrange(2))
            if len(sequence.token_ids) == self.final_length[sequence]:
                self.resumed += sequence is span.sequence and sequence.cached_tokens > 0
                self.remove(sequence)

    def audit(self, number, sequence, length):
        assert number != GARBAGE
        job, tokens, version = self.seen[number]
        assert (job, tokens) == (sequence.job, sequence.token_ids[:length])
        assert version >= self.oldest_version[sequence]

    def audit_what_is_kept(self):
        """Whether or not a later sequence happens to read it."""
        for snapshot in self.scheduler._snapshots:
            _, tokens, version = self.seen[int(self.rows[snapshot.state.row])]
            assert (len(tokens), version) == (snapshot.length, self.version)
        published = [*self.scheduler.allocator._block_of.values()]
        assert len(published) == len(set(published)), "a block has two hashes"

    def audit_memory(self):
        held = sum(len(owner.cache) for owner in self.states._owners if owner and owner.cache)
        assert held <= self.scheduler.allocator.num_blocks * BLOCK


def slot(layer, sequence, position):
    return layer, sequence.table(layer)[position // BLOCK], position % BLOCK


def run_traffic(seed, grows):
    engine = FakeEngine(rng := random.Random(seed), grows)
    for _ in range(120):
        if (action := rng.random()) < 0.15:
            engine.add()
        elif action < 0.17:
            engine.update_weights()
        elif action < 0.18:
            engine.empty_the_cache()
        elif action < 0.24 and engine.final_length:
            engine.remove(rng.choice([*engine.final_length]))
        elif engine.final_length:
            engine.step()
    for _ in range(2000):
        if engine.final_length:
            engine.step(may_fail=False)
    scheduler = engine.scheduler
    assert (len(engine.final_length), len(scheduler.running), len(scheduler.waiting)) == (0, 0, 0)
    scheduler.flush()
    assert scheduler.allocator.available == scheduler.allocator.num_blocks
    assert len(engine.states._free_rows()) == engine.states.rows
    return engine.resumed


@pytest.mark.parametrize("grows", [False, True], ids=["fixed", "growing"])
@pytest.mark.parametrize("first_seed", range(0, 60, 20))
def test_random_traffic_reads_only_its_own_states_and_stays_within_the_budget(first_seed, grows):
    with torch.inference_mode():
        resumed = [run_traffic(seed, grows) for seed in range(first_seed, first_seed + 20)]
    assert sum(resumed) > 20


def test_move_that_runs_out_of_memory_leaves_every_row_whole(monkeypatch):
    """The row that makes way belongs to a sequence outside the pass, which goes on after the failure."""

    def select(tensor, dim, index):
        if tensor.shape[1] > 1:
            raise torch.OutOfMemoryError
        return tensor[index]

    mixers = [SimpleNamespace(tensors={"conv": torch.zeros(1, 1), "recurrent": torch.zeros(1, 8)})]
    states = StateCache(SimpleNamespace(recurrent=mixers, unpaged=[]), torch.device("cpu"), lambda blocks: 2)
    spans = [Span(Sequence([0], 0, state=State()), 0, 1, 0, []) for _ in range(2)]
    with torch.inference_mode():
        states.allocate(1)
        states.begin(spans)
        for tensor in states.pool.values():
            tensor[0], tensor[1] = 0, 1
        monkeypatch.setattr(torch.Tensor, "index_select", select)
        with pytest.raises(torch.OutOfMemoryError):
            states.move_to_front([spans[1].state], 1)
    assert not any(tensor[spans[0].state.row].any() for tensor in states.pool.values())

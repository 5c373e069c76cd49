"""The scheduler and allocator under random traffic, on a fake model whose cache can be audited."""

import random
from collections import Counter

import pytest

from infer_engines.backends.native.attention.reference import bucketed, find_segments
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.scheduler import Scheduler, Sequence
from infer_engines.backends.native.window import FULL, Window
from infer_engines.backends.native.window_blocks import PASSED, WindowBlocks

BLOCK = 4


class FakeEngine:
    """A slot holds the whole prefix that was computed into it, so a wrong, stale or overwritten one cannot pass."""

    def __init__(self, num_blocks, max_num_seqs, max_batch_tokens, window=None, window_blocks=0):
        """With a `window`, it has a second layer, whose blocks are a pool of their own."""
        allocator, self.window = BlockAllocator(num_blocks, BLOCK), window
        pool = window and WindowBlocks(window, allocator, lambda _: window_blocks)
        self.scheduler = Scheduler(allocator, max_num_seqs, max_batch_tokens, pool)
        self.max_batch_tokens = max_batch_tokens
        self.slots = {False: {}, True: {}}  # by whether they are the window's
        self.final_length = {}
        self.oldest_version = {}  # of the keys that each sequence may read
        self.version = 0
        self.computed = 0

    def add(self, prompt, answer_length):
        sequence = Sequence(list(prompt), logits_from=len(prompt) - 1, prompt=prompt)
        self.final_length[sequence] = len(prompt) + answer_length
        self.oldest_version[sequence] = self.version
        self.scheduler.add(sequence)

    def remove(self, sequence):
        del self.final_length[sequence]
        self.scheduler.remove(sequence)

    def update_weights(self):
        self.version += 1
        self.scheduler.flush()

    def step(self, next_token, window=FULL):
        step = self.scheduler.schedule()
        assert 0 < step.tokens <= self.max_batch_tokens
        assert len(self.scheduler.running) <= self.scheduler.max_num_seqs
        self.computed += step.tokens
        self.run_layer(step, step.copies, window, False)
        if self.window:
            self.run_layer(step, step.window_copies, self.window, True)

        for span in step.spans:
            for sequence in (span.sequence, *span.forks) if span.logits_from < span.end else ():
                assert sequence.token_ids == span.sequence.token_ids[: span.end]
                assert span.logits_from == span.end - 1
                self.audit_cache(sequence, sequence.blocks, range(span.end), False)
                sequence.token_ids.append(next_token())
                if len(sequence.token_ids) == self.final_length[sequence]:
                    self.remove(sequence)
        self.audit_references(self.scheduler.allocator, False)
        if self.window:
            self.audit_references(self.scheduler.window.allocator, True)

    def run_layer(self, step, copies, window, is_windowed):
        before = dict(slots := self.slots[is_windowed])  # all copies read the cache as it was
        for source, target in copies:
            slots |= {(target, offset): before.get((source, offset)) for offset in range(BLOCK)}
        rows = [(span.sequence, position) for span in step.spans for position in range(span.start, span.end)]
        for sequence, position in rows:
            slots[slot(sequence.table(is_windowed), position)] = sequence.token_ids[: position + 1], self.version
        self.audit_attention(step, rows, window, is_windowed)

    def audit_references(self, allocator, is_windowed):
        tables = [sequence.table(is_windowed) for sequence in self.scheduler.running]
        held = Counter(block for table in tables for block in table if block != PASSED)
        assert all(allocator.references(block) == held[block] for block in range(allocator.num_blocks))
        assert allocator.available == allocator.num_blocks - len(held)

    def audit_attention(self, step, rows, window, is_windowed):
        """Each query reads each key that it may see exactly once."""
        read = [[] for _ in rows]
        positions = [position for _, position in rows]
        for bucket in bucketed(find_segments(step.spans, positions, BLOCK, window, is_windowed)):
            for segment in bucket:
                assert PASSED not in segment.blocks[segment.start // BLOCK : (segment.end - 1) // BLOCK + 1]
                for row in segment.rows:
                    sequence, position = rows[row]
                    keys = [
                        key
                        for key in range(segment.start, segment.end)
                        if window.first_key(position) <= key <= position
                    ]
                    self.audit_cache(sequence, segment.blocks, keys, is_windowed)
                    read[row] += keys
        for keys, (_, position) in zip(read, rows, strict=True):
            assert sorted(keys) == list(range(window.first_key(position), position + 1))

    def audit_cache(self, sequence, blocks, positions, is_windowed):
        for position in positions:
            prefix, version = self.slots[is_windowed][slot(blocks, position)]
            assert prefix == sequence.token_ids[: position + 1]
            assert version >= self.oldest_version[sequence]

    def drain(self, next_token):
        for _ in range(10_000):
            if not self.final_length:
                return
            self.step(next_token)
        raise AssertionError("some sequence never finished")


def slot(blocks, position):
    return blocks[position // BLOCK], position % BLOCK


@pytest.mark.parametrize("seed", range(120))
def test_random_traffic_reads_only_its_own_keys_and_leaks_no_block(seed):
    rng = random.Random(seed)
    window = rng.choice([Window(sliding=1), Window(sliding=5), Window(sliding=7), Window(chunk=6)])
    pool = (window, window.blocks(BLOCK) + rng.choice([0, 4, 30])) if seed % 2 else ()
    engine = FakeEngine(rng.choice([8, 12, 60]), rng.choice([1, 3, 16]), rng.choice([1, 5, 64]), *pool)
    stems = [tuple(rng.choices((0, 1), k=18)) for _ in range(3)]

    def next_token():
        return rng.randrange(2)  # so few that answers often grow into other sequences' prefixes

    for _ in range(150):
        if (action := rng.random()) < 0.2:
            prompt = rng.choice(stems)[: rng.randint(1, 18)]
            for _ in range(rng.choice([1, 1, 4])):
                engine.add(prompt, rng.randint(1, 14))
        elif action < 0.23:
            engine.update_weights()
        elif action < 0.35 and engine.final_length:
            engine.remove(rng.choice([*engine.final_length]))
        elif engine.final_length:
            engine.step(next_token, window=rng.choice([FULL, Window(sliding=3), Window(sliding=9), Window(chunk=6)]))
    engine.drain(next_token)
    scheduler = engine.scheduler
    assert (len(scheduler.running), len(scheduler.waiting)) == (0, 0)
    assert scheduler.allocator.available == scheduler.allocator.num_blocks


def test_prompt_and_common_prefix_are_each_computed_once():
    engine = FakeEngine(num_blocks=100, max_num_seqs=64, max_batch_tokens=16)
    for ending in (7, 8, 7):
        for _ in range(8):
            engine.add((*range(20), ending, ending), answer_length=1)
    engine.drain(lambda: 0)
    assert engine.computed == 20 + 2 + 2


def test_decoding_reads_a_shared_prefix_once():
    engine = FakeEngine(num_blocks=100, max_num_seqs=64, max_batch_tokens=64)
    for ending in (7, 8):
        for _ in range(8):
            engine.add((*range(20), *[ending] * 8), answer_length=5)
    engine.step(lambda: 0)
    spans = engine.scheduler.schedule().spans
    segments = find_segments(spans, [span.start for span in spans], BLOCK, FULL)
    assert Counter((len(segment.rows), segment.keys) for segment in segments) == {(16, 20): 1, (8, 8): 2, (1, 1): 16}


def test_quarter_of_the_wanted_cache_does_not_thrash():
    """The worst case: short prompts, so that all are let in, and answers that never end early."""
    sequences, prompt, answer = 32, 4, 60
    engine = FakeEngine(sequences * (prompt + answer) // BLOCK // 4, max_num_seqs=64, max_batch_tokens=256)
    for number in range(sequences):
        engine.add((number,) * prompt, answer)
    engine.drain(lambda: 0)
    assert 0 < engine.scheduler.preemptions <= 2 * sequences
    assert engine.computed < 1.5 * sequences * (prompt + answer)

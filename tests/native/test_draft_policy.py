"""Drafting is on only while it pays. All times here are simulated."""

import random

import pytest

from infer_engines.backends.native.speculation import backend
from infer_engines.backends.native.speculation.drafts import SelfDraft
from infer_engines.backends.native.speculation.policy import DraftPolicy
from infer_engines.backends.native.worker import ModelWorker
from tests.native.test_overlap import SimulatedDevice, after
from tests.support import models, oracle
from tests.support.engines import request, rollout


def model_seconds(rows):
    """Bound by reading the weights up to about ten rows, and by arithmetic from there on."""
    return max(0.043, 0.0045 * rows)


def draft_seconds(rows):
    return max(0.013, 0.0047 * rows)


class Simulation:
    """The first pass of each size takes a second longer, as for a capture, which is not counted."""

    def __init__(self):
        self.policy, self.rng, self.seen = DraftPolicy(7, 1024), random.Random(0), set()
        self.policy.note_step(1024, model_seconds(1024), is_decoding=False)

    def speedup(self, sequences, acceptance, tokens=1000, slowdown=1):
        made = spent = 0
        while made < tokens * sequences:
            depth = self.policy.depth(sequences)
            rows = sequences * (depth + 1)
            seconds, draft = model_seconds(rows) * slowdown, draft_seconds(sequences) * slowdown
            timed = seconds + (rows not in self.seen)
            self.seen.add(rows)
            made, spent, right = made + sequences, spent + seconds + depth * draft, sequences
            for _ in range(depth):
                checked, right = right, sum(self.rng.random() < acceptance for _ in range(right))
                self.policy.note_drafts(checked, right)
                made += right
            if depth:
                self.policy.note_round(sequences, draft, rows, timed)
            else:
                self.policy.note_step(rows, timed, is_decoding=True)
        return made / sequences * model_seconds(sequences) * slowdown / spent


def best_speedup(sequences, acceptance):
    return max(
        sum(acceptance**n for n in range(depth + 1))
        * model_seconds(sequences)
        / (depth * draft_seconds(sequences) + model_seconds(sequences * (depth + 1)))
        for depth in range(8)
    )


@pytest.mark.parametrize("acceptance", [0.99, 0.75, 0.3, 0])
def test_depth_comes_close_to_the_best(acceptance):
    for sequences in (1, 2, 4, 8):
        assert Simulation().speedup(sequences, acceptance) > 0.95 * best_speedup(sequences, acceptance)


def test_batch_that_is_bound_by_arithmetic_never_tries():
    assert Simulation().speedup(64, 0.99) == pytest.approx(1)


def test_choice_follows_the_tail_of_a_rollout_the_draft_and_the_machine():
    simulation = Simulation()
    speedups = [simulation.speedup(sequences, 0.99, tokens=40) for sequences in range(16, 0, -1)]
    assert min(speedups) > 0.85
    assert speedups[-1] > 2
    assert simulation.speedup(1, 0) > 0.9
    assert simulation.speedup(1, 0.99) > 2
    assert simulation.speedup(1, 0.99, slowdown=5) > 2
    assert simulation.speedup(1, 0.99) > 2


@pytest.mark.parametrize("overlap", [False, True])
def test_engine_drafts_for_one_stream_and_not_for_a_full_batch(load, monkeypatch, overlap):
    device = SimulatedDevice()
    monkeypatch.setattr(backend, "perf_counter", lambda: device.now)
    after(monkeypatch, SelfDraft, "next_logits", lambda _, each: device.spend(0, draft_seconds(len(each))))
    after(monkeypatch, ModelWorker, "execute", lambda *call: device.spend(0, model_seconds(call[-1].tokens)))
    device.watch_downloads(monkeypatch)
    engine = load(model := models.small(), draft_model="self", overlap=overlap)
    engine.infer([request(80)], rollout(n=24, max_tokens=20))
    assert engine.stats().acceptance_rate is None
    started = device.now
    oracle.assert_matches(model, engine.infer([request()], rollout(max_tokens=150)))
    assert device.now - started < 150 * model_seconds(1) / 1.5

"""The GRPO example on a tiny model."""

import pytest

from examples import grpo
from swiftlite import SyncReport
from tests.support import models


@pytest.mark.parametrize("syncs", [True, False])
def test_grpo_gap_tells_whether_the_weights_arrived(load, monkeypatch, syncs):
    policy = models.with_lora(models.tiny())
    engine = load(policy, share_weights=False)
    monkeypatch.setattr(grpo, "reward", lambda text, *_: float(len(text)))  # a random model never gets a sum right
    if not syncs:
        monkeypatch.setattr(engine, "update_weights", lambda source: SyncReport(1, 0, 0, 0.0))
    first, second = grpo.train(policy, engine, steps=2)
    assert first.gap < grpo.MAX_GAP
    assert (second.gap < grpo.MAX_GAP) == syncs

"""Drafts of a known quality, for engines that draft whether it pays or not."""

import itertools
import random

import torch

from infer_engines.backends.native.speculation.drafts import SelfDraft, SmallDraft
from infer_engines.backends.native.speculation.policy import DraftPolicy

WRONG = {"good": 0, "mixed": 0.3, "bad": 1}  # the share of the drafts that `spoil` changes


def force(monkeypatch, depths=None):
    """Every step drafts all that it may, or each of these depths in turn."""
    turns = itertools.cycle(depths or [None])
    monkeypatch.setattr(DraftPolicy, "depth", lambda self, _: self.most_drafts if (n := next(turns)) is None else n)


def spoil(monkeypatch, share, how=lambda logits: -10 * logits):
    """The draft model runs as it is, and then this share of its rows of logits is changed."""
    rng = random.Random(0)

    def spoiled(next_logits):
        return lambda *args: torch.stack([how(row) if rng.random() < share else row for row in next_logits(*args)])

    for kind in (SelfDraft, SmallDraft):
        monkeypatch.setattr(kind, "next_logits", spoiled(kind.next_logits))

"""The GRPO examples on a tiny model."""

import pytest

from examples import grpo, tool_grpo
from swiftlite import SyncReport
from tests.support import models
from tests.support.reasoning import byte_tokenizer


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


def test_tool_grpo_runs_a_call_in_its_own_format(load):
    tokenizer, pieces = byte_tokenizer(tool_grpo.CHAT_TEMPLATE), ["call multiply ", '{"a": 6, "b": 7}']
    tokenizer.response_template = tool_grpo.RESPONSE_TEMPLATE
    tokenizer.add_tokens(pieces)
    policy = models.scripted(tokenizer.encode(f"\n{''.join(pieces)}<|im_end|>"))
    [step] = tool_grpo.train(policy, load(policy, tokenizer=tokenizer, share_weights=False), steps=1)
    assert (step.example[1:3], step.reward) == (["".join(pieces), "42"], 0)

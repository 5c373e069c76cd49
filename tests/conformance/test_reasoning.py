"""A thought that a budget closes, with a marker of several plain tokens."""

import pytest

from swiftlite import Capability, InferRequest, RequestConfig, UnsupportedError
from tests.support import oracle
from tests.support.engines import rollout

OPENED = InferRequest(prompt="Why?\n<think>\n")


@pytest.mark.needs(Capability.REASONING_BUDGET)
def test_budget_closes_each_samples_thought(engine, reference):
    closing = engine.tokenizer.encode("</think>", add_special_tokens=False)
    length = 2 + len(closing) + 2
    config = rollout(n=2, max_tokens=length, max_reasoning_tokens=2, split_reasoning=True, temperature=0.7)
    [response] = engine.infer([OPENED], config)
    for choice in response.choices:
        assert choice.token_ids[2:-2] == closing
        assert choice.forced == [False] * 2 + [True] * len(closing) + [False] * 2
        thought, answer = choice.text.split("</think>")
        assert (choice.message.reasoning_content, choice.message.content) == (thought.strip(), answer.lstrip())
    oracle.assert_matches(reference, [response], 0.7)


@pytest.mark.needs(Capability.REASONING_BUDGET, Capability.BEAM_SEARCH)
def test_beam_search_refuses_a_budget(engine):
    with pytest.raises(UnsupportedError, match="beam search cannot use max_reasoning_tokens"):
        engine.infer([OPENED], RequestConfig(num_beams=2, max_tokens=1, max_reasoning_tokens=0))

"""Tiny models whose rotary embedding changes with the length of the input, and the oracle for them."""

import copy

import pytest
import torch

from tests.support import models, oracle

LIMIT = 32
CONTEXT = 128
FACTORS = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}


def longrope(model_type="phi3", **rope):
    """transformers 4 and 5 both read these settings."""
    lengths = {"original_max_position_embeddings": LIMIT, "max_position_embeddings": CONTEXT}
    return models.tiny(
        model_type, vocab_size=1024, hidden_size=128, rope_scaling={"type": "longrope", **FACTORS, **rope}, **lengths
    )


def dynamic():
    return models.small(max_position_embeddings=LIMIT, rope_scaling={"rope_type": "dynamic", "factor": 4.0})


def next_logprobs(model, token_ids):
    """By one forward pass of a copy, since `dynamic` remembers its longest input."""
    return oracle.logits(copy.deepcopy(model), token_ids, [0])[0].log_softmax(-1)


def assert_matches(model, responses):
    """Each token has the logprob of a forward pass over the ids before it."""
    for response in responses:
        for choice in response.choices:
            expected = [
                next_logprobs(model, [*response.prompt_token_ids, *choice.token_ids[:at]])[token_id].item()
                for at, token_id in enumerate(choice.token_ids)
            ]
            assert choice.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)


def search(model, prompt_ids, steps, width=1):
    """The answers of a beam search that never stops early, best first."""
    beams = [(0.0, [])]
    for _ in range(steps):
        totals = torch.stack([total + next_logprobs(model, [*prompt_ids, *ids]) for total, ids in beams])
        size, totals = totals.shape[1], totals.flatten()
        beams = [(totals[at], [*beams[at // size][1], at % size]) for at in totals.topk(width).indices.tolist()]
    return [ids for _, ids in beams]

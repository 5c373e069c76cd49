"""The filters against transformers' own, and Gumbel sampling against the distribution that it should have."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from infer_engines.sampling import filters, gumbel
from infer_engines.sampling.settings import Settings
from tests.support.sampling import sample_with, sampler_with

VOCAB = 3000
SETTINGS = st.fixed_dictionaries(
    {
        "top_k": st.sampled_from([0, 1, 7, 2000, VOCAB + 5]),
        "top_p": st.sampled_from([1e-6, 0.3, 0.9, 1.0]),
        "min_p": st.sampled_from([0.0, 0.05, 1.0]),
    }
)


def random_logits(rows, seed):
    return torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(seed))


@given(rows=st.lists(SETTINGS, min_size=1, max_size=4), spread=st.sampled_from([0.3, 4.0]), seed=st.integers(0, 99))
def test_each_row_is_filtered_as_transformers_would(rows, spread, seed):
    logits = spread * random_logits(len(rows), seed)
    floors = filters.floors(logits, Settings([*map(sample_with, rows)], VOCAB, logits.device))
    for ours, expected, row in zip(logits >= floors, logits.double().split(1), rows, strict=True):
        expected = TopKLogitsWarper(row["top_k"] or VOCAB)(None, expected)
        if row["top_p"] < 1:
            expected = TopPLogitsWarper(row["top_p"])(None, expected)
        expected = MinPLogitsWarper(row["min_p"])(None, expected)
        assert ours.tolist() == expected[0].isfinite().tolist()


def test_tiny_temperature_does_not_overflow():
    logits = 50 * random_logits(1, 0)
    [token] = sampler_with(None).advance(logits, [sample_with({"temperature": 1e-300})])
    assert (token.token_id, token.logprob) == (logits.argmax(), 0)


@pytest.mark.parametrize("varied", [0, 1, 2], ids=["seed", "sample", "position"])
def test_gumbel_sampling_draws_from_the_distribution(varied):
    draws, vocab = 20_000, 700  # two whole blocks of the draw and a part of one
    chances = torch.rand(vocab, generator=torch.Generator().manual_seed(0)).add(0.3).mul(torch.linspace(1, 3, vocab))
    chances[::7] = 0
    chances /= chances.sum()
    keys = [tuple(count if part == varied else 5 for part in range(3)) for count in range(draws)]
    counts = gumbel.draw(chances.log().expand(draws, -1), torch.tensor(keys)).bincount(minlength=vocab)

    assert counts[::7].sum() == 0
    expected = draws * chances[chances > 0]
    chi_squared, freedom = ((counts[chances > 0] - expected) ** 2 / expected).sum(), len(expected) - 1
    assert abs(chi_squared - freedom) < 4 * (2 * freedom) ** 0.5

"""Runs the sampler on given logits, and says in float64 what it should have drawn from."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from infer_engines.generation_config import resolve
from infer_engines.sampling.jobs import GenerateJob
from infer_engines.sampling.sampler import Sample, Sampler
from swiftlite import RequestConfig

VOCAB = 5000
STOP_ID = 7
SAMPLED = {"logprobs_mode": "sampled"}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3}
# Settings, each with the tokens that they have always drawn in `seeded_tokens`. Those must never change.
SEEDED = [
    ({}, [3082, 3118, 3118, 3082, 3118]),
    ({"temperature": 0}, [2282, 2282, 2282, 2282, 2282]),
    ({"temperature": 0.6, "logprobs_mode": "raw"}, [1487, 1487, 2387, 241, 1523]),
    ({"temperature": 1.5, "top_k": 40, **SAMPLED}, [356, 4268, 3639, 1362, 2992]),
    ({"top_p": 0.8, **SAMPLED}, [2388, 1935, 2988, 899, 2988]),
    ({"temperature": 5.0, "top_p": 0.9}, [4938, 2845, 3865, 1556, 4828]),
    ({"temperature": 0.8, "top_k": 300, "top_p": 0.95, "min_p": 0.02, **SAMPLED}, [470, 1515, 3280, 317, 317]),
    ({"temperature": 0.3, **PENALTIES, **SAMPLED}, [184, 3874, 1511, 722, 4052]),
    ({"temperature": 0, "frequency_penalty": 0.5, **SAMPLED}, [4604, 4604, 4110, 2782, 4604]),
    (
        {"logit_bias": {STOP_ID: 30.0, 11: 12.0}, "min_tokens": 3, "stop_token_ids": (STOP_ID,), **SAMPLED},
        [11, 11, 11, 7, 7],
    ),
]


@cache
def _rollout():
    return resolve(RequestConfig.for_rollout(), None, SimpleNamespace(eos_token_id=None, pad_token_id=None))


def sample_with(settings, seed=0, index=0, prompt=(4,), max_tokens=1000):
    decoding = replace(_rollout(), **settings)
    return Sample(GenerateJob(tuple(prompt), decoding, max_tokens, decoding.min_tokens, seed), index, [*prompt])


def sampler_with(kernels, device="cpu", vocab_size=VOCAB, unsampleable_ids=()):
    info = SimpleNamespace(vocab_size=vocab_size, unsampleable_ids=unsampleable_ids)
    return Sampler(info, torch.device(device), kernels)


def random_logits(rows, seed=0, vocab=VOCAB, spread=3):
    return torch.from_numpy(spread * np.random.RandomState(seed).standard_normal((rows, vocab))).float()


def seeded_samples(**more):
    prompt = range(0, VOCAB, 3)
    return [sample_with(each | more, 2**64 - 1 - 7**row, row % 3, prompt) for row, (each, _) in enumerate(SEEDED)]


def seeded_tokens(sampler, device="cpu"):
    samples, logits = seeded_samples(), random_logits(len(SEEDED)).to(device)
    steps = [sampler.advance(logits, samples) for _ in range(5)]
    return [[token.token_id for token in row] for row in zip(*steps, strict=True)]


def expected_logprobs(logits, sample, banned=()):
    """Of the next token: those that it is drawn from, and those that are reported."""
    decoding, raw = sample.job.decoding, logits.double().cpu().numpy()
    x, temperature = raw.copy(), decoding.temperature or 1
    for token_id, bias in decoding.logit_bias.items():
        x[token_id] += bias
    seen, penalty = [*{*sample.token_ids}], decoding.repetition_penalty
    x[seen] = np.where(x[seen] < 0, x[seen] * penalty, x[seen] / penalty)
    for token_id, count in Counter(sample.token_ids[len(sample.token_ids) - sample.generated :]).items():
        x[token_id] -= decoding.presence_penalty + decoding.frequency_penalty * count
    x[[*banned, *(decoding.stop_token_ids if sample.generated < sample.job.min_tokens else ())]] = -math.inf
    x /= temperature
    if 0 < decoding.top_k < len(x):
        x[x < np.sort(x)[-decoding.top_k]] = -math.inf
    if decoding.top_p < 1:
        ordered = np.sort(x)[::-1]
        x[x < ordered[(np.exp(_log_softmax(ordered)).cumsum() < decoding.top_p).sum()]] = -math.inf
    x[np.exp(x - x.max()) < decoding.min_p] = -math.inf
    reported = {"sampled": x, "raw": raw, "temperature": raw / temperature}[decoding.logprobs_mode]
    return _log_softmax(x), _log_softmax(reported)


def _log_softmax(x):
    return x - x.max() - np.log(np.exp(x - x.max()).sum())


def assert_advances(sampler, logits, samples, banned=()):
    expected = [expected_logprobs(row, sample, banned) for row, sample in zip(logits, samples, strict=True)]
    before = logits.clone()
    tokens = sampler.advance(logits, samples)
    assert torch.equal(logits, before)
    for token, sample, (sampled, reported) in zip(tokens, samples, expected, strict=True):
        decoding = sample.job.decoding
        assert token.token_id == sampled.argmax() if decoding.greedy else sampled[token.token_id] > -math.inf
        assert token.logprob == pytest.approx(reported[token.token_id], abs=2e-5)
        best = [value for value in np.sort(reported)[::-1][: decoding.top_logprobs] if value > -math.inf]
        assert [value for _, value in token.top_logprobs] == pytest.approx(best, abs=2e-5)
        assert [reported[token_id] for token_id, _ in token.top_logprobs] == pytest.approx(best, abs=2e-5)
        assert dict(token.top_logprobs).get(token.token_id, token.logprob) == token.logprob
        if decoding.return_sampling_mask:
            assert token.sampling_mask == np.flatnonzero(sampled > -math.inf).tolist()


def assert_seeded_tokens(kernels, device="cpu"):
    assert seeded_tokens(sampler_with(kernels, device), device) == [token_ids for _, token_ids in SEEDED]


def assert_follows_float64(kernels, dtype, device="cpu"):
    """In 16 bits, many logits tie."""
    logits = random_logits(len(SEEDED), seed=1).to(device, dtype)
    banned = (int(logits[0].argmax()), int(logits[1].argmax()))
    sampler = sampler_with(kernels, device, VOCAB - 100, banned)
    samples = seeded_samples(top_logprobs=3, return_sampling_mask=True)
    for rows in (slice(None), slice(None), slice(7)):  # the last batch has no bias and no penalty
        assert_advances(sampler, logits[rows], samples[rows], [*banned, *range(VOCAB - 100, VOCAB)])


def assert_keeps_ties(kernels, device="cpu"):
    filters = [
        {"top_k": 1},
        {"top_k": 30},
        {"top_p": 1e-300},
        {"top_p": 0.5},
        {"min_p": 1.0},
        {"top_k": 2, "top_p": 0.9},
    ]
    filters += [{"top_k": VOCAB - 1}, {"top_k": 5, "temperature": 1e-4}]
    logits = random_logits(len(filters), spread=1).round().clamp(max=3)
    logits[1] -= 10  # floors of either sign
    logits[6, 100:] = -math.inf  # fewer than top_k have a chance
    samples = [sample_with(each | SAMPLED | {"return_sampling_mask": True}) for each in filters]
    assert_advances(sampler_with(kernels, device), logits.to(device), samples)


def assert_bad_rows_fail_alone(kernels, device="cpu"):
    logits = random_logits(7)
    logits[0, 4321], logits[1, VOCAB - 1], logits[2], logits[3, 5] = math.nan, math.inf, -math.inf, math.nan
    logits[4, :5], logits[4, 6:], logits[5, 5] = -math.inf, -math.inf, math.nan
    settings = [{"top_p": 0.5}, {"temperature": 0}, {"top_k": 3}, {}, {}, SAMPLED, PENALTIES]
    sampler = sampler_with(kernels, device, unsampleable_ids=(5,))
    draw = sampler.launch(logits.to(device), [*map(sample_with, settings)])
    assert all(0 <= token_id < VOCAB for token_id in draw.token_ids.tolist())
    *diverged, ruled_out, nan_is_banned, sound = sampler.read(draw)
    assert all("NaN or infinite" in str(each.error) for each in diverged)
    assert "rule out every token" in str(ruled_out.error)
    assert math.isfinite(nan_is_banned.logprob + sound.logprob)

"""What trainers ask for besides logprobs: sampling masks, biases, and a teacher's likeliest tokens."""

import math

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from infer_engines.sampling import sampler
from swiftlite import Capability, EngineError, InvalidRequestError, RequestConfig, UnsupportedError
from tests.support import models, oracle
from tests.support.engines import ids_of, request, rollout


def assert_likeliest(entries, scores, count):
    best = scores.log_softmax(-1).topk(count)
    assert [[rival.token_id for rival in entry.top_logprobs] for entry in entries] == best.indices.tolist()
    found = torch.tensor([[rival.logprob for rival in entry.top_logprobs] for entry in entries])
    torch.testing.assert_close(found, best.values, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.needs(Capability.SAMPLING_MASK)
@pytest.mark.parametrize(
    "filters", [{"top_k": 5}, {"top_k": 50, "top_p": 0.5}, {"top_p": 0.2}, {"min_p": 0.3}], ids=str
)
def test_normalising_over_the_mask_gives_the_sampled_logprobs(engine, target, reference, filters):
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    settings = {"n": 2, "max_tokens": 4, "temperature": 0.4, "top_logprobs": 2, **filters}
    configs = [rollout(**settings, logprobs_mode="sampled"), rollout(**settings, return_sampling_mask=True)]
    if target.masks_need_top_k and "top_k" not in filters:
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*top_k.*return_sampling_mask"):
            engine.infer([request()] * 2, configs)
        return
    plain, masked = engine.infer([request()] * 2, configs)
    assert ids_of([plain]) == ids_of([masked])
    assert plain.choices[0].sampling_mask is None
    for choice in masked.choices:
        logits = kept = oracle.logits(reference, masked.prompt_token_ids, choice.token_ids) / 0.4
        for name, value in filters.items():
            kept = warpers[name](value)(None, kept)
        assert choice.sampling_mask == [row.isfinite().nonzero()[:, 0].tolist() for row in kept]
        rows = zip(logits, choice.token_ids, choice.sampling_mask, strict=True)
        expected = [float(row[token_id] - row[mask].logsumexp(0)) for row, token_id, mask in rows]
        assert choice.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [
            min(len(mask), 2) for mask in choice.sampling_mask
        ]


@pytest.mark.needs(Capability.SAMPLING_MASK)
def test_mask_has_every_id_that_ties_with_the_last_of_top_k(engine, target):
    model, tied = models.tiny(), range(100, 160)
    with torch.no_grad():
        best = oracle.logits(model, request().token_ids, [0])[0].argmax()
        model.lm_head.weight[tied.start : tied.stop] = 2 * model.lm_head.weight[best]
    engine.update_weights(model)
    [choice] = engine.infer([request()], rollout(max_tokens=1, top_k=2, return_sampling_mask=True))[0].choices
    kept = tied if target.top_k_keeps_ties else tied[:2]
    assert choice.sampling_mask == [[*kept]]
    assert choice.token_logprobs == pytest.approx([-math.log(len(kept))], abs=oracle.TOLERANCE)


@pytest.mark.engine_only
def test_masks_of_most_of_the_vocabulary_fail_their_request_alone(engine, monkeypatch):
    monkeypatch.setattr(sampler, "_SPARE_MASK_IDS", 10_000)  # the vocabulary here is small
    configs = [
        rollout(max_tokens=60, temperature=50, top_p=0.99, top_k=k, return_sampling_mask=True) for k in (0, 1024)
    ]
    unbounded, bounded = engine.infer([request()] * 2, configs, return_exceptions=True)
    assert isinstance(unbounded, EngineError)
    assert "set a top_k of at most 1024" in str(unbounded)
    assert len(bounded.choices[0].sampling_mask) == 60


@pytest.mark.needs(Capability.SAMPLING_MASK, Capability.STREAMING)
def test_masks_of_a_stream_add_up_and_need_no_logprobs(engine):
    config = rollout(max_tokens=4, top_k=3, return_sampling_mask=True, logprobs=False)
    [choice] = engine.infer([request()], config)[0].choices
    streamed = [mask for chunk in engine.stream(request(), config) for mask in chunk.choices[0].sampling_mask]
    assert streamed == choice.sampling_mask
    assert [len(mask) for mask in streamed] == [3] * 4


@pytest.mark.needs(Capability.LOGIT_BIAS)
def test_bias_of_100_bans_or_forces_a_token_in_its_own_request(engine, reference):
    best, second = oracle.logits(reference, request().token_ids, [0])[0].topk(2).indices.tolist()
    biases = [{best: -100}, None, {0: 100}]
    configs = [rollout(max_tokens=1, temperature=0, logprobs=False, logit_bias=bias) for bias in biases]
    assert ids_of(engine.infer([request()] * 3, configs)) == [[[second]], [[best]], [[0]]]


@pytest.mark.needs(Capability.LOGIT_BIAS)
@pytest.mark.parametrize("mode", [pytest.param("raw", marks=pytest.mark.raw_logprobs), "temperature", "sampled"])
def test_bias_comes_before_penalties_and_shows_only_in_sampled_logprobs(engine, target, reference, mode):
    prompt = request().token_ids
    bias = {prompt[0]: 14.0, 77: 9.5}
    settings = {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.5}
    config = rollout(max_tokens=4, logit_bias=bias, logprobs_mode=mode, top_logprobs=3, **settings)
    if (target.raw_options and mode == "temperature") or (mode != "sampled" and not target.logprobs_precede_filters):
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*logprobs_mode"):
            engine.infer([request()], rollout(logit_bias=bias, logprobs_mode=mode))
        return
    [choice] = engine.infer([request()], config)[0].choices
    logits = oracle.logits(reference, prompt, choice.token_ids)
    shaped = logits.clone()
    shaped[:, [*bias]] += torch.tensor([*bias.values()])
    for position, row in enumerate(shaped):
        seen = [*{*prompt, *choice.token_ids[:position]}]
        row[seen] = torch.where(row[seen] < 0, row[seen] * 1.5, row[seen] / 1.5)
    kept = shaped.masked_fill(shaped < shaped.topk(5).values[:, -1:], -torch.inf)
    scores = {"raw": logits, "temperature": logits / 0.7, "sampled": kept / 0.7}[mode]

    assert bias.keys() & choice.token_ids
    assert choice.token_logprobs == pytest.approx(oracle.pick(scores, choice.token_ids).tolist(), abs=oracle.TOLERANCE)
    assert_likeliest(choice.logprobs.content, scores, 3)


@pytest.mark.needs(Capability.LOGIT_BIAS, Capability.BEAM_SEARCH)
def test_beam_search_refuses_a_bias(engine):
    with pytest.raises(UnsupportedError, match="logit_bias with num_beams"):
        engine.infer([request()], RequestConfig(num_beams=2, max_tokens=1, logit_bias={5: 1}))


@pytest.mark.needs(Capability.SCORE)
def test_each_sequence_is_scored_from_its_own_start(engine, reference):
    sequences, starts = [models.random_ids(length, seed=length) for length in (30, 9, 12)], [17, 9, 1]
    for ids, start, scores in zip(sequences, starts, engine.score(sequences, start=starts), strict=True):
        expected = oracle.logprobs(reference, ids[:1], ids[1:])[start - 1 :]
        assert scores == pytest.approx(expected.tolist(), abs=oracle.TOLERANCE)


@pytest.mark.needs(Capability.SCORE_TOP_LOGPROBS)
def test_score_gives_the_likeliest_tokens(engine, target, reference):
    temperature = 0.6 if target.scores_at_any_temperature else 1.0
    sequences, starts = [models.random_ids(30), models.random_ids(12, seed=1)], torch.tensor([17, 1])
    scored = engine.score(sequences, start=starts, temperature=temperature, top_logprobs=4)
    for ids, start, entries in zip(sequences, starts.tolist(), scored, strict=True):
        logits = oracle.logits(reference, ids[:start], ids[start:]) / temperature
        assert [entry.token_id for entry in entries] == ids[start:]
        assert [entry.token for entry in entries] == [engine.tokenizer.decode([each]) for each in ids[start:]]
        expected = oracle.pick(logits, ids[start:]).tolist()
        assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=oracle.TOLERANCE)
        assert_likeliest(entries, logits, 4)


@pytest.mark.needs(Capability.SCORE)
def test_score_with_no_likeliest_tokens_still_gives_entries(engine):
    [[entry], []] = engine.score([[5, 6], [7]], top_logprobs=0)
    assert (entry.token_id, entry.top_logprobs) == (6, [])
    assert [[entry.logprob]] == engine.score([[5, 6]])


@pytest.mark.engine_only
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": [1]}, "fewer starts than sequences"),
        ({"start": [1, 1, 1]}, "more starts than sequences"),
        ({"start": [1, 0]}, r"start\[1\] must be an integer of at least 1"),
        ({"start": {1, 2}}, "start must be an integer"),
        ({"start": [1, 4]}, "start=4 is past the end"),
        ({"top_logprobs": True}, "top_logprobs must be an integer from 0 to 1024"),
    ],
    ids=str,
)
def test_bad_option_of_score_is_refused(engine, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.score([[5, 6], [5, 6, 7]], **options)


@pytest.mark.engine_only
@pytest.mark.parametrize(
    ("bias", "cause"),
    [
        ([5], "logit_bias must be a dict"),
        ({"five": 1}, "a token id in logit_bias"),
        ({-1: 1}, "a token id in logit_bias"),
        ({5: 1, "5": 2}, "the id 5 twice"),
        ({5: 101}, r"logit_bias\[5\] must be a number in \[-100, 100\]"),
        ({5: float("nan")}, r"logit_bias\[5\]"),
        ({10**7: 1}, "logit_bias has id 10000000, outside"),
        (dict.fromkeys(range(1025), 1), "the limit is 1024"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_bias_is_refused(engine, bias, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.infer([request()], rollout(logit_bias=bias))

"""Tokens and logprobs are the oracle's, and a seed means the same in any batch."""

import random
import signal

import numpy as np
import pytest
import torch

from swiftlite import Capability, EngineError, InferRequest, RequestConfig, UnsupportedError
from tests.support import models, oracle
from tests.support.engines import ids_of, request, rollout


def test_greedy_is_the_default_and_follows_the_oracle(engine, reference):
    responses = engine.infer([request(5), request(40)], RequestConfig(max_tokens=10, logprobs=True))
    oracle.assert_matches(reference, responses)
    for response in responses:
        answer = response.choices[0].token_ids
        assert oracle.logits(reference, response.prompt_token_ids, answer).argmax(-1).tolist() == answer


def test_rollout_logprobs_include_the_temperature(engine, reference):
    responses = engine.infer([request(5), request(40)], rollout(n=3, temperature=0.6))
    oracle.assert_matches(reference, responses, temperature=0.6)
    assert responses[0].choices[0].logprobs.mode == "temperature"


@pytest.mark.parametrize("mode", [pytest.param("raw", marks=pytest.mark.raw_logprobs), "temperature", "sampled"])
@pytest.mark.parametrize("top_k", [1, 5])
def test_each_logprobs_mode_has_its_own_formula(engine, target, reference, mode, top_k):
    config = rollout(temperature=0.7, top_k=top_k, logprobs_mode=mode, top_logprobs=3)
    if target.raw_options and mode == "temperature":  # with a filter it equals neither of the kinds that there are
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*logprobs_mode.*top_k"):
            engine.infer([request()], config)
        return
    if mode != "sampled" and not target.logprobs_precede_filters:
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*logprobs_mode='{mode}'"):
            engine.infer([request()], config)
        return
    [response] = engine.infer([request()], config)
    [choice] = response.choices
    logits = oracle.logits(reference, response.prompt_token_ids, choice.token_ids)
    kept = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    scores = {"raw": logits, "temperature": logits / 0.7, "sampled": kept / 0.7}[mode]

    assert oracle.pick(kept, choice.token_ids).isfinite().all()
    assert choice.token_logprobs == pytest.approx(oracle.pick(scores, choice.token_ids).tolist(), abs=oracle.TOLERANCE)
    for entry, row in zip(choice.logprobs.content, scores.log_softmax(-1), strict=True):
        best = row.topk(min(3, row.isfinite().sum()))
        assert [rival.token_id for rival in entry.top_logprobs] == best.indices.tolist()
        assert [rival.logprob for rival in entry.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-4)


def test_greedy_reports_temperature_one(engine, reference):
    oracle.assert_matches(
        reference, engine.infer([request()], rollout(temperature=0, top_k=1, logprobs_mode="sampled"))
    )


def test_samples_follow_the_distribution(engine, reference):
    draws, top_k = 600, 4
    [response] = engine.infer(
        [request(3)], rollout(n=draws, max_tokens=1, top_k=top_k, temperature=0.3, logprobs=False)
    )
    best = (oracle.logits(reference, response.prompt_token_ids, [0])[0] / 0.3).topk(top_k)
    firsts = [choice.token_ids[0] for choice in response.choices]
    counts = torch.tensor([firsts.count(token_id) for token_id in best.indices.tolist()])
    expected = draws * best.values.softmax(-1)
    assert counts.sum() == draws
    assert ((counts - expected) ** 2 / expected).sum() < 16.3  # chi-squared, 3 degrees of freedom, p = 0.001


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_penalties_reach_the_distribution(engine, target, penalty):
    # Each setting here rewards repeats, and the logits are flat, so that the penalised tokens get sampled.
    flat = models.tiny(initializer_range=0.02)
    engine.update_weights(flat)
    amount = 0.1 if penalty == "repetition_penalty" else -2.0
    config = rollout(temperature=0.1, logprobs_mode="sampled", top_logprobs=2, **{penalty: amount})
    if penalty == "frequency_penalty" and not target.takes_negative_frequency_penalty:
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*{penalty}"):
            engine.infer([request()], config)
        return
    [response] = engine.infer([request()], config)
    [choice] = response.choices
    logits = oracle.logits(flat, response.prompt_token_ids, choice.token_ids)
    for position, row in enumerate(logits):
        earlier = choice.token_ids[:position]
        if penalty == "repetition_penalty":
            for token_id in {*response.prompt_token_ids, *earlier}:
                row[token_id] *= amount if row[token_id] < 0 else 1 / amount
        else:
            for token_id in set(earlier):
                row[token_id] -= amount * (earlier.count(token_id) if penalty == "frequency_penalty" else 1)
    assert len(set(choice.token_ids) - set(response.prompt_token_ids)) < len(choice.token_ids)
    assert choice.token_logprobs == pytest.approx(oracle.pick(logits / 0.1, choice.token_ids).tolist(), abs=1e-4)


@pytest.mark.needs(Capability.SEED)
def test_seeded_samples_differ_from_each_other_and_repeat_in_any_batch(engine):
    config = rollout(n=8, seed=7)
    [alone] = ids_of(engine.infer([request()], config))
    assert len(set(map(tuple, alone))) == 8
    crowd = engine.infer(
        [request(33, seed=1), request(), request(4, seed=2)],
        [rollout(n=3), config, rollout(top_p=0.5, logprobs_mode="sampled")],
    )
    assert ids_of(crowd)[1] == alone
    assert ids_of(engine.infer([request()], rollout(n=2, seed=7))) == [alone[:2]]
    assert ids_of(engine.infer([request()], rollout(n=8, seed=8))) != [alone]


@pytest.mark.needs(Capability.SEED)
def test_one_config_gives_repeated_prompts_different_samples(engine):
    samples = ids_of(engine.infer([request()] * 8, rollout()))
    assert len({tuple(only) for [only] in samples}) == 8
    assert ids_of(engine.infer_iter([request()] * 8, rollout())) == samples


@pytest.mark.needs(Capability.SEED)
def test_a_config_for_each_request_keeps_its_seed(engine):
    first, second = ids_of(engine.infer([request()] * 2, [rollout(), rollout()]))
    assert first == second


def test_unseeded_calls_differ(engine):
    first, second = (ids_of(engine.infer([request()], rollout(seed=None, temperature=1))) for _ in range(2))
    assert first != second


def test_answers_do_not_depend_on_the_batch(engine, reference):
    requests = [request(length, seed=length) for length in (5, 50, 300)]
    config = rollout(temperature=0)
    together = engine.infer(requests, config)
    assert ids_of(together) == [ids_of(engine.infer([each], config))[0] for each in requests]
    oracle.assert_matches(reference, together)


@pytest.mark.usefixtures("several_torch_threads")
def test_callers_state_is_left_alone(start, checkpoint, reference):
    def state():
        _, key, *position = np.random.get_state()  # the key changes only once in 624 draws
        generators = torch.get_rng_state().tolist(), key.tolist(), position, random.getstate()
        return generators, torch.is_grad_enabled(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)

    before = state()
    with start(checkpoint) as engine:
        engine.infer([request()], rollout(seed=None))
        engine.update_weights(reference)
    assert state() == before


def test_padding_of_the_vocabulary_is_never_sampled(target, start, tmp_path):
    real = len(models.smol_tokenizer())
    model = models.tiny(vocab_size=real + 64)
    with torch.no_grad():
        model.lm_head.weight[real:] *= 5
    assert oracle.logits(model, request().token_ids, [0]).argmax() >= real

    engine = start(models.save(model, tmp_path))
    if not target.can_ban_ids:
        with pytest.raises(EngineError, match="pads its vocabulary"):
            engine.infer([request()], rollout(temperature=0))
        return
    responses = engine.infer([request()] * 2, [rollout(n=8), rollout(temperature=0)])
    assert max(max(answer) for answers in ids_of(responses) for answer in answers) < real
    oracle.assert_matches(model, responses)


@pytest.mark.parametrize(("start_at", "temperature"), [(1, 1.0), (17, 0.6), (39, 1.0)])
@pytest.mark.needs(Capability.SCORE)
def test_score_is_the_oracles(engine, target, reference, start_at, temperature):
    if temperature != 1 and not target.scores_at_any_temperature:
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*temperature"):
            engine.score([[5, 6]], temperature=temperature)
        return
    sequences = [models.random_ids(40), models.random_ids(40), models.random_ids(70, seed=1)]
    given = [sequences[0], InferRequest(token_ids=sequences[1]), torch.tensor(sequences[2])]
    for ids, scores in zip(sequences, engine.score(given, start=start_at, temperature=temperature), strict=True):
        expected = oracle.logprobs(reference, ids[:start_at], ids[start_at:], temperature)
        assert scores == pytest.approx(expected.tolist(), abs=oracle.TOLERANCE)


@pytest.mark.engine_only
def test_score_of_nothing_is_empty(engine):
    assert engine.score([[5]]) == [[]]
    assert engine.score([]) == engine.infer([]) == []

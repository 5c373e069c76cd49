"""vLLM's own speculative decoding, which this release has on a CPU."""

import pytest
import torch

from infer_engines.backends.vllm import speculation
from swiftlite import Capability, UnsupportedError
from tests.backends.vllm.test_cpu_patches import without
from tests.support import models, oracle
from tests.support.engines import ids_of, request, rollout


def test_draft_leaves_logprobs_and_updates_right(start, tmp_path):
    model, trained = models.small(), models.small(seed=1)
    engine = start(folder := models.save(model, tmp_path), draft_model=folder, num_speculative_tokens=3)
    requests, sampled = [request(40, seed) for seed in range(3)], rollout(seed=None, temperature=0.3, max_tokens=16)
    assert engine.stats().acceptance_rate is None
    oracle.assert_matches(model, engine.infer(requests, rollout(seed=None, temperature=0, max_tokens=16)))
    assert engine.stats().acceptance_rate == 1
    state = torch.get_rng_state()
    oracle.assert_matches(model, engine.infer(requests, sampled), temperature=0.3)
    assert torch.equal(torch.get_rng_state(), state)
    with without("vllm-draft-private-noise"):
        engine.infer(requests, sampled)
    assert not torch.equal(torch.get_rng_state(), state)

    engine.update_weights(trained)
    before = engine.stats()
    oracle.assert_matches(trained, engine.infer(requests, sampled), temperature=0.3)
    after = engine.stats()
    assert after.accepted_tokens - before.accepted_tokens < (after.draft_tokens - before.draft_tokens) / 4
    ids = models.random_ids(12)
    assert engine.score([ids])[0] == pytest.approx(oracle.logprobs(trained, ids[:1], ids[1:]).tolist(), abs=1e-4)

    for name, settings in {"seed": {}, "min_p": {"seed": None, "min_p": 0.1, "logprobs_mode": "sampled"}}.items():
        with pytest.raises(UnsupportedError, match=f"{name}.*speculative decoding"):
            engine.infer(requests, rollout(**settings))

    def temperatures():
        from vllm.v1.sample.rejection_sampler import expand_batch_to_tokens

        return expand_batch_to_tokens(torch.tensor([0.625, 0.25, 0]), torch.tensor([2, 2, 3]), 3, 0, 1).tolist()

    with without("vllm-cpu-draft-settings"):
        assert temperatures() != [0.625, 0.625, 1]
    assert temperatures() == [0.625, 0.625, 1]


def test_top_k_in_steps_that_are_too_full_for_drafts(start, tmp_path):
    folder = models.save(model := models.small(), tmp_path)
    engine = start(folder, draft_model=folder, num_speculative_tokens=3, max_num_batched_tokens=20, max_num_seqs=8)
    config = rollout(seed=None, temperature=0.3, top_k=3, max_tokens=24, logprobs_mode="sampled")
    for response in engine.infer([request(10, seed) for seed in range(8)], config):
        [choice] = response.choices
        logits = oracle.logits(model, response.prompt_token_ids, choice.token_ids) / 0.3
        kept = logits.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf)
        assert choice.token_logprobs == pytest.approx(oracle.pick(kept, choice.token_ids).tolist(), abs=1e-4)


def test_seeds_are_refused_because_their_answers_would_depend_on_the_batch(start, tmp_path, monkeypatch):
    monkeypatch.delitem(speculation.LACKING, Capability.SEED)
    folder, config = models.save(models.small(), tmp_path), rollout(temperature=0.3, max_tokens=16)
    engine = start(folder, draft_model=folder, num_speculative_tokens=3, max_num_batched_tokens=23, max_num_seqs=8)
    requests = [request(3, seed) for seed in range(8)]
    alone, again = ([ids_of(engine.infer([each], [config]))[0] for each in requests] for _ in range(2))
    assert alone == again != ids_of(engine.infer(requests, [config] * 8))


def test_draft_beside_a_module_would_get_random_weights(start, checkpoint):
    with pytest.raises(UnsupportedError, match="beside a module"):
        start(models.tiny(), draft_model=checkpoint)

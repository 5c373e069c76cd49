"""A batch's sampling masks and top logprobs, used as the guide shows."""

from types import SimpleNamespace

import pytest
import torch

from swiftlite import InvalidRequestError, RequestConfig, rollout
from swiftlite.rollout import batches
from tests.support import oracle
from tests.support.engines import request

SETTINGS = {"n": 2, "max_tokens": 12, "temperature": 0.6, "stop": ["e", "a"], "seed": 0, "top_logprobs": 4}
PROMPTS = ["Hi", "A longer question?"]


def episodes(engine, prompts, config):
    env = SimpleNamespace(step=lambda messages: "Go on.")
    return rollout.run_episodes(engine, prompts, lambda: env, config, max_turns=2)


@torch.no_grad()
def tempered_logits(model, batch):
    input_ids = torch.cat([batch.prompt_ids, batch.completion_ids], dim=1)
    position_ids = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    logits = model(input_ids=input_ids, attention_mask=batch.attention_mask, position_ids=position_ids).logits
    return logits[:, batch.prompt_ids.shape[1] - 1 : -1] / SETTINGS["temperature"]


@pytest.mark.parametrize("run", [rollout.generate, episodes])
def test_normalising_over_the_mask_gives_the_batchs_logprobs(load, reference, run):
    config = RequestConfig.for_rollout(**SETTINGS, top_k=6, top_p=0.6, return_sampling_mask=True)
    batch = run(load(reference), PROMPTS, config)
    logits, mask = tempered_logits(reference, batch), batch.sampling_mask
    assert not batch.completion_mask.all()
    assert (mask[batch.completion_mask.bool()] == -1).any()

    kept = logits.gather(2, mask.clamp(min=0)).masked_fill(mask < 0, -torch.inf)
    logprobs = logits.gather(2, batch.completion_ids[..., None])[..., 0] - kept.logsumexp(-1)
    torch.testing.assert_close(logprobs, batch.logprobs, atol=oracle.TOLERANCE, rtol=0)
    # The likeliest ids are those of the mask, so there are fewer than were asked for.
    counts = (mask >= 0).sum(-1).clamp(max=4) * batch.completion_mask
    assert (batch.top_token_ids >= 0).sum(-1).equal(counts)
    assert batch.top_logprobs.isfinite().equal(batch.top_token_ids >= 0)
    assert batch.to("meta").sampling_mask.is_meta


@pytest.mark.parametrize("run", [rollout.generate, episodes])
def test_top_logprobs_are_the_trainers(load, reference, run):
    batch = run(load(reference), PROMPTS, RequestConfig.for_rollout(**SETTINGS))
    best, sampled = tempered_logits(reference, batch).log_softmax(-1).topk(4), batch.completion_mask.bool()
    assert batch.top_token_ids.equal(best.indices.masked_fill(~sampled[..., None], -1))
    expected = best.values.masked_fill(~sampled[..., None], -torch.inf)
    torch.testing.assert_close(batch.top_logprobs, expected, atol=oracle.TOLERANCE, rtol=0)
    assert batch.sampling_mask is None


def test_batch_of_no_prompts_has_empty_tensors(load, reference):
    config = RequestConfig.for_rollout(top_k=3, top_logprobs=2, return_sampling_mask=True)
    batch = rollout.generate(load(reference), [], config)
    assert (batch.sampling_mask.shape, batch.top_logprobs.shape) == ((0, 0, 1), (0, 0, 2))


def test_mask_that_no_top_k_bounds_is_refused_when_it_is_too_large(load, reference, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_MASK_ENTRIES", 100)
    engine, settings = load(reference), {"max_tokens": 2, "top_p": 0.99, "return_sampling_mask": True}
    with pytest.raises(InvalidRequestError, match="set a top_k of at most 1024"):
        rollout.generate(engine, [request()], RequestConfig.for_rollout(**settings))
    bounded = rollout.generate(engine, [request()], RequestConfig.for_rollout(**settings, top_k=1024))
    assert bounded.sampling_mask.numel() > 100

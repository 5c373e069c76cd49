"""`rollout.generate`: the batch is what a trainer's forward pass needs."""

import pytest

from swiftlite import AdapterRequest, InvalidRequestError, RequestConfig, rollout
from tests.support import engines, models
from tests.support.engines import PATIENCE, load_of, request, wait_until
from tests.support.models import EOS


def test_padding_masks_and_groups(load):
    engine = load(models.scripted([100, 101, 102, 103, EOS]))
    engine.update_weights(models.scripted([100, 101, 102, 103, EOS]), version=7)
    prompts = [{"token_ids": [5, 6, 100]}, {"token_ids": [103]}]
    batch = rollout.generate(engine, prompts, RequestConfig.for_rollout(n=2, max_tokens=3))

    assert batch.group.tolist() == [0, 0, 1, 1]
    assert batch.prompt_ids[1:3].tolist() == [[5, 6, 100], [EOS, EOS, 103]]
    assert batch.prompt_mask[1:3].tolist() == [[1, 1, 1], [0, 0, 1]]
    assert batch.completion_ids[1:3].tolist() == [[101, 102, 103], [EOS, EOS, EOS]]
    assert batch.completion_mask[1:3].tolist() == [[1, 1, 1], [1, 0, 0]]  # the EOS counts, though it is also the pad
    assert batch.attention_mask[2].tolist() == [0, 0, 1, 1, 0, 0]
    assert batch.weight_versions[1:3].tolist() == [[7, 7, 7], [7, -1, -1]]
    assert batch.finish_reasons == ["length", "length", "stop", "stop"]
    assert batch.texts[1:3] == [engine.tokenizer.decode([101, 102, 103]), ""]
    assert batch.to("meta").logprobs.is_meta


@pytest.mark.parametrize("make", [RequestConfig.for_rollout, RequestConfig])
def test_logprobs_are_the_trainers_at_any_temperature(load, reference, assert_trainable, make):
    prompts = ["Hi", [{"role": "user", "content": "A longer question?"}], request(3)]
    batch = rollout.generate(load(reference), prompts, make(n=2, max_tokens=5, temperature=0.6, top_k=5))
    assert_trainable(reference, batch, temperature=0.6)


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({}, "temperature"),
        ({"logprobs_mode": "sampled"}, "sampled"),
        ({"logprobs": True}, "raw"),
        ({"top_k": 2, "return_sampling_mask": True}, "sampled"),
    ],
)
def test_batch_names_its_kind_of_logprobs(load, settings, mode):
    batch = rollout.generate(load(models.small()), [request()], RequestConfig(max_tokens=1, **settings))
    assert batch.logprobs_mode == mode


def test_settings_that_the_caller_did_not_choose_are_logged_once(load, reference, tmp_path, caplog):
    engine = load(models.save(reference, tmp_path, repetition_penalty=1.3))
    with caplog.at_level("INFO", "swiftlite"):
        rollout.generate(engine, [request()], engines.rollout(n=2))
        assert not caplog.records
        rollout.generate(engine, [request()] * 2, RequestConfig(n=2, max_tokens=1))
    [taken] = caplog.messages
    assert taken.endswith(": repetition_penalty=1.3")


@pytest.mark.parametrize(
    ("saved", "temperature"),
    [({}, 1), ({"num_beams": 2}, 1), ({"do_sample": True, "top_k": 1}, 1), ({"temperature": 0.6}, 0.6)],
    ids=str,
)
def test_single_rollout_is_a_sample(load, assert_trainable, saved, temperature):
    model = models.small()
    vars(model.generation_config).update(saved)
    batch = rollout.generate(load(model), [request()] * 3, RequestConfig(max_tokens=6, seed=0))
    assert len(batch.completion_ids.unique(dim=0)) == 3
    assert_trainable(model, batch, temperature=temperature)


def test_adapter(load, assert_trainable):
    engine, policy = load(models.small()), models.with_lora(models.small())
    engine.update_weights(policy, adapter="a")
    batch = rollout.generate(engine, [request()], engines.rollout(), adapter_request=AdapterRequest("a"))
    assert_trainable(policy, batch)


def test_noise_differs_by_seed_rank_and_step_and_repeats_otherwise(load, monkeypatch):
    engine = load(models.small())

    def sample(seed, rank, step):
        monkeypatch.setenv("RANK", str(rank))
        batch = rollout.generate(engine, [request()] * 2, engines.rollout(seed=seed, n=2), step=step)
        return [tuple(row) for row in batch.completion_ids.tolist()]

    rows = [row for place in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)] for row in sample(*place)]
    assert len(set(rows)) == 16
    assert sample(0, 0, 1) == rows[-4:]


def test_rank_with_no_prompts_gets_an_empty_batch(load):
    batch = rollout.generate(load(models.small()), [])
    assert (batch.completion_ids.shape, batch.attention_mask.shape, batch.texts) == ((0, 0), (0, 0), [])


def test_aborted_rows_keep_their_tokens(load, threads, assert_trainable):
    model = models.small()
    engine = load(model, max_num_seqs=1)
    call = threads.submit(rollout.generate, engine, [request(), request(seed=1)], engines.ENDLESS)
    wait_until(lambda: load_of(engine) == 2 and engine.stats().running)
    engine.abort()
    batch = call.result(PATIENCE)
    assert (batch.finish_reasons, batch.completion_mask.any(1).tolist()) == (["abort"] * 2, [True, False])
    assert_trainable(model, batch)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": "Hi"}, "brackets"),
        ({"config": {"n": 2}}, "RequestConfig"),
        ({"step": -1}, "step"),
    ],
)
def test_bad_argument(load, arguments, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        rollout.generate(load(models.small()), **{"prompts": [request()]} | arguments)

"""`RequestConfig`: its checks, and its translation, which real `generate` must obey."""

import copy
import pickle
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from infer_engines.generation_config import resolve
from swiftlite import InvalidRequestError, RequestConfig, UnsupportedError
from tests.support import models, oracle
from tests.support.models import EOS

NAN, INF = float("nan"), float("inf")
OPINIONS = {"do_sample": True, "temperature": 0.2, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.3}


def settled(config, **checkpoint):
    return resolve(config, GenerationConfig(**checkpoint), models.smol_tokenizer())


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [0, -1, 1.5, True, "8"],
        "min_tokens": [-1],
        "temperature": [-0.1, NAN, INF, "1"],
        "top_k": [-2, 0.5],
        "top_p": [0, 1.01, NAN],
        "min_p": [-0.1, 1.1, NAN],
        "repetition_penalty": [0, -1, NAN, INF],
        "presence_penalty": [NAN, INF],
        "frequency_penalty": [NAN, -INF],
        "n": [0, 10**9],
        "seed": [1.5, 2**64],
        "stop": ["", [3], ["a"] * 257, "a" * 1025],
        "stop_token_ids": [2, ["2"], range(10**9)],
        "ignore_eos": ["false"],
        "top_logprobs": [-1, 10**6, 5],
        "logprobs_mode": ["processed"],
        "num_beams": [0, 10**6],
        "length_penalty": [NAN],
        "max_new_tokens": [8],
    }.items(),
)
def test_bad_setting_is_named(name, values):
    for value in values:
        with pytest.raises(InvalidRequestError, match=name):
            RequestConfig(**{name: value})


def test_settings_that_contradict_each_other():
    with pytest.raises(InvalidRequestError, match="min_tokens=5 is more than max_tokens=4"):
        RequestConfig(min_tokens=5, max_tokens=4)
    with pytest.raises(InvalidRequestError, match="n=3 is more than num_beams=2"):
        settled(RequestConfig(n=3, num_beams=2))
    with pytest.raises(InvalidRequestError, match=r"length_penalty.*num_beams"):
        settled(RequestConfig(length_penalty=2.0))


def test_config_is_a_plain_value():
    config = RequestConfig.for_rollout(
        n=np.int64(2), temperature=np.float32(0.5), stop="a", stop_token_ids=torch.arange(2)
    )
    assert config == RequestConfig.for_rollout(n=2, temperature=0.5, stop=["a"], stop_token_ids=[0, 1])
    assert config == pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == replace(config)
    assert RequestConfig(**{spec.name: None for spec in fields(RequestConfig)}) == RequestConfig()


def test_unset_fields_come_from_the_checkpoint():
    decoding = settled(RequestConfig(), **OPINIONS, max_new_tokens=9, eos_token_id=[7, 8])
    assert [getattr(decoding, name) for name in [*OPINIONS][1:]] == [*OPINIONS.values()][1:]
    assert (decoding.max_tokens, decoding.stop_token_ids) == (9, (7, 8, EOS))


@pytest.mark.parametrize(
    "given",
    [{"temperature": 1.0}, {"top_k": 0}, {"top_k": 50}, {"top_p": 1.0}, {"min_p": 0.0}, {"repetition_penalty": 1.0}],
)
def test_given_value_wins_though_it_is_a_library_default(given):
    [(name, value)] = given.items()
    assert getattr(settled(RequestConfig(**given), **OPINIONS), name) == value


def test_decoding_is_greedy_unless_someone_asks_to_sample():
    assert settled(RequestConfig()).greedy
    assert settled(RequestConfig(), temperature=0.7).greedy
    assert settled(RequestConfig(temperature=0), **OPINIONS).greedy
    sampling = settled(RequestConfig(), do_sample=True)
    assert (sampling.temperature, sampling.top_k) == (1.0, 0)


# The generation configs of Qwen2-VL and Qwen2.5-VL
NO_CHOICE = {"do_sample": True, "temperature": 0.01, "top_k": 1, "top_p": 0.001}
NO_HEAT = {"do_sample": True, "temperature": 1e-6}


@pytest.mark.parametrize("given", [{"n": 2}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}], ids=str)
@pytest.mark.parametrize(
    ("saved", "temperature"),
    [
        ({}, 1),
        ({"do_sample": False}, 1),
        ({"temperature": 0.7}, 0.7),
        ({"do_sample": True, "temperature": 0.7}, 0.7),
        ({"temperature": 0.0}, 1),
        (NO_CHOICE, 1),
        (NO_HEAT, 1),
    ],
    ids=str,
)
def test_setting_that_needs_sampling_turns_it_on(given, saved, temperature):
    assert settled(RequestConfig(**given), **saved) == settled(RequestConfig(**given, temperature=temperature))


def test_checkpoints_greedy_filters_give_way_to_a_temperature():
    assert settled(RequestConfig(temperature=0.7), **NO_CHOICE) == settled(RequestConfig(temperature=0.7))
    assert settled(RequestConfig(), **NO_CHOICE).top_k == 1


@pytest.mark.parametrize(
    "given",
    [
        {"top_k": -1, "top_p": 1, "min_p": 0, "seed": 0, "length_penalty": 1, "top_logprobs": 0},
        {"top_k": 1},
        {"temperature": 0, "top_p": 0.9, "n": 2},
        {"num_beams": 2, "n": 2, "top_k": 0, "top_p": 1},
    ],
    ids=str,
)
def test_setting_that_holds_without_sampling_leaves_it_off(given):
    assert settled(RequestConfig(**given)).greedy


def test_checkpoints_beams_give_several_answers_and_give_way_to_a_filter():
    beams, samples = (settled(config, num_beams=4) for config in (RequestConfig(n=2), RequestConfig(top_p=0.9)))
    assert (beams.num_beams, beams.temperature, samples.num_beams, samples.temperature) == (4, 0, 1, 1)


def test_rollout_config_can_drop_its_logprobs():
    assert settled(replace(RequestConfig.for_rollout(), logprobs=False)).logprobs_mode is None


def test_rollouts_ignore_all_of_the_checkpoints_opinions():
    others = {"no_repeat_ngram_size": 2, "typical_p": 0.5, "min_length": 30, "num_beams": 4, "stop_strings": ["x"]}
    config = RequestConfig.for_rollout(max_tokens=8)
    assert settled(config, **OPINIONS, **others) == settled(config)


def test_checkpoints_max_length_does_not_cut_rollouts_short():
    assert settled(RequestConfig(), max_length=30).max_length == 30
    assert settled(RequestConfig(max_tokens=50), max_length=30).max_length is None


def test_bad_value_in_the_checkpoint_is_blamed_on_it():
    with pytest.raises(InvalidRequestError, match="checkpoint's generation config, top_p"):
        settled(RequestConfig(), do_sample=True, top_p=7.0)


def generate(model, config, prompt):
    translated = config.to_generation_config(model.generation_config, models.smol_tokenizer())
    input_ids = torch.tensor([prompt])
    return model.generate(input_ids, attention_mask=torch.ones_like(input_ids), generation_config=translated)


@pytest.fixture
def opinionated():
    model = models.tiny()
    model.generation_config = GenerationConfig(
        **OPINIONS, eos_token_id=EOS, no_repeat_ngram_size=1, suppress_tokens=[9], typical_p=0.5, min_new_tokens=3
    )
    return model


def test_generate_samples_from_the_policy_under_a_translated_rollout_config(opinionated):
    prompt = models.random_ids(6)
    output = generate(opinionated, RequestConfig.for_rollout(max_tokens=4, logprobs_mode="sampled"), prompt)
    expected = oracle.logits(opinionated, prompt, output.sequences[0, 6:].tolist())
    torch.testing.assert_close(torch.cat(output.scores), expected, atol=1e-4, rtol=0)


def test_generate_obeys_a_translated_greedy_config(opinionated, load):
    prompt, config = models.random_ids(6), RequestConfig(temperature=0, max_tokens=6, n=2)
    [response] = load(opinionated).infer([{"token_ids": prompt}], config)
    assert generate(opinionated, config, prompt)[:, 6:].tolist() == [choice.token_ids for choice in response.choices]


def test_generate_draws_different_samples_under_a_translated_config():
    torch.manual_seed(0)
    assert len(generate(models.tiny(), RequestConfig(n=4, max_tokens=4), [100]).unique(dim=0)) == 4


def test_generate_obeys_a_translated_ignore_eos():
    model = models.scripted([100, EOS, 101, 102])
    assert generate(model, RequestConfig(max_tokens=3), [100]).tolist() == [[100, EOS]]
    assert generate(model, RequestConfig(max_tokens=3, ignore_eos=True), [100]).tolist() == [[100, EOS, 101, 102]]


def test_generate_obeys_a_translated_bias_beside_the_checkpoints():
    model, prompt = models.tiny(), models.random_ids(6)
    model.generation_config.sequence_bias = [[[7], 1.0], [[9], 2.0]]
    config = RequestConfig(max_tokens=1, logit_bias={0: 3, 7: -0.25}, logprobs=True, logprobs_mode="sampled")
    expected = oracle.logits(model, prompt, [0])
    expected[0, [0, 7, 9]] += torch.tensor([3, 0.75, 2])
    torch.testing.assert_close(generate(model, config, prompt).scores[0], expected, atol=1e-4, rtol=0)


def test_config_with_a_bias_keeps_its_own_copy_and_can_be_hashed():
    config = RequestConfig(logit_bias=(bias := {"5": 1}))
    bias.clear()
    assert config in {RequestConfig(logit_bias={5: 1.0})}
    assert config not in {RequestConfig(logit_bias={5: 2.0})}


@pytest.mark.parametrize("given", [{"presence_penalty": 1.0}, {"return_sampling_mask": True}], ids=str)
def test_translation_refuses_what_it_would_drop(given):
    with pytest.raises(UnsupportedError, match=min(given)):
        RequestConfig(top_k=5, **given).to_generation_config(None, models.smol_tokenizer())


@pytest.mark.parametrize(
    "saved", [{"bad_words_ids": [[5]]}, {"forced_eos_token_id": 2}, {"stop_strings": ["a"]}], ids=str
)
def test_translation_refuses_what_generate_would_refill(saved):
    [(name, value)] = saved.items()
    arguments = GenerationConfig(**saved), models.smol_tokenizer()
    assert getattr(RequestConfig().to_generation_config(*arguments), name) == value
    with pytest.raises(UnsupportedError, match=name):
        RequestConfig.for_rollout().to_generation_config(*arguments)


def test_zero_and_empty_are_given_values():
    assert settled(RequestConfig(), num_beams=4).num_beams == 4
    assert settled(RequestConfig(temperature=0), num_beams=4).num_beams == 1
    assert settled(RequestConfig(), stop_strings=["a"]).stop == ("a",)
    assert settled(RequestConfig(stop=[]), stop_strings=["a"]).stop == ()

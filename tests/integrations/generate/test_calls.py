"""What one call of an attached model's `generate` returns."""

import copy

import pytest
import torch
from scipy.stats import chi2_contingency
from transformers import GenerationConfig, LogitsProcessorList, MaxLengthCriteria, SuppressTokensLogitsProcessor

import swiftlite
from swiftlite import EngineError
from tests.integrations.generate.support import (
    OPTIONS,
    PAD,
    assert_greedy_matches,
    assert_same,
    batch,
    original,
    tiny_t5,
    warnings_in,
)
from tests.support import models
from tests.support.engines import load_of, wait_until

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using the model-agnostic default", "ignore:Unfeasible length", "ignore:`past_key_values` is deprecated"
)

BATCH = batch()
WIDTH, CONTEXT = 9, 64


@pytest.fixture(scope="module")
def attachment():
    """The engine starts on defaults that the model then loses, so they must never take effect."""
    model = models.small()
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=3.0, top_k=2, min_p=0.9, repetition_penalty=9.0, no_repeat_ngram_size=1,
        min_new_tokens=5, max_new_tokens=6, eos_token_id=list(range(0, 1024, 8)),
    )  # fmt: skip
    with swiftlite.attach(model, **OPTIONS | {"max_model_len": CONTEXT}) as handle:
        yield model, handle


@pytest.fixture
def model(attachment):
    model, _ = attachment
    model.generation_config = GenerationConfig(bos_token_id=1, eos_token_id=models.EOS, pad_token_id=PAD)
    model.generate._warned.clear()
    return model


@pytest.fixture
def stops(model):
    """Ids that end the three greedy answers after 2, 4 and 5 tokens."""
    answers = original(model, **BATCH, max_new_tokens=5)[:, WIDTH:]
    return [int(answers[0, 1]), int(answers[1, 3]), int(answers[2, 4])]


GREEDY = {
    "default length": lambda stops: {},
    "max_length counts padding": lambda stops: {"max_length": WIDTH + 3},
    "some rows end": lambda stops: {"max_new_tokens": 6, "eos_token_id": stops[0], "pad_token_id": 7},
    "all rows end": lambda stops: {"max_new_tokens": 12, "eos_token_id": stops},
    "eos is the pad": lambda stops: {"max_new_tokens": 8, "eos_token_id": stops[::-1], "pad_token_id": None},
    "no eos": lambda stops: {"max_new_tokens": 3, "eos_token_id": None, "pad_token_id": None},
    "min_new_tokens": lambda stops: {"max_new_tokens": 8, "min_new_tokens": 3, "eos_token_id": stops},
    "min_length": lambda stops: {"max_new_tokens": 8, "min_length": WIDTH + 2, "eos_token_id": stops},
    "min past max": lambda stops: {"max_new_tokens": 3, "min_length": 50, "eos_token_id": stops},
    "repetition_penalty": lambda stops: {"max_new_tokens": 8, "repetition_penalty": 0.3},
    "filters without sampling": lambda stops: {"max_new_tokens": 4, "temperature": 5.0, "top_k": 9},
    "num_return_sequences": lambda stops: {
        "max_new_tokens": 3,
        "do_sample": True,
        "top_k": 1,
        "num_return_sequences": 2,
    },
    "mask from the pad id": lambda stops: {"max_new_tokens": 3, "attention_mask": None},
    "no mask at all": lambda stops: {"max_new_tokens": 3, "attention_mask": None, "pad_token_id": models.EOS},
    "no prompt": lambda stops: {"max_new_tokens": 3, "input_ids": None, "attention_mask": None},
    "other dtypes": lambda stops: {
        "input_ids": BATCH["input_ids"].int(),
        "attention_mask": BATCH["attention_mask"] > 0,
    },
    "without effect": lambda stops: {"use_cache": False, "logits_processor": [], "streamer": None, "num_beams": 1},
    "static cache": lambda stops: {"max_new_tokens": 3, "cache_implementation": "static"},
}


@pytest.mark.parametrize("case", GREEDY)
def test_the_tensor_is_that_of_transformers(model, stops, served, case):
    kwargs = {
        name: value for name, value in (BATCH | GREEDY[case](stops)).items() if value is not None or "_id" in name
    }
    input_ids = kwargs.pop("input_ids")
    assert_same(model.generate(input_ids, **kwargs), original(model, input_ids, **kwargs))
    assert len(served) == 1


def test_keywords_beat_the_config_which_beats_the_models(model, stops, served):
    model.generation_config.update(max_new_tokens=2, eos_token_id=stops[0], repetition_penalty=0.3, note="ignored")
    config = GenerationConfig(max_new_tokens=5, repetition_penalty=1.0, pad_token_id=7)
    before = copy.deepcopy(config)
    for kwargs, new in [
        ({}, 2),
        ({"generation_config": config}, 5),
        ({"generation_config": config, "max_new_tokens": 3}, 3),
    ]:
        assert_same(output := model.generate(**BATCH, **kwargs), original(model, **BATCH, **kwargs))
        assert output.shape[1] == WIDTH + new
    assert (len(served), config) == (3, before)


def test_return_dict_in_generate(model, served):
    kwargs = BATCH | {"max_new_tokens": 3, "return_dict_in_generate": True}
    output, expected = model.generate(**kwargs), original(model, **kwargs)
    assert (type(output), [*output], len(served)) == (type(expected), ["sequences"], 1)
    assert_same(output.sequences, expected.sequences)


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.5, "top_k": 20, "top_p": 0.8}, {"temperature": 0.7, "top_k": 0, "min_p": 0.3}],
    ids=["transformers' own top_k", "top_p", "min_p"],
)
def test_samples_have_the_same_distribution(model, served, settings):
    kwargs = batch([2]) | {"do_sample": True, "max_new_tokens": 1, "num_return_sequences": 600} | settings
    torch.manual_seed(0)
    ours = model.generate(**kwargs)[:, -1]
    theirs = original(model, **kwargs, return_dict_in_generate=True, output_scores=True)
    kept = theirs.scores[0][0].isfinite()
    counts = torch.stack([ids.bincount(minlength=len(kept))[kept] for ids in (ours, theirs.sequences[:, -1])])
    assert served
    assert kept[ours].all()
    assert chi2_contingency(counts[:, counts.sum(0) > 0]).pvalue > 0.001


def test_torchs_generator_seeds_the_samples(model, served):
    def two_calls(seed):
        torch.manual_seed(seed)
        return [model.generate(**batch([3]), do_sample=True, max_new_tokens=5, num_return_sequences=2) for _ in "ab"]

    first = two_calls(0)
    assert_same(two_calls(0), first)
    assert len({tuple(row) for row in torch.cat(first + two_calls(1)).tolist()}) == 8
    state = torch.get_rng_state()
    assert_greedy_matches(model)
    assert_same(torch.get_rng_state(), state)
    assert len(served) == 7


class Streamer:
    def put(self, ids): ...
    def end(self): ...


HOLE = BATCH["attention_mask"].index_fill(1, torch.tensor([6]), 0)
UNSERVED = {
    "logits_processor": {"logits_processor": LogitsProcessorList([SuppressTokensLogitsProcessor(range(500))])},
    "stopping_criteria": {"stopping_criteria": [MaxLengthCriteria(WIDTH + 1)]},
    "prefix_allowed_tokens_fn": {"prefix_allowed_tokens_fn": lambda row, ids: [5]},
    "streamer": {"streamer": Streamer()},
    "output_scores": {"output_scores": True},
    "inputs_embeds": {"inputs_embeds": torch.ones(3, WIDTH, 64)},
    "position_ids": {"position_ids": 3 * torch.arange(WIDTH).expand(3, -1)},
    "is_causal": {"is_causal": False},
    "assistant_model": {"assistant_model": models.small(seed=1), **batch([4])},
    "num_beams": {"num_beams": 2},
    "no_repeat_ngram_size": {"generation_config": GenerationConfig(no_repeat_ngram_size=1)},
    "forced_eos_token_id": {"forced_eos_token_id": 0},
    "suppress_tokens": {"suppress_tokens": list(range(500))},
    "typical_p": {"do_sample": True, "typical_p": 0.2},
    "stop_strings": {"stop_strings": "e", "tokenizer": models.smol_tokenizer()},
    "attention_mask": {"attention_mask": HOLE},
    "padding on the left": batch(side="right"),
    "max_new_tokens past its context": batch([CONTEXT - 1]),
    "eos_token_id": {"eos_token_id": 5000},
    "top_p": {"do_sample": True, "top_p": 0.0},  # which the engine refuses
}


@pytest.mark.parametrize("argument", UNSERVED)
def test_any_other_call_goes_to_the_original_with_one_warning(model, served, caplog, argument):
    for _ in range(2):
        kwargs = BATCH | {"max_new_tokens": 2} | UNSERVED[argument]
        torch.manual_seed(0)
        output = model.generate(**kwargs)
        torch.manual_seed(0)
        assert_same(output, original(model, **kwargs))
    [warning] = warnings_in(caplog)
    assert argument in warning
    assert not served


def test_a_cache_that_is_passed_in_gets_filled(model, caplog):
    cache = model(BATCH["input_ids"][:1, :4], use_cache=True).past_key_values
    model.generate(BATCH["input_ids"][:1], past_key_values=cache, max_new_tokens=2)
    assert cache.get_seq_length() == WIDTH + 1
    assert "past_key_values" in warnings_in(caplog)[0]


def test_a_processor_that_the_models_class_adds_is_not_dropped(model, monkeypatch, caplog):
    class OnlyFive:
        def __call__(self, input_ids, scores):
            return scores.index_fill(1, torch.tensor([5]), 1e4)

    monkeypatch.setattr(type(model), "_get_logits_processor", lambda *_, **__: LogitsProcessorList([OnlyFive()]))
    assert (assert_greedy_matches(model)[:, WIDTH:] == 5).all()
    assert "OnlyFive" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"max_new_token": 3}, "max_new_token"),
        ({"num_return_sequences": 2}, "Greedy"),
        ({"max_length": 3}, "max_length"),
    ],
)
def test_a_mistake_gets_transformers_error(model, kwargs, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**BATCH, **kwargs)


def test_an_aborted_call_raises(attachment, model, monkeypatch, threads):
    engine = attachment[1].engine
    monkeypatch.setattr(engine.core.backend, "step", list)  # so that no request finishes
    call = threads.submit(model.generate, **BATCH, max_new_tokens=3)
    wait_until(lambda: load_of(engine) == 3)
    engine.abort()
    with pytest.raises(EngineError, match="aborted"):
        call.result()


def test_an_encoder_decoder_model(attach, served, caplog):
    attach(model := tiny_t5())
    inputs = batch(side="right") | {"max_new_tokens": 6}
    answers = assert_greedy_matches(model, **inputs)
    assert len(answers[:, 1:].unique(dim=0)) == 3
    assert_greedy_matches(model, **inputs, eos_token_id=int(answers[1, 2]), min_length=2, repetition_penalty=1.5)
    assert_greedy_matches(model, **inputs, do_sample=True, top_k=1, num_return_sequences=2)
    as_dict = inputs | {"return_dict_in_generate": True}
    assert type(model.generate(**as_dict)) is type(original(model, **as_dict))
    assert_greedy_matches(model, **batch([5]) | {"attention_mask": None, "pad_token_id": None})
    assert (len(served), warnings_in(caplog)) == (5, [])

    assert_greedy_matches(model, **inputs, decoder_start_token_id=9)
    assert_greedy_matches(model, **inputs, decoder_input_ids=torch.tensor([[PAD, 9]] * 3))
    assert_greedy_matches(model, **inputs | {"attention_mask": None})
    assert_greedy_matches(model)  # padded on the left
    assert (len(served), len(warnings_in(caplog))) == (5, 4)

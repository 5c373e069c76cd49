"""An option works or raises, and the prompt's ids are exactly the template's."""

from dataclasses import replace

import pytest

from swiftlite import (
    AdapterRequest,
    Capability,
    InferEngine,
    InferRequest,
    InvalidRequestError,
    RequestConfig,
    UnsupportedError,
)
from tests.support import engines, models, oracle
from tests.support.engines import ids_of, request, rollout

ONE_TOKEN = RequestConfig(max_tokens=1)


def test_has_what_it_must(engine, target):
    assert isinstance(engine, InferEngine)
    assert engine.capabilities >= target.required


def test_what_it_lacks_is_refused_by_name(engine, backend):
    uses = {
        Capability.IMAGES: ("images", lambda: engine.infer([InferRequest("What is this?", ["cat.png"])], ONE_TOKEN)),
        Capability.ADAPTERS: ("adapter", lambda: engine.infer(["Hi"], ONE_TOKEN, adapter_request=AdapterRequest("a"))),
        Capability.BEAM_SEARCH: ("num_beams", lambda: engine.infer(["Hi"], RequestConfig(num_beams=2, max_tokens=1))),
        Capability.SLEEP: ("sleep", engine.sleep),
        Capability.STREAMING: ("streaming", lambda: engine.stream("Hi", ONE_TOKEN)),
        Capability.ABORT: ("abort", engine.abort),
        Capability.SEED: ("seed", lambda: engine.infer(["Hi"], RequestConfig(seed=0, max_tokens=1))),
        Capability.SCORE: ("score", lambda: engine.score([[5, 6]])),
        Capability.SCORE_TOP_LOGPROBS: ("score", lambda: engine.score([[5, 6]], top_logprobs=2)),
        Capability.LOGIT_BIAS: ("logit_bias", lambda: engine.infer(["Hi"], replace(ONE_TOKEN, logit_bias={5: 1}))),
        Capability.CONSTRAINTS: ("regex", lambda: engine.infer(["Hi"], replace(ONE_TOKEN, regex="a"))),
        Capability.REASONING_BUDGET: (
            "max_reasoning_tokens",
            lambda: engine.infer(["Hi"], replace(ONE_TOKEN, max_reasoning_tokens=1)),
        ),
        Capability.ROUTED_EXPERTS: (
            "return_routed_experts",
            lambda: engine.infer(["Hi"], replace(ONE_TOKEN, return_routed_experts=True)),
        ),
        Capability.SAMPLING_MASK: (
            "return_sampling_mask",
            lambda: engine.infer(["Hi"], replace(ONE_TOKEN, top_k=2, return_sampling_mask=True)),
        ),
    }
    for capability in uses.keys() - engine.capabilities:
        option, use = uses[capability]
        with pytest.raises(UnsupportedError, match=f"{backend}.*{option}"):
            use()


def test_unknown_backend_option_is_refused(start, checkpoint, backend):
    with pytest.raises(UnsupportedError, match=f"{backend}.*'max_model_length'.*'max_model_len'"):
        start(checkpoint, max_model_length=64)


def test_several_answers_are_samples_at_temperature_one(engine, reference):
    config = RequestConfig(n=4, max_tokens=8, ignore_eos=True, logprobs=True, logprobs_mode="sampled")
    responses = engine.infer([request()], config)
    assert len(set(map(tuple, ids_of(responses)[0]))) == 4
    oracle.assert_matches(reference, responses)


@pytest.mark.parametrize("given", [{"top_k": 50}, {"top_p": 0.9}], ids=str)
def test_filter_turns_sampling_on_and_leaves_a_chosen_greedy_answer(engine, given):
    def answer(**settings):
        return ids_of(engine.infer([request()], RequestConfig(max_tokens=8, ignore_eos=True, **settings)))

    assert answer(**given) != answer() == answer(**given, temperature=0)


@pytest.mark.engine_only
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"logprobs_mode": "sampled"}, "logprobs_mode='sampled' needs logprobs"),
        ({"logprobs_mode": "temperature"}, "logprobs_mode='temperature' needs logprobs"),
        ({"return_sampling_mask": True, "temperature": 1}, "return_sampling_mask needs.*whole vocabulary"),
        ({"return_sampling_mask": True, "temperature": 0, "top_k": 5}, "return_sampling_mask needs a temperature"),
        ({"length_penalty": 2}, "length_penalty.*needs num_beams"),
        ({"num_beams": 2, "top_p": 0.9}, "top_p.*num_beams"),
        ({"num_beams": 2, "top_k": 5, "temperature": 0}, "top_k.*num_beams"),
    ],
    ids=str,
)
def test_setting_that_would_have_no_effect_is_refused(engine, given, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        engine.infer([request()], RequestConfig(max_tokens=1, **given))


def test_chat_gets_the_ids_of_the_models_own_template(engine):
    chat = [{"role": "user", "content": "What is 2 + 3?"}]
    expected = models.smol_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    responses = engine.infer([InferRequest(chat), {"messages": chat}, "What is 2 + 3?"], ONE_TOKEN)
    assert [response.prompt_token_ids for response in responses] == [expected] * 3


def test_raw_text_gets_no_template(engine):
    [response] = engine.infer([InferRequest(prompt="Once upon")], ONE_TOKEN)
    assert response.prompt_token_ids == models.encode("Once upon")


def test_given_ids_are_never_encoded_again(engine, reference):
    split_hello = models.encode("hel") + models.encode("lo")
    assert models.encode(engine.tokenizer.decode(split_hello)) != split_hello
    [response] = engine.infer([InferRequest(token_ids=split_hello)], rollout())
    assert response.prompt_token_ids == split_hello
    oracle.assert_matches(reference, [response])


def test_response_has_openais_shape(engine, checkpoint):
    [response] = engine.infer([request(20, request_id="mine")], rollout(n=3, max_tokens=5))
    assert (response.id, response.model) == ("mine", checkpoint)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens, response.usage.total_tokens) == (20, 15, 35)
    assert [choice.index for choice in response.choices] == [0, 1, 2]
    for choice in response.choices:
        assert (choice.finish_reason, choice.message.role, choice.weight_versions) == ("length", "assistant", [0] * 5)
        assert choice.message.content == engine.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        assert [entry.logprob for entry in choice.logprobs.content] == choice.token_logprobs
        spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert spelt.decode(errors="replace") == engine.tokenizer.decode(choice.token_ids)


def test_checkpoint_defaults_apply_only_to_what_is_not_given(engine, start, reference, tmp_path):
    defaults = {"do_sample": True, "top_k": 1, "temperature": 0.01, "repetition_penalty": 1.3, "max_new_tokens": 5}
    opinionated = start(models.save(reference, tmp_path, **defaults))
    neutral = RequestConfig(top_k=0, repetition_penalty=1.0, max_tokens=8, **{"temperature": 1.0} | engines.REPEATABLE)
    expected = ids_of(engine.infer([request()], rollout()))
    assert ids_of(opinionated.infer([request()], neutral)) == expected
    assert ids_of(opinionated.infer([request()], rollout())) == expected

    as_saved = ids_of(engine.infer([request()], RequestConfig(temperature=0, repetition_penalty=1.3, max_tokens=5)))
    assert ids_of(opinionated.infer([request()])) == as_saved


def test_checkpoint_filter_without_a_field_applies_or_raises(engine, target, start, reference, tmp_path):
    greedy = RequestConfig(max_tokens=1, temperature=0)
    [[[favourite]]] = ids_of(engine.infer([request()], greedy))
    suppressing = start(models.save(reference, tmp_path, suppress_tokens=[favourite], do_sample=True, typical_p=0.5))

    runner_up = oracle.logits(reference, request().token_ids, [0])[0].topk(2).indices[1].item()
    if target.can_ban_ids:
        assert ids_of(suppressing.infer([request()], greedy)) == [[[runner_up]]]
    else:
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*suppress_tokens"):
            suppressing.infer([request()], greedy)
    with pytest.raises(UnsupportedError, match="typical_p" if target.can_ban_ids else "typical_p|suppress_tokens"):
        suppressing.infer([request()], ONE_TOKEN)
    assert ids_of(suppressing.infer([request()], rollout(max_tokens=1, temperature=0))) == [[[favourite]]]

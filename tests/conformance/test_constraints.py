"""Answers that follow a schema, a pattern, a list of choices or a grammar."""

import json
import re

import pytest
import torch

from swiftlite import Capability, InvalidRequestError, RequestConfig, UnsupportedError
from tests.support import models, oracle
from tests.support.engines import request, rollout

pytestmark = pytest.mark.needs(Capability.CONSTRAINTS)

CHOICES = ["Yes", "Yes indeed", "hello blue", "né"]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 3}, "age": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def answers(engine, prompt=None, **settings):
    config = RequestConfig(**{"max_tokens": 48, "temperature": 1.0, "seed": 0} | settings)
    return engine.infer([prompt or request()], config)[0].choices


def allowed_by_choices(tokenizer, token_ids):
    """[len(token_ids), vocab], from the spelling of each token alone."""
    [(spellings, _)] = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("é")
    choices = [choice.replace(" ", "Ġ").replace("é", spellings) for choice in CHOICES]
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    rows = []
    for length in range(len(token_ids)):
        text = "".join(pieces[token_id] for token_id in token_ids[:length])
        rows.append([any(choice.startswith(text + piece) for choice in choices) for piece in pieces])
        rows[-1][models.EOS] = text in choices
    return torch.tensor(rows)


def test_each_kind_holds_beside_a_free_answer(engine):
    kinds = [{"json_schema": SCHEMA}, {"regex": r"\d{2}/[a-c]"}, {"grammar": 'start: "(" start ")" | "x"'}, {}]
    configs = [RequestConfig(n=2, max_tokens=48 if kind else 4, temperature=0.7, seed=0, **kind) for kind in kinds]
    by_schema, by_regex, by_grammar, free = (each.choices for each in engine.infer([request()] * 4, configs))
    for choice in by_schema:
        value = json.loads(choice.text)
        assert ([*value], len(value["name"]) <= 3, value["age"] in range(1, 10)) == (["name", "age"], True, True)
    assert all(re.fullmatch(r"\d{2}/[a-c]", choice.text) for choice in by_regex)
    assert all(choice.text == "(" * (depth := len(choice.text) // 2) + "x" + ")" * depth for choice in by_grammar)
    assert {choice.finish_reason for choice in [*by_schema, *by_regex, *by_grammar]} == {"stop"}
    assert [each.token_ids for each in free] == [
        each.token_ids for each in engine.infer([request()], configs[3])[0].choices
    ]


@pytest.mark.parametrize("mode", ["sampled", "temperature", "raw"])
def test_logprobs_match_the_oracle(engine, target, reference, mode):
    config = rollout(choice=CHOICES, n=4, max_tokens=12, temperature=0.7, ignore_eos=False, logprobs_mode=mode)
    if mode != "sampled" and not target.shares_our_sampler:
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*choice.*{mode}"):
            engine.infer([request()], config)
        return
    [response] = engine.infer([request()], config)
    for choice in response.choices:
        assert choice.text in CHOICES
        logits = oracle.logits(reference, response.prompt_token_ids, choice.token_ids) / (1 if mode == "raw" else 0.7)
        if mode == "sampled":
            allowed = allowed_by_choices(engine.tokenizer, choice.token_ids)
            logits = logits[:, : allowed.shape[1]].masked_fill(~allowed, -torch.inf)
        expected = oracle.pick(logits, choice.token_ids).tolist()
        assert choice.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)


@pytest.mark.parametrize("held", [{"min_tokens": 20}, {"ignore_eos": True}], ids=str)
def test_end_is_held_back_only_while_the_constraint_can_go_on(engine, held):
    [choice] = answers(engine, regex="7{1,3}", logit_bias={models.EOS: 100}, **held)
    assert (choice.text, choice.finish_reason) == ("777", "stop")


def test_stop_id_ends_only_a_whole_answer(engine):
    [seven] = models.encode("7")
    [choice] = answers(engine, regex="[0-9]{2}", stop_token_ids=[seven], logit_bias={seven: 100})
    assert re.fullmatch("[0-689]{2}", choice.text)
    assert choice.token_ids[-1] == seven


def test_grammar_can_name_a_special_token(engine):
    [choice] = answers(engine, grammar='start: <|im_start|> "a"', skip_special_tokens=False)
    assert choice.text == "<|im_start|>a<|im_end|>"


def test_constraint_starts_after_the_thought(engine, script):
    thought = models.encode(" blue</think>")
    prompt = [*models.encode("<think>"), *script([*thought, *models.encode("Hello")])["token_ids"]]
    [choice] = answers(engine, {"token_ids": prompt}, regex="[0-9]{2}", split_reasoning=True, temperature=0)
    assert choice.message.reasoning_content.strip() == "blue"
    assert re.fullmatch("[0-9]{2}", choice.message.content)


@pytest.mark.engine_only
def test_constraint_starts_after_a_thought_that_its_budget_closed(engine):
    [choice] = answers(engine, {"prompt": "<think>"}, regex="[0-9]{2}", split_reasoning=True, max_reasoning_tokens=3)
    assert any(choice.forced)
    assert re.fullmatch("[0-9]{2}", choice.message.content)


def test_model_that_could_think_may_answer_at_once(engine):
    [opening, *_] = models.encode("<think>")
    [choice] = answers(engine, regex="[0-9]{3}", split_reasoning=True, logit_bias={opening: -100})
    assert re.fullmatch("[0-9]{3}", choice.text)


@pytest.mark.needs(Capability.STREAMING)
def test_stream_is_constrained(engine):
    chunks = engine.stream(request(), RequestConfig(choice=CHOICES, max_tokens=16))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) in CHOICES


def test_bad_constraint_fails_its_request_alone(engine):
    configs = [RequestConfig(regex=regex, max_tokens=4) for regex in ("(", "7")]
    bad, good = engine.infer([request()] * 2, configs, return_exceptions=True)
    assert isinstance(bad, InvalidRequestError)
    assert good.choices[0].text == "7"

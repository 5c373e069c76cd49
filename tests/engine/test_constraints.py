"""What a constraint refuses, and how it follows a sample. The conformance suite has it on each backend."""

import asyncio
import copy
import pickle
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from infer_engines.engine.constraints import Constraints
from infer_engines.generation_config import resolve
from infer_engines.sampling.allowed import allowed_ids
from infer_engines.sampling.constraints import trial
from infer_engines.sampling.constraints.matcher import has
from infer_engines.sampling.jobs import Failure, GenerateJob
from infer_engines.sampling.sampler import Sample, Sampler
from infer_engines.tokenization.reasoning import Reasoning
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite import InferRequest, InvalidRequestError, RequestConfig, UnsupportedError
from tests.support import models
from tests.support.engines import PATIENCE

pytest.importorskip("llguidance")

HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]


class Model:
    """A tokenizer with these further tokens, and a sampler for it."""

    def __init__(self, *added):
        self.tokenizer = tokenizer = copy.deepcopy(models.smol_tokenizer())
        tokenizer.add_tokens([*added])
        info = SimpleNamespace(
            tokenizer=tokenizer, vocab_size=len(tokenizer), unsampleable_ids=(), is_encoder_decoder=False
        )
        self.constraints = Constraints(info, Reasoning(tokenizer, Vocabulary(tokenizer)))
        self.sampler = Sampler(info, torch.device("cpu"))

    def sample(self, prompt="Hello", **settings):
        decoding, token_ids = resolve(RequestConfig(**settings), None, self.tokenizer), self.tokenizer.encode(prompt)
        job = GenerateJob(tuple(token_ids), decoding, 999, 0, 0, constraint=self.constraints.of(decoding, token_ids))
        return Sample(job, 0, token_ids)

    def can_write(self, text, sample=None, **settings):
        """The text, and then end."""
        sample = sample or self.sample(**settings)
        self.sampler.give_matcher(sample)
        for token_id in [*self.tokenizer.encode(text), models.EOS]:
            if not has(allowed_ids(sample), token_id):
                return False
            sample.append(token_id)
        return True


@pytest.fixture(scope="module")
def plain():
    return Model()


@pytest.fixture(scope="module")
def thinker():
    return Model("<think>", "</think>")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"regex": "a", "choice": ["a"]}, "one constraint, not regex and choice"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": "[" * 100_000}, "not JSON"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": "[]"}, "must be a dict"),
        ({"json_schema": {"enum": [*range(100_000)]}}, "the limit is 200000"),
        ({"json_schema": nested(60)}, "nested more than"),
        ({"json_schema": {"type": "text"}}, "Invalid type"),
        ({"json_schema": {"properties": {"a": 1}}}, "#/properties/a must be an object"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "Unknown format"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"$ref": "#"}}, "cannot be compiled"),
        ({"regex": "(?=a)"}, "regex cannot be compiled"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "\ud800"}, "Unicode"),
        ({"choice": "ab"}, "a flat list"),
        ({"choice": []}, "at least one"),
        ({"choice": ["a", ""]}, "not empty"),
        ({"grammar": "start: missing"}, "grammar cannot be compiled"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar cannot be compiled"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"grammar": "root ::= " + '"a" ' * 5000}, "GBNF has at most"),
        ({"grammar": "start: <|im_start|> r0" + "".join(f"\nr{n}: r{n + 1}" for n in range(12_000))}, "too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_constraint_is_refused(plain, given, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        plain.sample(**given)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"json_schema": {"items": {"uniqueItems": True}}}, "'uniqueItems' at #/items"),
        ({"json_schema": {"maxlength": 3}}, "'maxlength'"),
        ({"json_schema": {"minProperties": 2}}, "minProperties"),
        ({"json_schema": {"$ref": "other.json"}}, "never fetched"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "lenient"),
        ({"grammar": 'start: %json {"maxlength": 3}'}, "'maxlength'"),
        ({"regex": "a", "num_beams": 2}, "beam search"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused(plain, given, cause):
    with pytest.raises(UnsupportedError, match=cause):
        plain.sample(**given)


def test_grammar_that_takes_long_to_compile_is_refused(plain, monkeypatch):
    monkeypatch.setattr(trial, "CPU_SECONDS", 0.05)
    with pytest.raises(InvalidRequestError, match="seconds of CPU time"):
        plain.sample(regex="a?" * 90_000)


def test_generation_config_has_no_constraint(plain):
    with pytest.raises(UnsupportedError, match="regex"):
        RequestConfig(regex="a").to_generation_config(None, plain.tokenizer)


def test_pydantic_model_is_a_schema(plain):
    from pydantic import BaseModel

    class Tree(BaseModel):
        title: int
        children: list["Tree"] = []

    assert plain.can_write('{"title": 1,"children":[{"title": 2}]}', json_schema=Tree)
    assert not plain.can_write('{"children": []}', json_schema=Tree)


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        ({"json_schema": {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}}, "1", "2"),
        ({"json_schema": {"type": "array", "uniqueItems": False}}, "[1, 2]", "[1,\n2]"),
        ({"regex": "^a/b\n.$"}, "a/b\né", "a/b\n"),
        ({"regex": ".*"}, "a", "<|im_start|>"),
        ({"choice": ['"\\', "a|b", "\U0001f9a9\x7f\n"]}, "\U0001f9a9\x7f\n", "a"),
        ({"choice": [*map(str, range(5000))]}, "4999", "5000"),
        ({"grammar": 'root ::= "a" [0-9]+'}, "a12", "a"),
    ],
    ids=lambda value: repr(value) if isinstance(value, str) else "",
)
def test_language(plain, given, good, bad):
    assert plain.can_write(good, **given)
    assert not plain.can_write(bad, **given)


@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("Hello", ["7", "<think>hm</think>\n\n7", "<think></think>7"], ["\n7", "<think>hm", "<think></think>hm"]),
        ("<think>\n", ["hm</think>\n7"], ["7", "hm</think>", "hm</think><think></think>7"]),
        ("<think>\n\n</think>\n\n", ["7"], ["\n7", "<think></think>7"]),
    ],
)
def test_thought_comes_first(thinker, prompt, good, bad):
    assert [text for text in good + bad if thinker.can_write(text, prompt=prompt, regex="7")] == good


def test_model_that_does_not_think_cannot_leave_through_a_thought(plain):
    assert not plain.can_write("<think></think>7", regex="7")
    assert plain.can_write("<think></think>7", regex="7", split_reasoning=True)
    assert plain.can_write("<b>", choice=["<b>"], split_reasoning=True)


def test_token_that_ends_the_thought_brings_no_text_of_its_own(plain):
    assert plain.tokenizer.tokenize("</think>.")[-1] == ">."
    assert not plain.can_write("</think>.7", prompt="<think>", regex="7")


def test_thought_that_is_a_message_of_its_own():
    model = Model(*HARMONY)
    thought, header = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant", "<|channel|>final<|message|>"
    assert model.can_write(f"{thought}{header}7", regex="7")
    assert not model.can_write(f"{thought}{header}hm", regex="7")
    assert model.can_write(f"{thought}{header}7", grammar='start: <|channel|> "final" <|message|> "7"')


@pytest.mark.parametrize(("begun", "rest"), [("</", "think>"), ("</think", ">")])
def test_prompt_may_end_inside_the_closing_marker(plain, begun, rest):
    settings = {"prompt": f"<think>hm {begun}", "regex": "7"}
    assert plain.can_write(f"{rest}7", **settings)
    assert not plain.can_write(f"{rest}no</think>7", **settings)
    assert plain.can_write(" no</think>7", **settings)


def test_sample_can_lose_tokens_move_to_another_process_and_resume(plain):
    sample = plain.sample(regex="12|34")
    job = pickle.loads(pickle.dumps(sample.job))
    assert plain.can_write("12", sample)
    del sample.token_ids[-3:]
    sample.generated = 0
    assert plain.can_write("34", sample)
    job, begun = replace(job, written=1), models.encode("3")
    assert [plain.can_write(text, Sample(job, 0, [5, *begun])) for text in ("4", "12")] == [True, False]


def test_grammar_that_passes_a_limit_fails_its_sample_alone(plain):
    rules = "".join(f'\nr{number}: "b" "{number}"' for number in range(2100))
    wide = plain.sample(grammar=f'start: "a" "a" ({" | ".join(f"r{number}" for number in range(2100))}){rules}')
    samples, outputs = [wide, plain.sample(regex="7+", ignore_eos=True)], [None]
    while not isinstance(outputs[0], Failure):
        outputs = plain.sampler.advance(torch.zeros(2, len(plain.tokenizer)), samples)
        assert wide.generated < 4
    assert "grammar cannot be followed further" in str(outputs[0].error)
    assert [outputs[1].token_id] == models.encode("7")


def test_truncation_of_the_callers_tokenizer_is_left_alone():
    model = Model("<think>", "</think>")
    decoding = resolve(RequestConfig(regex="7"), None, model.tokenizer)
    model.tokenizer.backend_tokenizer.enable_truncation(5)
    assert model.constraints.of(decoding, [5]).markers
    assert model.tokenizer.backend_tokenizer.truncation["max_length"] == 5


def test_async_calls_leave_the_event_loop_free_while_a_grammar_compiles(load, reference, monkeypatch):
    engine, may_compile, config = load(reference), threading.Event(), RequestConfig(regex="77", max_tokens=4)

    def slow_trial(*_):
        assert threading.current_thread() is not threading.main_thread()
        assert may_compile.wait(PATIENCE)

    async def main():
        stream = engine.stream_async("Hello", config)
        whole, aborted, bad = (
            asyncio.create_task(engine.infer_async(InferRequest(prompt="Hello", request_id=name), each))
            for name, each in [("whole", config), ("aborted", config), ("bad", RequestConfig(regex="("))]
        )
        await engine.infer_async("Hello", RequestConfig(max_tokens=1))
        engine.abort("aborted")
        assert (await aborted).choices[0].finish_reason == "abort"
        may_compile.set()
        assert (await whole).choices[0].text == "".join([chunk.choices[0].text async for chunk in stream]) == "77"
        with pytest.raises(InvalidRequestError, match="regex cannot be compiled"):
            await bad

    monkeypatch.setattr(trial, "why_unsafe", slow_trial)
    asyncio.run(main())

"""Calls under real chat templates and no response template: replayed, read back, and held to a grammar."""

import json
from functools import cache, partial
from typing import Literal

import jsonschema
import llguidance.hf
import pydantic
import pytest

from infer_engines.sampling.constraints import lark
from infer_engines.tokenization.call_grammar import CallGrammar
from infer_engines.tokenization.call_syntaxes import syntax_of
from infer_engines.tokenization.chat_template import ChatTemplate
from swiftlite import InferRequest, InvalidRequestError, UnsupportedError
from tests.engine.test_tool_calls import QUESTION, answer, arguments_of, prompt_of
from tests.support import models
from tests.support.tools import CHAT_TEMPLATES, stock_tokenizer

CONSTRAINED = ["qwen2_5", "qwen3", "qwen3_5_nothink", "qwen3_coder", "glm4moe", "glm5", "llama3_1", "gemma4"]
CONSTRAINED += ["deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "mistral_medium_3_5"]
COMMON = ("qwen2_5", "qwen3", "llama3_", "glm", "gptoss", "gemma4", "deepseek", "mistral_", "nemotron", "laguna")


class Place(pydantic.BaseModel, extra="forbid"):
    city: str
    near: list["Place"] = []


class Forecast(pydantic.BaseModel, extra="forbid"):
    code: str
    days: int | None = None
    place: Place
    unit: Literal["C", "F"] = "C"


SCHEMA = Forecast.model_json_schema()
SCHEMA["properties"] = {key: {"description": "", "type": "object"} | each for key, each in SCHEMA["properties"].items()}
del SCHEMA["properties"]["days"]["type"], SCHEMA["properties"]["place"]["type"]
TOOLS = [{"type": "function", "function": {"name": "get-weather", "description": "A forecast.", "parameters": SCHEMA}}]
FULL = {"code": '  if a < b:\n    say("\u00e9")\n', "days": 3, "place": {"city": "Bern", "near": [{"city": "Thun"}]}}
FULL["unit"] = "F"
SHORT = {"code": "75001", "place": {"city": "Oslo"}}

tokenizer_of = cache(stock_tokenizer)
vocabulary_of = cache(llguidance.hf.from_tokenizer)


def replayed(*arguments, name="get-weather", content=None):
    """A turn as OpenAI's client sends it back."""
    calls = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": text}}
        for at, text in enumerate(json.dumps(each, ensure_ascii=False) for each in arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def as_written(tokenizer, *arguments, name="get-weather"):
    """From the start of the calls to the end of the turn."""
    fit = ChatTemplate(tokenizer, "").fit
    turns = replayed(*arguments, name=name), {"role": "assistant", "content": "~"}
    called, spoken = (tokenizer.apply_chat_template(fit([*QUESTION, turn]), tokenize=False) for turn in turns)
    shared = called[: next(at for at, character in enumerate(spoken) if called[at] != character)]
    return called[shared.rfind("<") if shared.rfind("<") > shared.rfind(">") else len(shared) :]


def only_calls(tokenizer, *arguments, **named):
    text, spelling = as_written(tokenizer, *arguments, **named), syntax_of(tokenizer).spelling
    return text[: text.rindex(last := spelling.end or spelling.after or "}") + len(last)].lstrip("\n")


def grammar_takes(tokenizer, schema, kind, text, **options):
    grammar = getattr(CallGrammar(tokenizer, syntax_of(tokenizer).spelling, {"get-weather": schema}), kind)(**options)
    matcher = llguidance.LLMatcher(vocabulary_of(tokenizer), lark.of_grammar(grammar), log_level=0)
    assert not matcher.get_error()
    assert not matcher.get_grammar_warnings()
    return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()


def tools_with(schema, name="get-weather"):
    return [{"type": "function", "function": {"name": name, "description": "", "parameters": schema}}]


def count_for(family):
    return 1 if syntax_of(tokenizer_of(family)).ends_turn else 2


@pytest.mark.parametrize("family", [*CONSTRAINED, "gptoss", "lfm2_2_5_v3", "nemotron_3_nano", "olmo3_instruct"])
def test_what_the_template_writes_is_read_back(family):
    tokenizer, wanted = tokenizer_of(family), [FULL, SHORT][: count_for(family)]
    ending = "</think>" if prompt_of(tokenizer).rstrip().endswith("<think>") else ""
    message = answer(tokenizer, ending + as_written(tokenizer, *wanted), tools=TOOLS, split_reasoning=True).message
    assert arguments_of(message) == wanted
    assert {call["function"]["name"] for call in message.tool_calls} == {"get-weather"}
    assert not message.content.strip()


def test_gpt_oss_may_name_the_tool_after_the_channel():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = f"<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{json.dumps(SHORT)}<|call|>"
    message = answer(tokenizer_of("gptoss"), thought + call, tools=TOOLS, split_reasoning=True).message
    assert (message.reasoning_content, message.content, arguments_of(message)) == ("Hm.", "", [SHORT])


@pytest.mark.parametrize("thought", ["", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"])
def test_gpt_oss_preamble_comes_without_its_header(thought):
    preamble = f"{thought}<|channel|>commentary<|message|>I will look. <|end|><|start|>assistant"
    call = f"<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{json.dumps(SHORT)}<|call|>"
    for rest, content, calls in [(call, "", [SHORT]), ("<|channel|>final<|message|>Dry.<|return|>", "Dry.", [])]:
        message = answer(tokenizer_of("gptoss"), preamble + rest, tools=TOOLS, split_reasoning=True).message
        assert (message.content, arguments_of(message)) == (f"I will look. {content}", calls)


def test_call_in_a_thought_that_the_prompt_opened_is_not_made():
    tokenizer = tokenizer_of("qwen3_5_think")
    call = as_written(tokenizer, SHORT).removesuffix("<|im_end|>\n")
    assert arguments_of(answer(tokenizer, f"{call}</think>{call}", tools=TOOLS).message) == [SHORT]


def test_replayed_calls_show_under_every_template_that_can_show_one():
    tokenizer, showing = stock_tokenizer("mistral_medium_3_5"), set()
    results = [{"role": "tool", "tool_call_id": f"call0000{at}", "content": f"Dry{at}"} for at in (1, 0)]
    for family, tokenizer.chat_template in CHAT_TEMPLATES.items():
        if "tool_calls" not in tokenizer.chat_template or not transformers_shows_a_call(tokenizer):
            continue
        showing.add(family)
        template = ChatTemplate(tokenizer, family)
        assert template.sample_call, family
        for content in (None, "Wait."):
            chat = [*QUESTION, replayed({"city": "Bern"}, {"city": "Oslo"}, content=content), *results]
            text = template.render(chat, InferRequest(chat), finished=False)
            assert [text.count(word) for word in ("Bern", "Oslo", "Dry0", "Dry1")] == [1] * 4, (family, content)
            assert '\\"Bern' not in text, family
        assert syntax_of(tokenizer) or not family.startswith(COMMON), family
    assert showing >= {*CONSTRAINED, "gptoss"}


def transformers_shows_a_call(tokenizer):
    for arguments in ({"city": "Bern"}, '{"city": "Bern"}'):
        for content in ("", None):
            turn = replayed({}, content=content)
            turn["tool_calls"][0]["function"]["arguments"] = arguments
            chat = [*QUESTION, turn, {"role": "tool", "tool_call_id": "call00000", "content": "Dry"}]
            try:
                if "Bern" in tokenizer.apply_chat_template(chat, tokenize=False):
                    return True
            except Exception:
                continue
    return False


def test_template_that_shows_one_call_a_turn_gets_each_with_its_result():
    results = [{"role": "tool", "tool_call_id": f"call0000{at}", "content": f"Dry{at}"} for at in (1, 0)]
    chat = [*QUESTION, replayed({"city": "Bern"}, {"city": "Oslo"}), *results]
    text = ChatTemplate(tokenizer_of("gptoss"), "").render(chat, InferRequest(chat), finished=False)
    assert text.index("Bern") < text.index("Dry0") < text.index("Oslo") < text.index("Dry1")


def test_list_of_calls_from_a_template_that_has_either_text_or_calls_in_a_turn():
    """Its calls are as Mistral Nemo's template writes them, which TRL does not have."""
    tokenizer = stock_tokenizer("mistral_medium_3_5")
    calls = "[TOOL_CALLS]{{ turn.tool_calls | map(attribute='function') | list | tojson }}</s>"
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.content }}{% if not turn.content %}CALLS{% endif %}{% endfor %}".replace(
            "CALLS", calls
        )
    )
    assert arguments_of(answer(tokenizer, as_written(tokenizer, FULL, SHORT)).message) == [FULL, SHORT]
    chat = [*QUESTION, replayed(SHORT, content="Wait.")]
    text = ChatTemplate(tokenizer, "").render(chat, InferRequest(chat), finished=True)
    assert text.index("Wait.") < text.index("Oslo")


@pytest.mark.parametrize(
    ("family", "has_tags"),
    [*((family, True) for family in CONSTRAINED), ("qwen3", False), ("qwen3_coder", False), ("glm5", False)],
)
def test_grammar_takes_what_the_template_writes_and_no_call_that_breaks_the_request(family, has_tags):
    tokenizer = tokenizer_of(family, has_tags=has_tags)
    spelling, calls = syntax_of(tokenizer).spelling, partial(only_calls, tokenizer)
    takes = partial(grammar_takes, tokenizer, SCHEMA)
    wrong = [SHORT | {"unit": "K"}, {"code": "1"}, SHORT | {"place": {"city": 5}}, SHORT | {"zone": 1}]
    for kind, prose in [("forced", ""), ("free", "If a < b, look.\n")][: 2 if spelling.trigger else 1]:
        assert takes(kind, prose + calls(FULL), parallel=False)
        assert takes(kind, prose + calls(SHORT), parallel=True)
        assert not takes(kind, prose + calls(SHORT, name="get-tide"), parallel=True)
        assert not any(takes(kind, prose + calls(each), parallel=True) for each in wrong)
        assert takes(kind, "No <need>.", parallel=True) == (kind == "free")
        if count_for(family) > 1:
            assert takes(kind, prose + calls(FULL, SHORT), parallel=True)
            assert not takes(kind, prose + calls(FULL, SHORT), parallel=False)
    for text, fits in [("12", True), (calls(SHORT), True), ("true", False)]:
        assert takes("forced", text, parallel=True, or_json={"type": "integer"}) == fits


INTEGER = {"type": "integer"}
CITY = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
DAYS = {"properties": {"days": INTEGER}, "required": ["days"]}
BERN, BOTH = {"city": "Bern"}, {"city": "Bern", "days": 3}
# Each schema comes with arguments to try, of which jsonschema says whether they fit.
OBJECTS = {
    "no properties": ({"type": "object"}, [{}, BERN]),
    "a map": ({"additionalProperties": INTEGER}, [{"a": 1, "b": 2}, BERN]),
    "more keys": (CITY | {"additionalProperties": INTEGER}, [BERN, BERN | {"city2": 1, "cl": 2}, BERN | {"x": "y"}]),
    "an optional key": ({"properties": {"days": INTEGER}, "additionalProperties": True}, [BERN, {"days": "x"}]),
    "only required": ({"required": ["city"]}, [BERN, {}]),
    "$ref": ({"$ref": "#/$defs/Days", "$defs": {"Days": DAYS}}, [{"days": 3}, {}, {"days": "x"}]),
    "allOf": ({"allOf": [CITY, DAYS]}, [BOTH, BERN, {"days": 3}]),
    "anyOf": ({"anyOf": [CITY, DAYS]}, [BERN, {"days": 3}, {}]),
    "anyOf beside properties": (
        {"properties": CITY["properties"] | DAYS["properties"], "anyOf": [{"required": [key]} for key in BOTH]},
        [BERN, BOTH, {"days": 3}, {}, {"days": "x"}],
    ),
    "constants without a type": ({"properties": {"days": {"enum": [3, "all"]}}}, [{"days": 3}, {"days": 4}]),
    "allOf in a value": (
        {"properties": {"days": {"allOf": [INTEGER, {"minimum": 2}, {"minimum": 1}]}}},
        [{"days": 3}, {"days": 1}, {"days": "x"}],
    ),
}


@pytest.mark.parametrize("case", OBJECTS)
@pytest.mark.parametrize(
    ("family", "has_tags"),
    [("qwen3_coder", True), ("glm5", True), ("glm5", False), ("deepseekv4_1_flash", True), ("gemma4", True)],
)
def test_forced_call_follows_the_whole_schema_and_is_read_back(family, has_tags, case):
    tokenizer, (schema, tried) = tokenizer_of(family, has_tags=has_tags), OBJECTS[case]
    for arguments in tried:
        text, fits = only_calls(tokenizer, arguments), jsonschema.Draft202012Validator(schema).is_valid(arguments)
        assert grammar_takes(tokenizer, schema, "forced", text, parallel=False) == fits, arguments
        if fits:
            ending = "</think>" if prompt_of(tokenizer).rstrip().endswith("<think>") else ""
            assert arguments_of(answer(tokenizer, ending + text, tools=tools_with(schema)).message) == [arguments]


@pytest.mark.parametrize("family", ["qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"patternProperties": {"^a": INTEGER}}, "patternProperties"),
        (CITY | {"dependentRequired": {"city": ["days"]}}, "dependentRequired"),
        ({"oneOf": [CITY, DAYS]}, "oneOf"),
        ({"$ref": "#/$defs/Gone"}, "Gone"),
        ({"$ref": "#"}, "no value fits"),
        ({"required": ["city"], "additionalProperties": False}, "no value fits"),
        ({"properties": {"a>b": INTEGER}}, "a>b"),
        ({"allOf": [{"anyOf": [CITY, DAYS]}] * 40}, "too large"),
    ],
)
def test_schema_that_the_syntax_cannot_follow_is_refused(family, schema, cause):
    tokenizer = tokenizer_of(family)
    with pytest.raises((InvalidRequestError, UnsupportedError), match=cause):
        CallGrammar(tokenizer, syntax_of(tokenizer).spelling, {"get-weather": schema}).forced(parallel=False)


def test_reference_to_the_whole_schema_is_not_taken_for_one_to_an_argument():
    tokenizer, schema = tokenizer_of("glm5"), {"properties": {"near": {"type": "array", "items": {"$ref": "#"}}}}
    with pytest.raises(UnsupportedError, match="must point into"):
        grammar_takes(tokenizer, schema, "forced", "", parallel=False)


@pytest.mark.parametrize(
    ("family", "readable", "unreadable"),
    [
        ("qwen3", "maps/get weather", 'get"weather'),
        ("qwen3_coder", "maps:get.weather", "maps/weather"),
        ("glm5", "m\u00e9t\u00e9o", "get weather"),
        ("lfm2_2_5_v3", "maps.weather", "maps:weather"),
    ],
)
def test_tool_name_is_read_back_or_refused(family, readable, unreadable):
    tokenizer = tokenizer_of(family)
    text = "</think>" + as_written(tokenizer, BERN, name=readable)
    [call] = answer(tokenizer, text, tools=tools_with(CITY, readable)).message.tool_calls
    assert call["function"]["name"] == readable
    with pytest.raises(InvalidRequestError, match=f"{unreadable}.*rename"):
        answer(tokenizer, text, tools=tools_with(CITY, unreadable))


def test_calls_that_the_template_leaves_out_are_refused():
    call = {"type": "function", "function": {"name": "find", "arguments": {"word": "rain"}}}
    question, answer = {"role": "user", "content": "Will it rain?"}, {"role": "assistant", "content": "Wait."}
    template = ChatTemplate(models.smol_tokenizer(), "SmolLM2")

    def render(calls):
        messages = [question, answer | {"tool_calls": calls}, question]
        return template.render(messages, InferRequest(messages=messages), finished=False)

    assert "Wait." in render([])
    with pytest.raises(UnsupportedError, match="SmolLM2 ignores a message's tool_calls"):
        render([call])

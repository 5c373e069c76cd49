"""Calls under real chat templates and no response template: replayed, read back, and held to a grammar."""

import json
from functools import cache
from typing import Literal

import llguidance.hf
import pydantic
import pytest

from infer_engines.sampling.constraints import lark
from infer_engines.tokenization.call_grammar import CallGrammar
from infer_engines.tokenization.call_syntaxes import syntax_of
from infer_engines.tokenization.chat_template import ChatTemplate
from swiftlite import InferRequest, UnsupportedError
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


def count_for(family):
    return 1 if syntax_of(tokenizer_of(family)).ends_turn else 2


@pytest.mark.parametrize("family", [*CONSTRAINED, "gptoss", "lfm2_2_5_v3", "nemotron_3_nano"])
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
    spelling, vocabulary = syntax_of(tokenizer).spelling, llguidance.hf.from_tokenizer(tokenizer)

    def calls(*arguments, **named):
        text = as_written(tokenizer, *arguments, **named)
        return text[: text.rindex(last := spelling.end or spelling.after or "}") + len(last)].lstrip("\n")

    def takes(kind, text, **options):
        grammar = getattr(CallGrammar(tokenizer, spelling, {"get-weather": SCHEMA}), kind)(**options)
        matcher = llguidance.LLMatcher(vocabulary, lark.of_grammar(grammar), log_level=0)
        assert not matcher.get_error()
        assert not matcher.get_grammar_warnings()
        return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()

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

"""What a request may ask of its tool calls. The model is random, so a call can come only from the grammar."""

import contextlib
import json
import threading

import pytest

from swiftlite import load_engine
from swiftlite.server.openai import schemas
from tests.support import models
from tests.support.servers import CHAT, HELLO, events_of, refusal, served
from tests.support.tools import ARGUMENTS, CHAT_TEMPLATES, TOOLS, caller, stock_tokenizer


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema, "strict": True}}


SMALL = [tool("tide", port={"type": "string", "enum": ["Brest", "Cork"]}), tool("wind", gusts={"type": "boolean"})]
FITTING = [
    ("tide", {"port": "Brest"}),
    ("tide", {"port": "Cork"}),
    ("wind", {"gusts": True}),
    ("wind", {"gusts": False}),
]
ASKED = HELLO | {"tools": SMALL, "n": 3, "temperature": 1, "seed": 0, "max_tokens": 120}
TIDE = {"type": "function", "function": {"name": "tide"}}


@contextlib.contextmanager
def serving(tokenizer, model=None):
    model = model or models.tiny(max_position_embeddings=4096)
    with (
        load_engine(model, tokenizer=tokenizer, device="cpu", kv_cache_bytes=2**24) as engine,
        served(engine) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def qwen():
    with serving(stock_tokenizer("qwen3", has_tags=True)) as server:
        yield server


def calls_of(response):
    assert response.status_code == 200, response.text
    return [
        [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
        for calls in (choice["message"].get("tool_calls", []) for choice in response.json()["choices"])
    ]


@pytest.mark.parametrize("family", ["llama3_1", "gemma4", "gptoss"])
def test_required_gives_one_call_that_fits(family):
    with serving(stock_tokenizer(family, has_tags=True)) as server:
        thoughtless = {"logit_bias": dict.fromkeys(openers(server), -100)}
        response = server.post(CHAT, ASKED | thoughtless | {"tool_choice": "required", "parallel_tool_calls": False})
    assert all(call in FITTING for [call] in calls_of(response))
    assert {choice["finish_reason"] for choice in response.json()["choices"]} == {"tool_calls"}


def openers(server):
    """Of thoughts, which a random model would never close. gpt-oss's has words, in whose first letter it differs."""
    tokenizer = server.service.engine.tokenizer
    ids = tokenizer.get_added_vocab()
    return [ids[token] for token in ("<think>", "<|channel>", "[THINK]") if token in ids] or tokenizer.encode("a")


def test_named_tool_is_the_one_called_in_a_stream_too(qwen):
    asked = ASKED | {"tool_choice": TIDE, "logit_bias": dict.fromkeys(openers(qwen), -100)}
    assert {name for [(name, _)] in calls_of(qwen.post(CHAT, asked))} == {"tide"}
    choices = [event["choices"][0] for event in events_of(qwen.post(CHAT, asked | {"stream": True}).text)]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert [call["function"]["name"] for call in calls] == ["tide"] * 3


def test_strict_call_that_the_model_chooses_to_start_fits(qwen):
    start = qwen.service.engine.tokenizer.convert_tokens_to_ids("<tool_call>")
    bias = {start: 4, **dict.fromkeys(openers(qwen), -100)}
    response = qwen.post(CHAT, ASKED | {"logit_bias": bias, "parallel_tool_calls": False, "n": 6})
    assert all(call in FITTING for [call] in calls_of(response))
    assert any(choice["message"]["content"] for choice in response.json()["choices"])


@pytest.mark.parametrize("stream", [False, True])
def test_strict_calls_are_checked_off_the_event_loop(qwen, monkeypatch, stream):
    threads = []
    monkeypatch.setattr(schemas, "fault_in", lambda *_: threads.append(threading.current_thread().name))
    qwen.post(CHAT, ASKED | {"tool_choice": TIDE, "logit_bias": dict.fromkeys(openers(qwen), -100), "stream": stream})
    assert [name.startswith("swiftlite-request") for name in threads] == [True] * 3


def test_json_answer_leaves_the_model_free_to_call(qwen):
    schema = {"type": "json_schema", "json_schema": {"name": "done", "schema": {"const": 7}}}
    asked = ASKED | {"response_format": schema, "parallel_tool_calls": False, "n": 12}
    response = qwen.post(CHAT, asked | {"logit_bias": dict.fromkeys(openers(qwen), -100)})
    contents = [(choice["message"]["content"] or "").strip() for choice in response.json()["choices"]]
    assert set(zip(contents, map(len, calls_of(response)), strict=True)) == {("7", 0), ("", 1)}


def test_without_a_grammar_strict_calls_are_checked_and_the_rest_is_refused():
    model, tokenizer = caller()
    tokenizer.chat_template = CHAT_TEMPLATES["qwen3"].replace('{"name": "', '{ "name": "')  # no spelling has this
    fitting, other = ({"type": "object", "properties": {"days": {"type": kind}}} for kind in ("integer", "string"))
    fitting, other = (
        HELLO | {"tools": [{"function": {"name": "weather", "parameters": schema, "strict": True}}]}
        for schema in (fitting, other)
    )
    with serving(tokenizer, model) as server:
        assert calls_of(server.post(CHAT, fitting)) == [[("weather", each) for each in ARGUMENTS]]
        assert refusal(failed := server.post(CHAT, other)) == (502, "invalid_tool_call")
        assert "$.days" in failed.text
        streamed = server.post(CHAT, other | {"stream": True}).text
        assert "invalid_tool_call" in streamed
        assert "Oslo" not in streamed
        for asked in ({"tool_choice": "required"}, {"parallel_tool_calls": False}, {"json_schema": {"const": 7}}):
            assert refusal(response := server.post(CHAT, fitting | asked)) == (400, "unsupported_parameter")
            assert "needs a grammar" in response.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "tides"}}}, "did you mean 'tide'"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [tool("tide", port={"type": "text"})]}, "not a JSON schema"),
        ({"tools": [tool("tide", port={"patternProperties": {}})]}, "patternProperties"),
        ({"regex": "a+"}, "regex"),
    ],
)
def test_refusals(qwen, fields, cause):
    response = qwen.post(CHAT, ASKED | fields)
    assert refusal(response)[0] == 400
    assert cause in response.text


def test_reference_outside_the_schema_is_not_read(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    assert "cannot be checked" in schemas.fault_in({}, {"$ref": other.as_uri()})


def test_pattern_that_would_fill_the_memory_is_not_compiled():
    for pattern in ("(?:(?:[(]{40}){40,}){40}", "a{50000}"):
        assert "cannot be checked" in schemas.fault_in("b", {"pattern": pattern})
    uuid = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\){0,99999}$"
    assert schemas.fault_in("12345678-1234-1234-1234-123456789abc", {"pattern": uuid}) is None

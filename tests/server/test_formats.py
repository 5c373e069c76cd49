"""`response_format` and `structured_outputs`, through the official client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from swiftlite import RequestConfig
from swiftlite.server.models import Model
from swiftlite.templates.prompting import Prompting
from tests.support import models
from tests.support.engines import PATIENCE
from tests.support.servers import CHAT, COMPLETIONS, HELLO, refusal, served

ASKED = {"model": "tiny", "max_tokens": 200, "temperature": 1, "seed": 0}


class Verdict(pydantic.BaseModel):
    grade: Literal["good", "bad"]
    is_sure: bool


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE) as client:
        yield client


def test_client_parses_every_sample_and_can_send_one_back(client):
    choices = client.chat.completions.parse(**HELLO, **ASKED, response_format=Verdict, n=4).choices
    assert [type(choice.message.parsed) for choice in choices] == [Verdict] * 4
    messages = [*HELLO["messages"], choices[0].message.model_dump(warnings=False), *HELLO["messages"]]
    with client.chat.completions.stream(messages=messages, **ASKED, response_format=Verdict) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_json_object_is_any_object(client, fields):
    bias = {str(models.encode(text)[0]): bias for text, bias in [("}", 100), ("[", 100), ("{", 50)]}
    [choice] = client.chat.completions.create(**HELLO, **ASKED, logit_bias=bias, extra_body=fields).choices
    assert json.loads(choice.message.content) == {}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"json": {"enum": [17, 18]}}, "1[78]"),
        ({"json": '{"const": true}', "disable_any_whitespace": False, "regex": None}, "true"),
        ({"regex": "[a-c]{3}", "json_object": False}, "[a-c]{3}"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
    ],
)
def test_structured_outputs_on_both_routes(server, constraint, pattern):
    body = ASKED | {"structured_outputs": constraint, "response_format": {"type": "text"}}
    assert re.fullmatch(pattern, server.post(CHAT, HELLO | body).json()["choices"][0]["message"]["content"])
    assert re.fullmatch(pattern, server.post(COMPLETIONS, {"prompt": "Hi"} | body).json()["choices"][0]["text"])


def test_content_has_no_thought_and_no_prefix(engine):
    base = Model("tiny", Prompting(template="qwen2_5", response_prefix="<think>\n").with_tokenizer(engine.tokenizer))
    body = HELLO | ASKED | {"max_reasoning_tokens": 3, "structured_outputs": {"json": {"const": 17}}}
    with served(engine, base=base) as server:
        split, whole = (server.post(CHAT, body | {"split_reasoning": it}).json()["choices"][0] for it in (None, False))
        prefixed = server.post(CHAT, body | {"chat_template_kwargs": {"response_prefix": "Well,"}})
    assert split["message"]["content"] == "17"
    assert split["message"]["reasoning_content"] in whole["message"]["content"]
    assert refusal(prefixed) == (400, "unsupported_parameter")


@pytest.mark.parametrize("thinks", [False, True])
def test_only_a_thinking_models_answer_is_split(server, engine, monkeypatch, thinks):
    monkeypatch.setattr(engine.tokenizer, "chat_template", engine.tokenizer.chat_template + "{# <think> #}" * thinks)
    [choice] = server.post(CHAT, HELLO | {"choice": ["yes"], "max_tokens": 1}).json()["choices"]
    assert ("reasoning_content" in choice["message"]) == thinks


def test_requests_constraint_replaces_the_servers(engine):
    with served(engine, defaults=RequestConfig(choice=["default"])) as server:
        for fields, text in [({}, "default"), ({"structured_outputs": {"regex": "mine"}}, "mine")]:
            assert server.post(COMPLETIONS, {"prompt": "Hi"} | fields).json()["choices"][0]["text"] == text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": "json"}, "an object"),
        ({"response_format": {"type": "xml"}}, "json_schema"),
        ({"response_format": {"type": "structural_tag", "format": {}}}, "not supported"),
        ({"response_format": {"type": "json_schema"}}, "an object"),
        ({"response_format": {"type": "json_object", "json_schema": {}}}, "its type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}}, "no field 'type'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "colour"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "send one"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"guided_json": {}}, "no field"),
    ],
)
def test_refusal_comes_before_the_stream(server, fields, cause):
    response = server.post(CHAT, HELLO | {"stream": True, "max_tokens": 1} | fields)
    assert refusal(response)[0] == 400
    assert cause in response.json()["error"]["message"]

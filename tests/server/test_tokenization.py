"""/tokenize and /detokenize, and the fields of a chat that shape its prompt."""

import copy
import json
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest
from tokenizers import decoders
from transformers.utils import chat_template_utils

from swiftlite import load_engine
from swiftlite.server.models import Model
from swiftlite.templates.prompting import Prompting
from tests.support import models
from tests.support.engines import wait_until
from tests.support.servers import CHAT, HELLO, refusal, served

ANSWERED = [*HELLO["messages"], {"role": "assistant", "content": "One river is the"}]
BODIES = {"/tokenize": {"prompt": "Hi"}, "/detokenize": {"tokens": [50]}}
TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")


@pytest.mark.parametrize("text", ["", "<|im_start|>The tide 潮 is high . "])
def test_text_comes_back_as_it_was(server, text):
    ids = models.encode(text)
    assert server.post("/tokenize", {"model": "tiny", "prompt": text, "return_token_strs": True}).json() == {
        "count": len(ids),
        "max_model_len": 2**18,
        "tokens": ids,
        "token_strs": models.smol_tokenizer().convert_ids_to_tokens(ids),
    }
    assert server.post("/detokenize", {"tokens": ids}).json() == {"prompt": text}


@pytest.fixture(scope="module")
def short():
    """A short context, and a tokenizer that adds a BOS and drops a text's first space, as SentencePiece's do."""
    tokenizer = copy.deepcopy(models.smol_tokenizer())
    tokenizer.add_bos_token = True
    tokenizer.backend_tokenizer.decoder = decoders.Metaspace("Ġ")
    engine = load_engine(models.tiny(), tokenizer=tokenizer, device="cpu", max_model_len=128)
    with engine, served(engine) as server:
        yield server


def test_special_tokens_are_added_unless_told(short):
    assert short.post("/tokenize", {"prompt": "Hi"}).json()["tokens"] == [1, *models.encode("Hi")]
    assert short.post("/tokenize", {"prompt": "Hi", "add_special_tokens": False}).json()["tokens"] == models.encode(
        "Hi"
    )


def test_prompt_may_be_longer_than_the_context_but_not_endless(short):
    for body in (lambda text: {"prompt": text}, lambda text: {"messages": [{"role": "user", "content": text}]}):
        assert short.post("/tokenize", body("a " * 200)).json()["count"] > 200
        assert refusal(short.post("/tokenize", body("a " * 60_000))) == (400, "invalid_value")
    assert refusal(short.post("/detokenize", {"tokens": [50] * 120_000})) == (400, "invalid_value")


def test_continued_message_keeps_its_next_space(short):
    [the] = models.encode(" the")
    body = {"messages": ANSWERED, "max_tokens": 1, "logit_bias": {the: 100}}
    for fields, content in [({}, "the"), ({"continue_final_message": True}, " the")]:
        assert short.post(CHAT, body | fields).json()["choices"][0]["message"]["content"] == content


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        ({"continue_final_message": True, "add_generation_prompt": False}, {"continue_final_message": True}),
        ({"continue_final_message": False, "reasoning_effort": "none"}, {"add_generation_prompt": True}),
    ],
)
def test_chat_has_the_templates_ids_on_both_routes(server, engine, fields, arguments):
    body = {"messages": ANSWERED, "max_tokens": 1, "return_token_ids": True} | fields
    ids = engine.tokenizer.apply_chat_template(ANSWERED, **arguments)["input_ids"]
    assert server.post(CHAT, body).json()["prompt_token_ids"] == ids
    assert server.post("/tokenize", body).json()["tokens"] == ids


@pytest.mark.parametrize(
    ("family", "effort", "outcome"),
    [
        ("gptoss", "low", {"reasoning_effort": "low"}),
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3", "high", {"enable_thinking": True}),
        ("qwen3_8", "low", {"reasoning_effort": "low"}),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("qwen3_8", "minimal", "Unexpected reasoning effort"),
        ("glm5_2", "high", {"reasoning_effort": "high"}),
        ("glm5_2", "max", {}),
        ("glm5_2", "low", "has no effort 'low'"),
        ("glm5_3", "none", "has no effort 'none'"),
        ("qwen2_5", "low", "no use for reasoning_effort"),
    ],
)
def test_effort_reaches_the_template_or_is_refused(server, engine, monkeypatch, family, effort, outcome):
    monkeypatch.setattr(engine.tokenizer, "chat_template", (TEMPLATES / f"{family}.jinja").read_text())
    monkeypatch.setattr(chat_template_utils, "datetime", Mock(now=lambda: datetime(2026, 1, 1)))
    reply = server.post("/tokenize", HELLO | {"reasoning_effort": effort}).json()
    if isinstance(outcome, str):
        assert outcome in reply["error"]["message"]
    else:
        prompt = engine.tokenizer.apply_chat_template(HELLO["messages"], add_generation_prompt=True, **outcome)
        assert reply["tokens"] == prompt["input_ids"]


def test_ms_swifts_template_takes_only_the_usual_ending(engine):
    base = Model("tiny", Prompting(template="qwen2_5").with_tokenizer(engine.tokenizer))
    with served(engine, base=base) as server:
        usual = {"add_generation_prompt": True, "continue_final_message": False, "max_tokens": 1}
        ids = server.post(CHAT, HELLO | usual | {"return_token_ids": True}).json()["prompt_token_ids"]
        assert server.post("/tokenize", HELLO).json()["tokens"] == ids
        for fields in ({"add_generation_prompt": False}, {"continue_final_message": True}, {"reasoning_effort": "low"}):
            assert refusal(server.post(CHAT, HELLO | fields)) == (400, "unsupported_parameter")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "exactly one"),
        ("/tokenize", HELLO | {"prompt": "Hi"}, "exactly one"),
        ("/tokenize", {"prompt": ["Hi"]}, "a string"),
        ("/tokenize", {"prompt": "\ud800"}, "Unicode"),
        ("/tokenize", {"prompt": "Hi", "model": "gpt"}, "no model"),
        ("/tokenize", {"prompt": "Hi", "tools": []}, "no field"),
        ("/tokenize", HELLO | {"chat_template_kwargs": {"chat_template": "Hi"}}, "its own chat_template"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "vocabulary"),
        ("/detokenize", {"tokens": [2**70]}, "vocabulary"),
        (CHAT, HELLO | {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        (CHAT, HELLO | {"continue_final_message": "yes"}, "True or False"),
        (CHAT, HELLO | {"add_generation_prompt": True, "chat_template_kwargs": {"add_generation_prompt": 0}}, "other"),
    ],
)
def test_refusals(server, path, body, cause):
    response = server.post(path, content=json.dumps(body))
    assert refusal(response)[0] in (400, 404)
    assert cause in response.json()["error"]["message"]


def test_routes_are_behind_the_guards(server, engine):
    key = {"Authorization": "Bearer secret"}
    with served(engine, api_key="secret", max_requests=1) as keyed:
        for path, body in BODIES.items():
            assert refusal(server.post(path, body, headers={"Origin": "http://localhost:1"}))[0] == 403
            assert refusal(server.post(path, content=b" " * (2**16 + 1))) == (413, "request_too_large")
            assert refusal(keyed.post(path, body)) == (401, "invalid_api_key")
            with keyed.begin(path, body, withheld=1, key="secret"):
                wait_until(lambda: keyed.metric("requests_admitted") == 1)
                assert refusal(keyed.post(path, body, headers=key)) == (429, "queue_full")
            wait_until(keyed.is_idle)
            assert keyed.post(path, body, headers=key).status_code == 200
            wait_until(keyed.is_idle)

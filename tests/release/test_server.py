"""The server's released routes, request fields and reply fields."""

import re

import pytest

from tests.release.signatures import assert_has
from tests.support.servers import events_of, served

SHARED_FIELDS = {
    "model": "tiny",
    "max_tokens": 2,
    "min_tokens": 2,
    "temperature": 1.0,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "n": 1,
    "seed": 0,
    "stop": ["never written"],
    "stop_token_ids": [0],
    "ignore_eos": True,
    "skip_special_tokens": True,
    "logprobs_mode": "raw",
    "num_beams": 1,
    "length_penalty": 1.0,
    "stream": False,
    "return_token_ids": True,
    "request_id": "mine",
    "user": "me",
    "logit_bias": {},
}
CHAT_FIELDS = SHARED_FIELDS | {
    "messages": [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi", "name": "me"}],
    "max_completion_tokens": 2,
    "logprobs": True,
    "top_logprobs": 1,
    "tools": [],
    "tool_choice": "none",
    "parallel_tool_calls": True,
    "chat_template_kwargs": {},
    "response_format": {"type": "text"},
    "metadata": {"run": "1"},
    "safety_identifier": "me",
    "prompt_cache_key": "mine",
}
COMPLETION_FIELDS = SHARED_FIELDS | {"prompt": "Hi", "logprobs": 1, "echo": False, "suffix": "", "best_of": 1}
REPLY = "id object created model choices usage"
CHOICE = "index finish_reason logprobs token_ids weight_versions"
USAGE = "prompt_tokens completion_tokens total_tokens prompt_tokens_details"
METRICS = """http_requests_total http_request_seconds first_token_seconds prompt_tokens_total cached_prompt_tokens_total
    generated_tokens_total requests_admitted sequences_running sequences_waiting kv_blocks_used kv_blocks_capacity
    preemptions weight_version"""


@pytest.fixture(scope="module")
def server(engine):
    with served(engine, admin_key="secret") as server:
        yield server


def ok(response):
    assert response.is_success, response.text
    return response


def test_chat(server):
    reply = ok(server.post("/v1/chat/completions", CHAT_FIELDS)).json()
    assert reply["id"] == "chatcmpl-mine"
    assert_has(reply, f"{REPLY} prompt_token_ids")
    assert_has(reply["usage"], USAGE)
    [choice] = reply["choices"]
    assert_has(choice, CHOICE)
    assert_has(choice["message"], "role content")
    assert_has(choice["logprobs"]["content"][0], "token logprob bytes top_logprobs")


def test_completion(server):
    reply = ok(server.post("/v1/completions", COMPLETION_FIELDS)).json()
    assert reply["id"] == "cmpl-mine"
    assert_has(reply, REPLY)
    assert_has(reply["usage"], USAGE)
    [choice] = reply["choices"]
    assert_has(choice, f"{CHOICE} text prompt_token_ids")
    assert_has(choice["logprobs"], "tokens token_logprobs top_logprobs text_offset")


@pytest.mark.parametrize(
    ("route", "fields", "text"),
    [("/v1/chat/completions", CHAT_FIELDS, "delta"), ("/v1/completions", COMPLETION_FIELDS, "text")],
)
def test_stream(server, route, fields, text):
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    first, *_, last = events_of(ok(server.post(route, fields | streaming)).text)
    assert_has(first, REPLY)
    assert_has(first["choices"][0], f"{CHOICE} {text}")
    assert_has(last["usage"], USAGE)


def test_error(server):
    response = server.post("/v1/completions", {"prompt": "Hi", "no_such_field": 1})
    assert_has(response.json()["error"], "message type param code")
    assert (response.status_code, response.json()["error"]["code"]) == (400, "unknown_parameter")


def test_models(server):
    for model in [ok(server.get("/v1/models")).json()["data"][0], ok(server.get("/v1/models/tiny")).json()]:
        assert_has(model, "id object created owned_by parent max_model_len")


def test_metrics(server):
    assert_has(set(re.findall(r"^# TYPE swiftlite_(\w+)", ok(server.get("/metrics")).text, re.MULTILINE)), METRICS)


def test_admin_routes_and_health(server):
    for route, body, status in [
        ("/admin/abort", None, "ok"),
        ("/admin/flush_cache", None, "ok"),
        ("/admin/sleep", {"level": 1}, "asleep"),
        ("/admin/wake_up", None, "ok"),
    ]:
        ok(server.post(route, body, headers={"Authorization": "Bearer secret"}))
        assert ok(server.get("/health")).json()["status"] == status

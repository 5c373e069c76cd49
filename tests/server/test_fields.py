"""A field is honoured or refused, and every refusal has OpenAI's shape."""

import json
import typing

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionFields

from swiftlite import RequestConfig
from swiftlite.server.bodies import MAX_NESTING
from swiftlite.server.models import Model
from swiftlite.templates.prompting import Prompting
from tests.support.servers import CHAT, COMPLETIONS, HELLO, events_of, refusal, served
from tests.support.tools import TOOLS

BODIES = {CHAT: HELLO | {"max_tokens": 1}, COMPLETIONS: {"prompt": "Hello", "max_tokens": 1}}
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}


@pytest.mark.parametrize(("path", "fields"), [(CHAT, ChatFields), (COMPLETIONS, CompletionFields)])
def test_every_field_of_the_official_client_is_known_and_read(server, path, fields):
    for name in typing.get_type_hints(fields).keys() - LABELS:
        response = server.post(path, BODIES[path] | {name: {"nonsense": -1}})
        status, code = refusal(response)
        assert status in (400, 404), name
        assert code != "unknown_parameter" or "nonsense" in response.text, name


@pytest.mark.parametrize("path", BODIES)
def test_bias_has_string_keys_and_masks_come_with_each_choice(server, path):
    bias = {"70": 100, "80": 100}
    asked = {"max_tokens": 3, "n": 2, "top_k": 2, "logit_bias": bias, "return_token_ids": True}
    plain = server.post(path, BODIES[path] | asked).json()["choices"]
    assert {token_id for choice in plain for token_id in choice["token_ids"]} <= {70, 80}
    assert "sampling_mask" not in plain[0]

    body = BODIES[path] | asked | {"return_sampling_mask": True}
    assert [choice["sampling_mask"] for choice in server.post(path, body).json()["choices"]] == [[[70, 80]] * 3] * 2
    events = events_of(server.post(path, body | {"stream": True}).text)
    assert [mask for event in events for mask in event["choices"][0]["sampling_mask"]] == [[70, 80]] * 6


def test_null_and_values_that_ask_for_nothing_pass(server):
    nulls = dict.fromkeys(typing.get_type_hints(ChatFields))
    idle = {"logit_bias": {}, "response_format": {"type": "text"}, "store": False, "tools": [], "user": "me"}
    idle |= {"add_special_tokens": False, "echo": False, "priority": 0, "use_beam_search": False}
    assert server.post(CHAT, nulls | idle | BODIES[CHAT]).json()["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("path", "fields", "code", "cause"),
    [
        (CHAT, {"temprature": 1}, "unknown_parameter", "did you mean 'temperature'"),
        (CHAT, {"_checkpoint_filters": False}, "unknown_parameter", "_checkpoint_filters"),
        (CHAT, {"logit_bias": {"five": 1}}, "invalid_value", "logit_bias"),
        (CHAT, {"tools": TOOLS}, "unsupported_parameter", "response_template"),
        (CHAT, {"tools": TOOLS, "tool_choice": "required"}, "unsupported_parameter", "cannot be read"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "Hi"}}, "unsupported_parameter", "its own chat_template"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}, "unsupported_parameter", "ignores"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "4"}]},
            "unsupported_parameter",
            "tool_calls",
        ),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "unsupported_parameter", "'file'"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "unsupported_parameter", "images"),
        (CHAT, {"messages": [{"role": "usr", "content": "Hi"}]}, "invalid_value", "role"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "invalid_value", "Unicode"),
        (CHAT, {"messages": []}, "invalid_value", "empty"),
        (CHAT, {"messages": None}, "invalid_value", "messages"),
        (CHAT, {"max_completion_tokens": 2}, "invalid_value", "differ"),
        (CHAT, {"stream": True, "temperature": -1}, "invalid_value", "temperature"),
        (CHAT, {"stream_options": {"include_usage": True}}, "invalid_value", "stream=true"),
        (CHAT, {"logprobs_mode": "sampled"}, "invalid_value", "needs logprobs"),
        (CHAT, {"tool_choice": "required"}, "invalid_value", "tool_choice"),
        (CHAT, {"echo": True}, "unsupported_parameter", "echo"),
        (COMPLETIONS, {"best_of": 2}, "unsupported_parameter", "best_of"),
        (COMPLETIONS, {"prompt": []}, "invalid_value", "empty"),
        (COMPLETIONS, {"prompt": [[5], [10**6]], "stream": True}, "invalid_value", "1000000"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 4096}, "invalid_value", "4096 samples"),
        (COMPLETIONS, {"min_tokens": 2**18, "max_tokens": None}, "context_length_exceeded", "max_model_len"),
    ],
)
def test_refusal_names_its_cause(server, path, fields, code, cause):
    response = server.post(path, content=json.dumps(BODIES[path] | fields))
    assert refusal(response) == (400, code)
    assert cause in response.json()["error"]["message"]


def test_unknown_models_routes_and_methods(server):
    assert refusal(server.post(CHAT, HELLO | {"model": "gpt"})) == (404, "model_not_found")
    assert refusal(server.get("/v1/models/org/gpt")) == (404, "model_not_found")
    assert refusal(server.get("/docs")) == (404, "not_found")
    assert refusal(server.get(CHAT)) == (405, "method_not_allowed")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"top_p": NaN}', b'{"prompt": "\xff"}', b"[" * 30_000])
def test_body_that_is_not_a_json_object(server, content):
    assert refusal(server.post(CHAT, content=content)) == (400, "invalid_json")


def test_nesting_up_to_the_limit_passes(server):
    def nested(levels):
        return server.post(CHAT, BODIES[CHAT] | {"metadata": json.loads("[" * (levels - 1) + "]" * (levels - 1))})

    assert nested(MAX_NESTING).status_code == 200
    assert refusal(nested(MAX_NESTING + 1)) == (400, "invalid_json")


def test_size_up_to_the_limit_passes_whether_it_is_declared_or_not(server):
    body = json.dumps(BODIES[CHAT]).encode().ljust(server.service.settings.max_body_bytes)
    assert server.post(CHAT, content=body).status_code == 200
    assert refusal(server.post(CHAT, content=body + b" ")) == (413, "request_too_large")
    assert refusal(server.post(CHAT, content=iter([body, b" "]))) == (413, "request_too_large")


def test_text_completion_has_sixteen_tokens_unless_told(server):
    reply = server.post(COMPLETIONS, {"prompt": "Hello", "ignore_eos": True, "request_id": "mine"}).json()
    assert (reply["id"], reply["usage"]["completion_tokens"]) == ("cmpl-mine", 16)
    for min_tokens, length in [(2, 16), (20, 20)]:
        reply = server.post(COMPLETIONS, {"prompt": "Hello", "ignore_eos": True, "min_tokens": min_tokens}).json()
        assert reply["usage"]["completion_tokens"] == length


def test_servers_defaults_and_prompting_apply_and_a_request_wins(engine):
    prompting = Prompting(template="qwen2_5", system="Be brief.", response_prefix="Well,")
    base = Model("tiny", prompting.with_tokenizer(engine.tokenizer))
    with served(engine, base=base, defaults=RequestConfig(max_tokens=3)) as server:
        reply = server.post(CHAT, HELLO | {"return_token_ids": True}).json()
        events = events_of(server.post(CHAT, HELLO | {"stream": True}).text)
        assert server.post(CHAT, HELLO | {"max_completion_tokens": 5}).json()["usage"]["completion_tokens"] == 5
    prompt, [choice] = engine.tokenizer.decode(reply["prompt_token_ids"]), reply["choices"]
    assert "Be brief." in prompt
    assert prompt.endswith("Well,")
    assert len(choice["token_ids"]) == 3
    assert choice["message"]["content"] == "Well," + engine.tokenizer.decode(choice["token_ids"])
    assert choice["message"]["content"] == "".join(event["choices"][0]["delta"]["content"] for event in events)


def answers(server, path, **fields):
    body = BODIES[path] | {"max_tokens": 6, "seed": 0, "return_token_ids": True} | fields
    return [tuple(choice["token_ids"]) for choice in server.post(path, body).json()["choices"]]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_several_choices_are_samples_unless_the_request_is_greedy(server, path):
    assert len(set(answers(server, path, n=4))) == 4
    assert answers(server, path, n=4) == answers(server, path, n=4, temperature=1)
    assert answers(server, path, n=2, temperature=0, top_p=0.9) == 2 * answers(server, path, top_p=1)


@pytest.mark.parametrize(
    ("defaults", "asked", "in_effect"),
    [
        ({"temperature": 0}, {"n": 3}, {}),
        ({"temperature": 0}, {"top_p": 0.9}, {}),
        ({"temperature": 0}, {"min_p": 0.1}, {}),
        ({"top_k": 1}, {"top_p": 0.9}, {}),
        ({"temperature": 0}, {"top_p": 1}, {"temperature": 0}),
        ({"temperature": 0, "top_k": 2}, {"temperature": 0.7}, {"top_k": 2}),
        ({"top_k": 1}, {"temperature": 0.7}, {}),
        ({"temperature": 0.01}, {"n": 3}, {"temperature": 0.01}),
        ({"temperature": 0.7, "top_p": 0.9}, {"num_beams": 2}, {}),
        ({"max_tokens": 2}, {"min_tokens": 4, "max_tokens": None}, {"max_tokens": 4}),
    ],
    ids=str,
)
def test_servers_default_gives_way_to_a_request_that_it_would_undo(engine, server, defaults, asked, in_effect):
    with served(engine, defaults=RequestConfig(**defaults)) as with_defaults:
        assert answers(with_defaults, CHAT, **asked) == answers(server, CHAT, **asked | in_effect)

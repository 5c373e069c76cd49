"""`echo` and `prompt_logprobs`, against one forward pass."""

import pytest

from swiftlite import AdapterRequest
from swiftlite.server.models import Model
from swiftlite.server.openai import prompts
from tests.support import models, oracle
from tests.support.engines import paused, wait_until
from tests.support.servers import CHAT, COMPLETIONS, HELLO, events_of, refusal, served

TEXT = "<|im_start|>The tide 潮 is high."
ECHO = {"echo": True, "logprobs": 2, "max_tokens": 3, "return_token_ids": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
ANSWERED = [*HELLO["messages"], {"role": "assistant", "content": "One river is the"}]


@pytest.fixture(scope="module")
def model():
    return models.tiny(max_position_embeddings=2**18)


def expected(model, ids):
    return pytest.approx(oracle.logprobs(model, ids[:1], ids[1:]).tolist(), abs=oracle.TOLERANCE)


def likeliest(model, ids, count):
    return oracle.logits(model, ids[:1], ids[1:]).log_softmax(-1).topk(count)


def test_echo_has_each_prompts_logprobs_before_each_samples(server, model):
    given = [TEXT, models.random_ids(40), [50]]
    choices = server.post(COMPLETIONS, ECHO | {"prompt": given, "n": 2, "seed": 0}).json()["choices"]
    assert [choice["prompt_token_ids"] for choice in choices[::2]] == [models.encode(TEXT), *given[1:]]
    for choice in choices:
        ids, logprobs = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
        assert choice["text"] == models.smol_tokenizer().decode(ids)
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == expected(model, ids)
        for top, values in zip(logprobs["top_logprobs"][1:], likeliest(model, ids, 2).values.tolist(), strict=True):
            assert [*top.values()][:2] == pytest.approx(values, abs=oracle.TOLERANCE)


def test_answer_reuses_the_prefill_that_scored_its_prompt(server):
    usage = server.post(COMPLETIONS, ECHO | {"prompt": models.random_ids(200, seed=19)}).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 150


def test_offsets_point_at_the_tokens(server):
    [choice] = server.post(COMPLETIONS, ECHO | {"prompt": TEXT, "logit_bias": {"70": 100}}).json()["choices"]
    pairs = [*zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)]
    assert all(choice["text"].startswith(token, at) for token, at in pairs if not token.startswith("bytes:"))
    assert pairs[-3][1] == len(TEXT)


def test_offsets_skip_what_the_tokenizer_added():
    pieces = [b"<s>", b" The", b" tide"]
    tokens = [prompts.TokenLogprob("", token_id, 0, list(piece), []) for token_id, piece in enumerate(pieces)]
    assert prompts._offsets("The tide", tokens, frozenset([0])) == [0, 0, 3]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_stream_adds_up_to_the_whole_reply(server, model, max_tokens):
    body = ECHO | {"prompt": TEXT, "max_tokens": max_tokens, "prompt_logprobs": 0}
    whole = server.post(COMPLETIONS, body).json()
    *events, last = events_of(server.post(COMPLETIONS, body | STREAM).text)
    chunks, [choice] = [event["choices"][0] for event in events], whole["choices"]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    assert [at for chunk in chunks for at in chunk["logprobs"]["text_offset"]] == choice["logprobs"]["text_offset"]
    logprobs = [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]]
    assert logprobs[1:] == expected(model, models.encode(TEXT) + choice["token_ids"])
    assert ["prompt_logprobs" in chunk for chunk in chunks] == [True] + [False] * (len(chunks) - 1)
    assert chunks[-1]["finish_reason"] == choice["finish_reason"] == "length"
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"] == len(models.encode(TEXT)) + max_tokens


def test_echo_without_logprobs_is_only_text(server):
    plain, echoed = (
        server.post(COMPLETIONS, {"prompt": TEXT, "max_tokens": 2, "echo": echo}).json()["choices"][0]
        for echo in (False, True)
    )
    assert echoed == plain | {"text": TEXT + plain["text"]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": TEXT, "echo": True, "logprobs": 5}),
        (CHAT, HELLO),
        (CHAT, {"messages": ANSWERED}),
        (CHAT, {"messages": ANSWERED, "continue_final_message": True}),
    ],
)
def test_prompt_logprobs_are_raw_and_have_vllms_shape(server, model, path, body):
    asked = {"prompt_logprobs": 2, "max_tokens": 1, "temperature": 0.5, "return_token_ids": True}
    reply = server.post(path, body | asked).json()
    holder = reply if path == CHAT else reply["choices"][0]
    ids, [first, *positions] = holder["prompt_token_ids"], holder["prompt_logprobs"]
    assert first is None
    assert [at[str(token_id)]["logprob"] for at, token_id in zip(positions, ids[1:], strict=True)] == expected(
        model, ids
    )
    for position, token_id, top in zip(positions, ids[1:], likeliest(model, ids, 2).indices.tolist(), strict=True):
        assert {int(key): entry["rank"] for key, entry in position.items()} == {token_id: None, top[0]: 1, top[1]: 2}
    assert positions[-1][str(ids[-1])]["decoded_token"] == models.smol_tokenizer().decode(ids[-1:])


def test_prompt_is_scored_under_the_named_adapter(engine, tmp_path):
    (tuned := models.with_lora(models.tiny())).save_pretrained(tmp_path)
    with served(engine, Model("tuned", adapter=AdapterRequest("tuned", tmp_path))) as server:
        [choice] = server.post(COMPLETIONS, ECHO | {"model": "tuned", "prompt": TEXT}).json()["choices"]
    assert choice["logprobs"]["token_logprobs"][1:] == expected(tuned, models.encode(TEXT) + choice["token_ids"])


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"echo": 1}, "invalid_value", "echo"),
        ({"echo": False, "max_tokens": 0}, "invalid_value", "max_tokens"),
        ({"max_tokens": 0, "min_tokens": 1}, "invalid_value", "min_tokens"),
        ({"prompt_logprobs": -1}, "invalid_value", "prompt_logprobs"),
        ({"logprobs_mode": "sampled"}, "unsupported_parameter", "'raw'"),
        ({"n": 4096, "logprobs": 1024}, "invalid_value", "fewer prompts"),
        ({"prompt": [50] * 4096, "echo": False, "prompt_logprobs": 1024}, "invalid_value", "fewer prompts"),
    ],
)
def test_refusals(server, fields, code, cause):
    response = server.post(COMPLETIONS, ECHO | {"prompt": TEXT} | fields)
    assert refusal(response) == (400, code)
    assert cause in response.json()["error"]["message"]


def test_client_that_leaves_ends_its_scoring(server, engine):
    with paused(engine, "keep"):
        with server.begin(COMPLETIONS, ECHO | {"prompt": TEXT}):
            wait_until(lambda: server.metric("sequences_waiting") == 2)
        wait_until(server.is_idle)
    assert server.post(COMPLETIONS, ECHO | {"prompt": TEXT}).status_code == 200

"""The official client against `swift deploy`, whose answers must be those of an engine in this process."""

import base64
import json
from operator import attrgetter

import openai
import pytest

from swiftlite import AdapterRequest, InferRequest, RequestConfig
from tests.support import oracle, tools, vision
from tests.support.engines import PATIENCE
from tests.support.servers import HELLO, deployed

MODEL = "org/tiny"
SAMPLING = {"max_tokens": 12, "temperature": 0.9, "top_p": 0.95, "seed": 3, "n": 2, "frequency_penalty": 0.5}
IDS = {"extra_body": {"return_token_ids": True}}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, for text completions


def client_of(server, key="secret"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


def close_to(logprobs):
    return pytest.approx(logprobs, abs=oracle.TOLERANCE)


def by_index(chunks):
    choices = sorted((choice for chunk in chunks for choice in chunk.choices), key=attrgetter("index"))
    return [[choice for choice in choices if choice.index == index] for index in range(choices[-1].index + 1)]


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def test_chat(client, engine):
    [wanted] = engine.infer([HELLO], RequestConfig(**SAMPLING, logprobs=True, top_logprobs=3))
    reply = client.chat.completions.create(model=MODEL, **HELLO, **SAMPLING, logprobs=True, top_logprobs=3, **IDS)
    type(reply).model_validate(reply.to_dict())  # the client itself does not check the schema
    assert (reply.model, reply.prompt_token_ids) == (MODEL, wanted.prompt_token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (wanted.usage.prompt_tokens, 24)
    for got, choice in zip(reply.choices, wanted.choices, strict=True):
        assert (got.index, got.token_ids, got.finish_reason) == (choice.index, choice.token_ids, "length")
        assert got.message.content == choice.message.content
        assert [token.logprob for token in got.logprobs.content] == close_to(choice.token_logprobs)
        for ours, theirs in zip(got.logprobs.content, choice.logprobs.content, strict=True):
            assert [rival.bytes for rival in ours.top_logprobs] == [rival.bytes for rival in theirs.top_logprobs]


def test_chat_stream_adds_up_to_the_answer(client, engine):
    settings = SAMPLING | {"max_tokens": 60, "logprobs": True}
    [free] = engine.infer([HELLO], RequestConfig(**settings))
    settings["stop"] = [free.choices[1].message.content[40:52]]
    [wanted] = engine.infer([HELLO], RequestConfig(**settings))
    assert [choice.finish_reason for choice in wanted.choices] == ["length", "stop"]

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model=MODEL, **HELLO, **settings, **options, **IDS)
    assert (last.choices, last.usage.total_tokens) == ([], wanted.usage.total_tokens)
    assert len({type(chunk).model_validate(chunk.to_dict()).id for chunk in [*chunks, last]}) == 1
    for parts, choice in zip(by_index(chunks), wanted.choices, strict=True):
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [token_id for part in parts for token_id in part.token_ids] == choice.token_ids
        assert [token.logprob for part in parts for token in part.logprobs.content] == close_to(choice.token_logprobs)
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Once", ["Once", "Twice upon"], [50, 60], [[50, 60], [50, 60]]])
def test_completions(client, engine, prompt, stream):
    prompts = [prompt] if prompt in ("Once", [50, 60]) else prompt
    requests = [{"prompt" if isinstance(each, str) else "token_ids": each} for each in prompts]
    responses = engine.infer(requests, RequestConfig(**SAMPLING, logprobs=True, top_logprobs=2))
    reply = client.completions.create(model=MODEL, prompt=prompt, **SAMPLING, logprobs=2, stream=stream, **IDS)
    wanted = [(response.prompt_token_ids, choice) for response in responses for choice in response.choices]
    for parts, (prompt_ids, choice) in zip(by_index(reply if stream else [reply]), wanted, strict=True):
        tokens, logprobs, likeliest, offsets = (
            [value for part in parts for value in getattr(part.logprobs, name)]
            for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        )
        assert parts[0].prompt_token_ids == prompt_ids
        assert "".join(part.text for part in parts) == choice.text
        assert logprobs == close_to(choice.token_logprobs)
        assert [rivals[token] for rivals, token in zip(likeliest, tokens, strict=True)] == logprobs
        assert min(map(len, likeliest)) >= 2
        if choice.text.isascii():
            special = {token.content for token in engine.tokenizer.added_tokens_decoder.values() if token.special}
            shown = ["" if token in special else token for token in tokens]
            assert [choice.text[at : at + len(token)] for at, token in zip(offsets, shown, strict=True)] == shown


def test_adapters_are_models(client, engine, adapter):
    assert [(model.id, model.parent) for model in client.models.list()] == [(MODEL, None), ("tuned", MODEL)]
    assert client.models.retrieve(MODEL).max_model_len == 2**18
    config = RequestConfig(max_tokens=4, logprobs=True)
    [base], [tuned] = (engine.infer([HELLO], config, adapter_request=it) for it in (None, AdapterRequest("a", adapter)))
    [got] = client.chat.completions.create(model="tuned", **HELLO, max_tokens=4, logprobs=True).choices
    logprobs = [token.logprob for token in got.logprobs.content]
    assert logprobs == close_to(tuned.choices[0].token_logprobs)
    assert logprobs != close_to(base.choices[0].token_logprobs)


def test_errors_are_the_clients_own(client, server):
    with pytest.raises(openai.NotFoundError, match="choose from org/tiny, tuned"):
        client.chat.completions.create(model="gpt", **HELLO)
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model=MODEL, **HELLO, verbosity="low", stream=True)
    assert (refused.value.code, refused.value.param) == ("unsupported_parameter", "verbosity")
    with pytest.raises(openai.AuthenticationError):
        client_of(server, "wrong").models.list()


def test_defaults_are_loopback_and_no_admin_routes(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert server.post("/admin/sleep", {}, headers={"Authorization": "Bearer secret"}).status_code == 404


def test_tool_calls_and_their_results(tmp_path):
    model, tokenizer = tools.caller()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    asked = {"model": tmp_path.name, "tools": tools.TOOLS, "max_tokens": 20}
    with deployed(tmp_path, "--infer_backend", "transformers") as server, client_of(server) as client:
        [whole] = client.chat.completions.create(**HELLO, **asked).choices
        with client.chat.completions.stream(**HELLO, **asked) as stream:
            [streamed] = stream.until_done().current_completion_snapshot.choices
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Dry"} for call in whole.message.tool_calls]
        seconds = [
            client.chat.completions.create(messages=[*HELLO["messages"], choice.message, *results], **asked, **IDS)
            for choice in (whole, streamed)
        ]
        [plain] = client.chat.completions.create(**HELLO, **asked, tool_choice="none").choices

    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == tools.ARGUMENTS
        assert [call.id for call in choice.message.tool_calls] == [result["tool_call_id"] for result in results]
    for second in seconds:  # the model sees its turn as it wrote it
        assert "".join(tools.PIECES) + "<|im_end|>" in tokenizer.decode(second.prompt_token_ids)
    assert (plain.finish_reason, plain.message.tool_calls) == ("stop", None)


def test_images(tmp_path, load):
    folder, pictures = vision.save_vlm(tmp_path / "vlm", "qwen2_vl"), [vision.picture(0), vision.picture(1, (56, 84))]
    request = InferRequest(vision.chat([*pictures, "Which?"]))
    [wanted] = load(folder).infer([request], RequestConfig(**SAMPLING, logprobs=True))
    pictures[1].save(tmp_path / "second.png")
    urls = [f"data:image/png;base64,{base64.b64encode(vision.encoded(pictures[0])).decode()}", "second.png"]
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "Which?"}]
    asked = {"model": "vlm", "messages": [{"role": "user", "content": parts}], "logprobs": True, "stream": True}

    with deployed(folder, "--allowed_local_media_path", tmp_path, "--torch_dtype", "float32") as server:
        chunks = list(client_of(server).chat.completions.create(**asked, **SAMPLING, **IDS))
        (tmp_path / "second.png").write_text("No picture.")
        with pytest.raises(openai.BadRequestError, match="image"):
            client_of(server).chat.completions.create(**asked)
    assert chunks[0].prompt_token_ids == wanted.prompt_token_ids
    for parts, choice in zip(by_index(chunks), wanted.choices, strict=True):
        assert [token.logprob for part in parts for token in part.logprobs.content] == close_to(choice.token_logprobs)

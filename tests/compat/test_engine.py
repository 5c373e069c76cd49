"""An engine's calls, as ms-swift's scripts make them."""

import asyncio
import gc
from dataclasses import replace

import pytest

from swiftlite import InvalidRequestError, UnsupportedError
from swiftlite.compat import InferEngine, InferRequest, InferStats, RequestConfig, TransformersEngine, get_template
from tests.compat.checks import DETAILED, ask, assert_all_calls_agree, assert_runs, text_of
from tests.support import models
from tests.support.engines import load_of, wait_until
from tests.support.programs import python

ENDLESS = RequestConfig(temperature=0, stream=True)


def prompt_of(engine, request):
    [response] = engine.infer([request], RequestConfig(1, return_details=True))
    return engine.tokenizer.decode(response.prompt_token_ids)


def test_importing_loads_nothing_heavy():
    code = "import sys; from swiftlite.compat import *; print({'torch', 'transformers'} & {*sys.modules})"
    assert python(code).stdout == "set()\n"


def test_blocking_streaming_and_async_calls_agree(engine):
    assert_all_calls_agree(engine)


def test_logprobs_are_raw_and_ids_come_only_with_details(engine, reference):
    [entry, *_] = assert_runs(reference, engine).choices[0].logprobs["content"]
    assert entry.keys() == {"token", "logprob", "bytes"}
    [response] = engine.infer([ask()], RequestConfig(2, logprobs=True, top_logprobs=3))
    assert (response.prompt_token_ids, response.choices[0].token_ids) == (None, None)
    assert [len(entry["top_logprobs"]) for entry in response.choices[0].logprobs["content"]] == [3, 3]


def test_each_of_n_samples_is_streamed(engine):
    config = replace(DETAILED, n=6, best_of=6)
    texts = [choice.message.content for choice in engine.infer([ask()], config)[0].choices]
    chunks = list(engine.infer([ask()], replace(config, stream=True))[0])
    assert [text_of(chunks, index) for index in range(6)] == texts
    assert len(set(texts)) == 6


def test_streams_start_unread_and_stop_when_dropped(engine):
    streams = engine.infer([ask("One"), ask("Two")], ENDLESS)
    wait_until(lambda: load_of(engine.engine) == 2)
    next(streams[0])
    del streams
    gc.collect()
    engine.infer([ask()], RequestConfig(2))
    assert load_of(engine.engine) == 0


def test_a_refused_stream_stops_those_before_it(engine):
    with pytest.raises(InvalidRequestError, match="empty") as _kept_with_its_frames:
        engine.infer([ask(), ask("")], ENDLESS)
    engine.infer([ask()], RequestConfig(2))
    assert load_of(engine.engine) == 0


def test_stats_count_and_reset(engine, capsys):
    stats = InferStats()
    responses = engine.infer([ask("One"), ask("Two words")], RequestConfig(3), [stats])
    for chunk in engine.infer([ask("One")], RequestConfig(4, stream=True), [stats], use_tqdm=True)[0]:
        stats.update(chunk)
    one, two = (response.usage.prompt_tokens for response in responses)
    found = stats.compute()
    assert (found["num_prompt_tokens"], found["num_generated_tokens"], found["num_samples"]) == (2 * one + two, 10, 3)
    assert found["tokens/s"] == pytest.approx(10 / found["runtime"])
    assert "1/1" in capsys.readouterr().err
    stats.reset()
    assert stats.compute()["num_samples"] == 0


@pytest.mark.parametrize("template_type", [None, "chatml"])
def test_a_final_assistant_message_is_continued(engine, monkeypatch, template_type):
    monkeypatch.setattr(engine, "template", get_template(engine.processor, template_type=template_type))
    request = ask()
    opening = prompt_of(engine, request)
    request.messages += [{"role": "assistant", "content": "The longest is"}]
    assert prompt_of(engine, request) == f"{opening}The longest is"
    request.messages[-1]["content"] = None
    assert prompt_of(engine, request) == opening


@pytest.fixture(scope="module")
def scripted():
    script = models.encode("\n") + models.encode(" red<repo_name> green blue<file_sep>")
    model = models.scripted(script)
    model.generation_config.update(eos_token_id=script[-1], max_new_tokens=2)  # ms-swift ignores that limit
    engine = TransformersEngine(model, template=get_template(models.smol_tokenizer()))
    yield engine
    engine.engine.close()


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ([], " red<repo_name> green blue"),
        (["gre"], " red<repo_name> green"),
        (["<repo_name>"], " red<repo_name>"),
        (["<repo_name> green"], " red<repo_name> green"),
    ],
)
def test_text_keeps_stop_strings_and_special_tokens_but_not_the_end_of_the_turn(scripted, stop, text):
    [choice] = scripted.infer([ask()], RequestConfig(stop=stop))[0].choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert text_of(scripted.infer([ask()], RequestConfig(stop=stop, stream=True))[0]) == text


def test_a_response_prefix_opens_the_answer(engine, monkeypatch):
    template = get_template(engine.processor, template_type="chatml", response_prefix="Well,")
    monkeypatch.setattr(engine, "template", template)
    requests = [ask(), ask(chat_template_kwargs={"response_prefix": "No,"})]
    texts = [response.choices[0].message.content for response in engine.infer(requests, DETAILED)]
    assert [text.partition(",")[0] for text in texts] == ["Well", "No"]
    assert list(map(text_of, engine.infer(requests, replace(DETAILED, stream=True)))) == texts


@pytest.mark.parametrize(
    ("name", "value"), [("prompt_logprobs", 0), ("best_of", 2), ("structured_outputs_regex", "a+")]
)
def test_settings_that_we_lack_are_named(engine, name, value):
    with pytest.raises(UnsupportedError, match=name):
        engine.infer([ask()], RequestConfig(1, **{name: value}))


@pytest.mark.parametrize("name", ["audios", "videos", "objects", "solution"])
def test_fields_that_we_lack_are_named(engine, name):
    with pytest.raises(UnsupportedError, match=name):
        engine.infer([vars(ask()) | {name: ["a"]}], RequestConfig(1))


def test_hooks_and_attributes_that_would_do_nothing_are_named(engine):
    with pytest.raises(UnsupportedError, match="pre_infer_hook"):
        asyncio.run(engine.infer_async(ask(), pre_infer_hook=dict))
    with pytest.raises(UnsupportedError, match=r"engine\.strict"):
        engine.strict = False
    with pytest.raises(UnsupportedError, match="get_template"):
        engine.template = "qwen"
    with pytest.raises(UnsupportedError, match="another tokenizer"):
        engine.template = get_template(models.smol_tokenizer())
    with pytest.raises(UnsupportedError, match="truncation_strategy"):
        get_template(engine.processor, truncation_strategy="left")


def test_what_is_no_request_is_refused(engine):
    for requests in (ask(), ["Hi"], [{"prompt": "Hi"}], [InferRequest("Hi")], [InferRequest([None])]):
        with pytest.raises(InvalidRequestError):
            engine.infer(requests, RequestConfig(1))


def test_several_answers_are_samples_whatever_the_mode_of_logprobs(checkpoint):
    engine = InferEngine(checkpoint, "native", {"device": "cpu"}, logprobs_mode="sampled")
    [response] = engine.infer([ask()], RequestConfig(max_tokens=4, n=4, seed=0))
    assert len({choice.message.content for choice in response.choices}) == 4

"""Tool calls, read as an answer is written, against transformers' parse of the whole answer."""

import json
from functools import cache

import pytest
from transformers.utils.chat_parsing import ResponseParser

from infer_engines.backends.base import GenerateJob, Token
from infer_engines.engine.output_processor import GenerateState
from infer_engines.generation_config import resolve
from infer_engines.tokenization.reasoning import Reasoning
from infer_engines.tokenization.tool_calls import CallFormat
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite import InferRequest, InvalidRequestError, RequestConfig
from tests.support.tools import ARGUMENTS, PIECES, TOOLS, caller, tool_tokenizer

QUESTION = [{"role": "user", "content": "Rain?"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call>'
WANTED = [{"city": "Z\u00fcrich \U0001f327", "days": 3}, {"city": "Oslo"}]

tokenizer_of = cache(tool_tokenizer)


def prompt_of(tokenizer):
    return tokenizer.apply_chat_template(QUESTION, tools=TOOLS, add_generation_prompt=True, tokenize=False)


def as_written(tokenizer, arguments):
    """What a model that was trained on its template would write."""
    calls = [{"type": "function", "function": {"name": "weather", "arguments": each}} for each in arguments]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    whole = tokenizer.apply_chat_template([*QUESTION, turn], tools=TOOLS, tokenize=False)
    prompt = prompt_of(tokenizer)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt)


def answer(tokenizer, text, ending="stop", tools=TOOLS, **settings):
    """The choice that the engine makes of a backend that writes `text`. A stream must add up to the same."""
    prompt, token_ids = (tokenizer.encode(each, add_special_tokens=False) for each in (prompt_of(tokenizer), text))
    job = GenerateJob(tuple(prompt), resolve(RequestConfig(**settings), None, tokenizer), len(token_ids), 0, 0)
    vocabulary = Vocabulary(tokenizer)
    shared = {"model": "", "vocabulary": vocabulary, "reasoning": Reasoning(tokenizer, vocabulary)}
    results = []
    for streaming in (False, True):
        calls = CallFormat(tokenizer, tools)
        task = GenerateState("", job, streaming=streaming, continues_text=False, calls=calls, **shared)
        task.deliver = results.append
        for count, token_id in enumerate(token_ids, 1):
            reason = ending if count == len(token_ids) and ending != "abort" else None
            task.accept(Token(job.id, 0, token_id, None, [], reason), 0)
        task.abort()
    whole, *chunks = [result.choices[0] for result in results]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert "".join(chunk.delta.content for chunk in chunks) == whole.message.content
    assert [call for chunk in chunks for call in chunk.delta.tool_calls or ()] == (whole.message.tool_calls or [])
    return whole


def arguments_of(message):
    return [json.loads(call["function"]["arguments"]) for call in message.tool_calls or ()]


@pytest.mark.parametrize("skip_special_tokens", [True, False])
@pytest.mark.parametrize(
    ("family", "count"),
    [
        ("qwen3", 2),
        ("qwen3_5_think", 2),
        ("glm4moe", 2),
        ("gemma4", 2),
        ("lfm2_2_5", 2),
        ("llama3_1", 1),
        ("gptoss", 1),
    ],
)
def test_calls_are_those_of_parse_response(family, count, skip_special_tokens):
    tokenizer = tokenizer_of(family)
    text = as_written(tokenizer, WANTED[:count])
    parsed = tokenizer.parse_response(text, prefix=prompt_of(tokenizer), tools=TOOLS)
    choice = answer(tokenizer, text, skip_special_tokens=skip_special_tokens)
    assert arguments_of(choice.message) == [call["function"]["arguments"] for call in parsed["tool_calls"]]
    assert arguments_of(choice.message) == WANTED[:count]
    assert len({call["id"] for call in choice.message.tool_calls}) == count
    assert "weather" not in choice.message.content
    assert choice.text == tokenizer.decode(tokenizer.encode(text), skip_special_tokens=skip_special_tokens)


def test_text_around_calls_is_kept_with_its_reasoning():
    choice = answer(tokenizer_of("qwen3"), f"<think>\nHm.\n</think>\n\nFirst.\n{CALL}\nThen.<|im_end|>")
    assert choice.message.content == "<think>\nHm.\n</think>\n\nFirst.Then."
    assert arguments_of(choice.message) == [{"city": "Bern"}]


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("Just <tool text.", "stop"),
        (f"<think>{CALL}</think>No.", "stop"),
        (CALL.replace("}}", "}"), "stop"),
        (CALL.replace('"name"', '"title"'), "stop"),
        (CALL.replace('{"city": "Bern"}', "[1]"), "stop"),
        (CALL.replace('"Bern"', "NaN"), "stop"),
        (CALL.removesuffix("</tool_call>"), "length"),
        (CALL.removesuffix("</tool_call>"), "abort"),
        (CALL[:-3], "length"),
    ],
)
def test_what_is_not_a_whole_call_stays_text(text, ending):
    choice = answer(tokenizer_of("qwen3"), text, ending)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, ending)


def test_call_that_is_cut_between_arguments_is_not_made_with_fewer():
    tokenizer = tokenizer_of("qwen3_5_think")
    text = as_written(tokenizer, WANTED[:1])
    assert answer(tokenizer, text[: text.index("<parameter=days")], "length").message.tool_calls is None
    assert answer(tokenizer, text, stop="<parameter=days").message.tool_calls is None


@pytest.mark.parametrize("ending", ["length", "abort"])
def test_whole_call_counts_though_the_answer_is_cut_just_after_it(ending):
    message = answer(tokenizer_of("qwen3"), CALL, ending).message
    assert (message.content, arguments_of(message)) == ("", [{"city": "Bern"}])


def test_malformed_call_loses_neither_the_calls_before_it_nor_the_text_after():
    message = answer(tokenizer_of("qwen3"), f"{CALL}<tool_call>oops</tool_call> Sorry.").message
    assert (message.content, arguments_of(message)) == ("<tool_call>oops</tool_call> Sorry.", [{"city": "Bern"}])


def test_text_that_a_template_holds_back_is_not_scanned_at_every_token(monkeypatch):
    feeds, feed = [], ResponseParser.feed
    monkeypatch.setattr(ResponseParser, "feed", lambda parser, text: feeds.append(text) or feed(parser, text))
    assert answer(tokenizer_of("glm4moe"), text := "word " * 400).message.content == text
    assert len(feeds) < len(text) / 5


def test_engine_reads_calls_only_for_a_request_with_tools(load):
    model, tokenizer = caller()
    engine = load(model, tokenizer=tokenizer)
    requests = [InferRequest(QUESTION, tools=TOOLS), InferRequest(QUESTION)]
    [first, second], [plain, _] = (response.choices for response in engine.infer(requests, RequestConfig(n=2)))
    assert (first.message.content, arguments_of(first.message)) == ("Let me look.", ARGUMENTS)
    assert first.message.tool_calls[0]["id"] != second.message.tool_calls[0]["id"]
    assert first.text == plain.text == plain.message.content == "".join(PIECES)
    assert plain.message.tool_calls is None

    tokenizer.response_template = tokenizer_of("qwen3").response_template | {"version": 99}
    with pytest.raises(InvalidRequestError, match="response_template is not valid"):
        engine.infer(requests)
    tokenizer.response_template = None
    tokenizer.chat_template = "{{ tools }}{{ messages[0].content }}\n\n"  # it does not say how a call is written
    assert engine.infer(requests)[0].choices[0].message == plain.message

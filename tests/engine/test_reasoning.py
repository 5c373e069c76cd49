"""Thoughts, split from answers as the chat templates of real models write them."""

import random
import re
from functools import cache

import pytest
from trl import chat_template_utils

from infer_engines.backends.base import GenerateJob, Token
from infer_engines.engine.output_processor import GenerateState
from infer_engines.generation_config import resolve
from infer_engines.tokenization.reasoning import FORMS, Reasoning, ThoughtParser, split_text
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite import RequestConfig
from tests.support.reasoning import byte_tokenizer

QUESTION = [{"role": "user", "content": "Why is <think> a tag?"}]
THOUGHT, ANSWER = "Hm, 1 < 2.\n\nSo \U0001f327", "It marks </think>.\n"
# For each family: what its model writes before the thought, and between the thought and the answer.
WRITTEN = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "qwen3_5_think": ("", "\n</think>\n\n"),
    "deepseek_r1_distill": ("<think>\n", "\n</think>\n\n"),  # though the template has opened it
    "glm4moe": ("\n<think>", "</think>\n"),
    "olmo3_think": ("", "</think>"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    "muse_glimmer": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
}


@cache
def reasoning_of(family, *special):
    tokenizer = byte_tokenizer(getattr(chat_template_utils, f"{family}_chat_template"))
    tokenizer.add_tokens([*special], special_tokens=True)
    return tokenizer, Reasoning(tokenizer, Vocabulary(tokenizer))


def prompt_of(tokenizer, messages=QUESTION, **options):
    options = {"enable_thinking": True, "add_generation_prompt": True} | options
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def answer(family, text, prompt=None, special=(), **settings):
    """The choice that the engine makes of a backend that writes `text`. A stream must add up to the same."""
    tokenizer, reasoning = reasoning_of(family, *special)
    prompt, token_ids = map(tokenizer.encode, [prompt or prompt_of(tokenizer), text])
    decoding = resolve(RequestConfig(**{"split_reasoning": True} | settings), None, tokenizer)
    thought = reasoning.follow(prompt, decoding.max_reasoning_tokens)
    job, results = GenerateJob(tuple(prompt), decoding, len(token_ids), 0, 0, thought=thought), []
    shared = {"model": "", "vocabulary": Vocabulary(tokenizer), "reasoning": reasoning, "continues_text": False}
    for streaming in (False, True):
        state = GenerateState("", job, streaming=streaming, **shared)
        state.deliver = results.append
        for count, token_id in enumerate(token_ids, 1):
            state.accept(Token(job.id, 0, token_id, None, [], "length" if count == len(token_ids) else None), 0)
    whole, *chunks = [result.choices[0] for result in results]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert "".join(chunk.delta.content for chunk in chunks) == whole.message.content
    assert ("".join(chunk.delta.reasoning_content or "" for chunk in chunks) or None) == whole.message.reasoning_content
    return whole


def parts_of(choice):
    return choice.message.reasoning_content, choice.message.content


@pytest.mark.parametrize("family", WRITTEN)
def test_each_form_is_split(family):
    before, between = WRITTEN[family]
    text = before + THOUGHT + between + ANSWER
    assert parts_of(choice := answer(family, text)) == (THOUGHT, ANSWER)
    assert parts_of(answer(family, text, skip_special_tokens=False)) == (THOUGHT, ANSWER)
    assert parts_of(answer(family, text, split_reasoning=False)) == (None, choice.text)
    assert parts_of(answer(family, before + THOUGHT)) == (THOUGHT, "")
    assert split_text(text) == (THOUGHT, ANSWER)


def test_every_template_that_shows_a_thought_has_its_form():
    """The template's own rendering of a finished turn is the oracle."""
    turn = {"role": "assistant", "content": "Paris", "reasoning_content": "Recall", "thinking": "Recall"}
    tokenizer, checked = byte_tokenizer(""), 0
    vocabulary = Vocabulary(tokenizer)
    for name, template in vars(chat_template_utils).items():
        shows = name.endswith("_chat_template") and re.search("reasoning_content|thinking", str(template))
        if not shows or not isinstance(template, str) or "training" in name:
            continue
        tokenizer.chat_template = template
        whole = prompt_of(tokenizer, [{"role": "user", "content": "Hi"}, turn], add_generation_prompt=False)
        if "Recall" in whole:
            form = Reasoning(tokenizer, vocabulary).form
            written = whole[whole.rindex(form.open, 0, whole.index("Recall")) : whole.rindex("Paris") + len("Paris")]
            assert split_text(written) == ("Recall", "Paris"), name
            checked += 1
    assert checked > 10


def test_markers_may_be_special_tokens():
    choice = answer("qwen3", "<think>\nHm.\n</think>\n\nYes.", special=("<think>", "</think>"))
    assert (parts_of(choice), choice.text) == (("Hm.", "Yes."), "\nHm.\n\n\nYes.")


@pytest.mark.parametrize("text", [" Plain.\n", "<thin", "Use <think>a</think>b", "a</think>b"])
def test_answer_without_a_thought_is_left_as_it_is(text):
    assert parts_of(answer("qwen3", text)) == (None, text)


@pytest.mark.parametrize(
    ("prompt", "phase"),
    [
        ("<|im_start|>assistant\n<think>\nSo far", "thought"),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", "answer"),
        ("<|im_start|>assistant\n</think>", "answer"),
        ("<|im_start|>user\n<think> a<|im_end|>\n<|im_start|>assistant\n", "start"),
        ("Think in <think> tags.\nAssistant:", "start"),
        ("Q: a\nA: <think>b</think> c\nQ: d\nA:", "start"),
        ("Think in <think> </think> tags.\nAssistant: <think>", "thought"),
    ],
)
def test_where_the_prompt_leaves_off(prompt, phase):
    tokenizer, reasoning = reasoning_of("qwen3")
    assert reasoning.follow(tokenizer.encode(prompt)).phase == phase


def test_answer_resumes_inside_a_marker():
    assert parts_of(answer("qwen3", "ink>Yes", "<think>Hm </th")) == (None, "Yes")
    assert parts_of(answer("qwen3", "at</think>Yes", "<think>Hm </th")) == ("at", "Yes")


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.open)
def test_labels_do_not_depend_on_how_the_text_arrives(form):
    def labels(pieces):
        parser = ThoughtParser(form)
        parts = [part for piece in pieces for part in parser.push(piece)] + parser.flush()
        return [(part, character) for part, span in parts for character in span]

    words = [form.open, form.close, form.turn, *form.headers[:1], form.close[:3], form.open[:3], " ", "\n", "a"]
    draw = random.Random(0)
    for _ in range(200):
        text = draw.choice(["", form.open]) + "".join(draw.choices(words, k=7))
        assert labels([text]) == labels(text)
        assert "".join(character for _, character in labels(text)) == text


@pytest.mark.parametrize("family", WRITTEN)
def test_budget_is_the_same_wherever_an_answer_resumes(family):
    tokenizer, reasoning = reasoning_of(family)
    prompt, vocabulary = tokenizer.encode(prompt_of(tokenizer)), Vocabulary(tokenizer)
    opening = [] if reasoning.follow(prompt).phase == "thought" else tokenizer.encode(WRITTEN[family][0])
    token_ids, thought = prompt + opening, reasoning.follow(prompt + opening, 3)
    while thought.forced_id is not None or thought.phase == "thought":
        token_ids.append(thought.forced_id or tokenizer.encode("a")[0])
        thought.push(token_ids[-1], vocabulary)
        assert reasoning.follow(token_ids, 3).forced_id == thought.forced_id
    assert tokenizer.decode(token_ids[len(prompt + opening) :]) == "aaa" + reasoning.form.close + reasoning.form.turn


def test_second_thought_after_the_budget_is_closed_with_the_answers_header():
    tokenizer, _ = reasoning_of("gptoss")
    before, between = WRITTEN["gptoss"]
    text = f"{before}a<|end|><|start|>assistant{before}{between}"
    choice = answer("gptoss", text + "Yes", max_reasoning_tokens=1)
    forced = [token_id for token_id, is_forced in zip(choice.token_ids, choice.forced, strict=True) if is_forced]
    assert (tokenizer.decode(forced), parts_of(choice)) == ("<|end|><|start|>assistant" + between, ("a", "Yes"))


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"stop": ["</a>", "never"]}, "x</a>"),
        ({"stop": "<|im_start|>"}, "x</a>y<|im_start|>"),
    ],
)
def test_stop_string_is_kept_on_request(settings, text):
    choice = answer("qwen3", "x</a>y<|im_start|>z", split_reasoning=False, include_stop_str_in_output=True, **settings)
    assert (choice.text, choice.finish_reason) == (text, "stop")

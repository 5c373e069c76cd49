"""Chat templates with more to them than SmolLM2's."""

import copy

import pytest
from tokenizers.processors import TemplateProcessing

from swiftlite import InferRequest, InvalidRequestError, RequestConfig, UnsupportedError, load_engine
from tests.support import models

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if think %} hmm{% endif %}{% endif %}"
)
BOS = "<|im_start|>"


@pytest.fixture(scope="module")
def engine(reference):
    tokenizer = copy.deepcopy(models.smol_tokenizer())
    tokenizer.chat_template = TEMPLATE
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    with load_engine(reference, tokenizer=tokenizer) as engine:
        yield engine


def prompt_of(engine, *arguments, **fields):
    [response] = engine.infer([InferRequest(*arguments, **fields)], RequestConfig(max_tokens=1))
    return engine.tokenizer.decode(response.prompt_token_ids)


def test_bos_comes_once(engine):
    assert prompt_of(engine, "Hi") == f"{BOS}user: Hi\nassistant:"
    assert prompt_of(engine, prompt="Hi") == f"{BOS}Hi"
    assert prompt_of(engine, token_ids=models.encode("Hi")) == "Hi"


def test_tools_and_variables_reach_the_template(engine):
    fields = {"tools": [{"type": "function", "function": {"name": "add"}}], "chat_template_kwargs": {"think": True}}
    assert prompt_of(engine, "Hi", **fields) == f"{BOS}[add]user: Hi\nassistant: hmm"
    with pytest.raises(InvalidRequestError, match="need messages"):
        prompt_of(engine, prompt="Hi", **fields)


def test_final_message_can_be_continued(engine):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    assert prompt_of(engine, chat, chat_template_kwargs={"continue_final_message": True}).endswith("assistant: Well")


def test_finished_chat_is_scored_without_a_further_turn(engine):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    by_chat, by_ids = engine.score([InferRequest(chat), models.encode(f"{BOS}user: Hi\nassistant: Hello\n")])
    assert by_chat == pytest.approx(by_ids, abs=1e-4)


def test_content_parts_are_joined_for_a_template_that_would_print_the_list(engine):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert prompt_of(engine, [{"role": "user", "content": parts}]) == f"{BOS}user: a\nb\nassistant:"
    with pytest.raises(UnsupportedError, match="input_audio"):
        prompt_of(engine, [{"role": "user", "content": [{"type": "input_audio"}]}])
    with pytest.raises(UnsupportedError, match=r"images.*no vision encoder"):
        prompt_of(engine, [{"role": "user", "content": [{"type": "image_url"}]}])


def test_templates_own_complaint_is_passed_on(engine):
    with pytest.raises(InvalidRequestError, match="no robots"):
        prompt_of(engine, [{"role": "robot", "content": "Beep"}])


def test_chat_without_a_template_points_to_raw_text(load, reference):
    tokenizer = copy.deepcopy(models.smol_tokenizer())
    tokenizer.chat_template = None
    with pytest.raises(InvalidRequestError, match=r"no chat template.*prompt="):
        prompt_of(load(reference, tokenizer=tokenizer), "Hi")


@pytest.mark.parametrize("name", ["generation_prompt", "robot", "role", "hmm"])
def test_word_in_the_template_is_not_taken_for_a_variable(engine, name):
    with pytest.raises(UnsupportedError, match=name):
        prompt_of(engine, "Hi", chat_template_kwargs={name: True})


def test_tokenizer_that_a_trainer_is_using_is_left_alone_and_followed(load):
    tokenizer = copy.deepcopy(models.smol_tokenizer())
    engine = load(models.tiny(vocab_size=len(tokenizer) + 1), tokenizer=tokenizer)
    tokenizer("a b c", truncation=True, max_length=2)
    assert prompt_of(engine, prompt="a b c") == "a b c"
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 2

    tokenizer.add_tokens(["<new>"])
    [response] = engine.infer([InferRequest(prompt="<new>")], RequestConfig(max_tokens=1))
    assert response.prompt_token_ids == [len(tokenizer) - 1]

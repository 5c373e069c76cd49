"""The ids between sampled turns, against what transformers renders for the whole conversation."""

import copy
import re
from importlib.resources import files
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from infer_engines.tokenization.chat_template import ChatTemplate
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite import InferRequest, SwiftliteError, UnsupportedError
from swiftlite.rollout.turns import TurnEncoder, TurnReader
from tests.support import models
from tests.support.tools import TOOLS, stock_tokenizer

FOLDER = files("trl") / "chat_templates"
TEMPLATES = sorted(file.name.removesuffix(".jinja") for file in FOLDER.iterdir() if file.name.endswith(".jinja"))
QUESTION = {"role": "user", "content": "Will it rain?"}
TOOL = {"role": "tool", "content": "42"}


def with_template(template):
    tokenizer = copy.copy(models.smol_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def shipped(name):
    return with_template((FOLDER / f"{name}.jinja").read_text(encoding="utf-8"))


def encoder(tokenizer, tools=None):
    engine = SimpleNamespace(tokenizer=tokenizer, capabilities=())
    return TurnEncoder(engine, ChatTemplate(tokenizer, "the model"), InferRequest([QUESTION], tools=tools))


def between(tokenizer, sampled):
    return encoder(tokenizer).ids_between(sampled, [], [TOOL], ())


def call(number):
    function = {"name": "weather", "arguments": {"city": "Bern"}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def rendered(tokenizer, chat):
    try:
        chat = ChatTemplate(tokenizer, "the model").fit(chat)
        return tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    except Exception:  # this template has no such conversations
        return ""


def shows_call_and_result(text, result):
    is_left_open = re.search(r"call.end.>\n?<.tool.output", text)  # DeepSeek V3 closes only a turn of several calls
    return "Bern" in text and result in text and not is_left_open


@pytest.mark.parametrize("name", TEMPLATES)
def test_reply_reaches_the_model_as_the_template_writes_it_or_is_refused(name):
    tokenizer = shipped(name)
    turns, chat = encoder(tokenizer, TOOLS), [QUESTION]
    for number, role in enumerate(["tool", "tool", "user"]):
        reply, calls = {"role": role, "content": f"Reply {number}"}, [call(number)] * (role == "tool")
        if calls:
            named = reply | {"name": "weather", "tool_call_id": calls[0]["id"]}
            with_call = [*chat, {"role": "assistant", "content": "", "tool_calls": calls}, named]
        if calls and shows_call_and_result(rendered(tokenizer, with_call), reply["content"]):
            longer = with_call
        else:
            longer = [*chat, {"role": "assistant", "content": "Bern"}, named if calls else reply]
        expected = rendered(tokenizer, longer).rpartition("Bern")[2]
        if reply["content"] not in expected:
            with pytest.raises(SwiftliteError, match="chat template"):
                turns.ids_between([5], calls, [reply], ())
            continue
        chat, text = longer, tokenizer.decode(turns.ids_between([5], calls, [reply], ()))
        assert reply["content"] in text
        assert expected.endswith(text)
        assert text.lstrip()[0] not in '"})]'  # the rest of the call is the model's to write
        assert not text.lstrip().startswith(("</tool_call", "<tool_call|", "</function", "</arg", "</param"))


@pytest.mark.parametrize(
    ("name", "closing", "expected"),
    [
        ("gemma4", "<|tool_response>", 'response:weather{value:<|"|>42<|"|>}<tool_response|>'),
        (
            "gptoss",
            "<|call|>",
            '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"42"<|end|><|start|>assistant',
        ),
        (
            "inkling",
            "<|end_message|><|content_model_end_sampling|>",
            "<|message_tool|>weather<|content_text|>42<|end_message|><|message_model|>",
        ),
        ("glm4moe", "<|observation|>", "\n<tool_response>\n42\n</tool_response><|assistant|>"),
        (
            "qwen3",
            "<|im_end|>",
            "\n<|im_start|>user\n<tool_response>\n42\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_turn_of_calls_is_closed_once(name, closing, expected):
    tokenizer = copy.deepcopy(shipped(name))
    tokenizer.add_tokens(re.findall("<.+?>", closing), special_tokens=True)
    for sampled, added in [([5], closing), ([5, *tokenizer.encode(closing)], "")]:
        ids = encoder(tokenizer, TOOLS).ids_between(sampled, [call(0)], [TOOL], ())
        assert tokenizer.decode(ids) == added + expected


def test_message_that_leaves_no_trace_is_refused_even_beside_one_that_does():
    tokenizer = with_template("{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}")
    with pytest.raises(UnsupportedError, match="leaves out the environment's 'system' message"):
        encoder(tokenizer).ids_between([5], [], [TOOL, {"role": "system", "content": "42"}], ())


def test_sentencepiece_gets_no_space_that_the_template_lacks():
    pieces = ["</s>", "▁", *map(chr, range(33, 127))]
    backend = Tokenizer(BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")

    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    assert tokenizer.decode(between(tokenizer, [5])) == "[tool]42"
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }} </s>{% endfor %}"
    assert tokenizer.decode(between(tokenizer, [5, 0])) == "[tool]42 </s>"
    assert tokenizer.decode(between(tokenizer, [5])) == " </s>[tool]42 </s>"


def test_template_that_hides_earlier_answers_is_refused():
    tokenizer = with_template("{{ messages[-1].content }}")
    with pytest.raises(UnsupportedError, match="earlier answer"):
        between(tokenizer, [5])


@pytest.mark.parametrize(
    ("prompt", "opening"), [("<|im_start|>assistant\n", "<think>"), ("<|im_start|>assistant\n<think>\n", "")]
)
def test_call_inside_a_thought_is_not_made(prompt, opening):
    tokenizer = stock_tokenizer("qwen3")
    written = '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call>'
    text = f"{opening}{written.replace('Bern', 'Oslo')}</think>{written}"
    choice = SimpleNamespace(text=text, token_ids=tokenizer.encode(text), finish_reason="stop")
    choice.message = SimpleNamespace(reasoning_content=None)
    reader = TurnReader(
        SimpleNamespace(tokenizer=tokenizer), Vocabulary(tokenizer), InferRequest([QUESTION], tools=TOOLS)
    )
    message = reader.message(SimpleNamespace(choices=[choice], prompt_token_ids=tokenizer.encode(prompt)), is_cut=False)
    assert [each["function"]["arguments"] for each in message["tool_calls"]] == [{"city": "Bern"}]

"""`Prompting` against ms-swift itself, with its templates set up as `swift infer` sets them up."""

import copy
import json
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from swift.arguments import TemplateArguments
from swift.model import get_processor
from swift.template import get_template
from tokenizers import Tokenizer, decoders, normalizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from infer_engines.engine.input_processor import PromptEncoder
from infer_engines.errors import UnsupportedError
from infer_engines.streamer import TokenStreamer
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite import RequestConfig
from swiftlite.templates.prompting import Prompting
from swiftlite.templates.templates import TEMPLATES
from tests.support.models import SMOL

NAMES = sorted(TEMPLATES.keys() - {"dummy"})  # that one is the model's own


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def user(content):
    return turn("user", content)


def assistant(content, **fields):
    return turn("assistant", content, **fields)


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


SYSTEM = turn("system", "Be {brief}.")
THOUGHT = "<think>\nTwo and two.\n</think>\n\n It is 4.\n"
HISTORY = [user("2 + 2?"), assistant(THOUGHT), user("Sure?"), assistant("\nYes.\n"), user("Why?")]
CHATS = {
    "one turn": [user(" Héllo {query} <image>\n")],
    "system": [SYSTEM, user("Hi")],
    "empty system": [turn("system", ""), user("Hi")],
    "history": HISTORY,
    "system and history": [SYSTEM, *HISTORY],
    "empty answer": [user("Hi"), assistant(""), user("Well?")],
    "empty thought": [user("Hi"), assistant("<think>\n\n</think>\n\nHello."), user("Well?")],
    "repeated roles": [user("A"), user("B"), assistant("\n" + THOUGHT), assistant(THOUGHT), user("C")],
    "parts": [user([{"type": "text", "text": "A"}, {"type": "text", "text": "B"}])],
    "answer to continue": [*HISTORY, assistant("Because")],
    "thought to continue": [user("Hi"), assistant("<think>\nHm")],
    "assistant first": [assistant("Hello."), user("Hi")],
    "loss weights": [user("A"), assistant("B", loss=False), user("C"), assistant("D", loss_scale=2.0), user("E")],
}

PROPERTIES = {"città": {"type": "string", "default": None, "enum": ["Rome", None]}, "default": None, "unit": None}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "strict": None, "parameters": {"properties": PROPERTIES}}},
    json.dumps({"name": "clock", "description": "The time"}),
]
CALLS = [call("a", '{"città": "Rome"}'), call("b", {"città": "Oslo"})]
RESULTS = [turn("tool", {"°C": 3}, tool_call_id="b"), turn("tool", "Sunny", tool_call_id="a")]
TOOL_CHATS = {
    "offer": [user("Weather?")],
    "offer with system": [SYSTEM, user("Weather?")],
    "results out of order": [user("Weather?"), assistant(None, tool_calls=CALLS), *RESULTS],
    "text and calls": [user("Weather?"), assistant(THOUGHT, tool_calls=CALLS), *RESULTS, assistant("Mild."), user("?")],
    "calls in two turns": [user("Weather?"), *(assistant("", tool_calls=[one]) for one in CALLS), *RESULTS],
    "calls as text": [user("Weather?"), assistant("<tool_call>\n{}\n</tool_call>"), turn("tool", "Sunny")],
}


def _marking_tokenizer():
    """Llama 2's kind, down to bytes. Its ids show every cut in a prompt, as each piece starts with a space."""
    tokens = ["<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(BPE({token: id_ for id_, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


class Pair:
    """ms-swift and our engine, on one tokenizer."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        limits = {"max_model_len": 8192, "vocab_size": len(tokenizer)}
        info = SimpleNamespace(name="model", tokenizer=tokenizer, vision=None, **limits)
        self.encoder = PromptEncoder(info)

    def template(self, **flags):
        class Arguments(TemplateArguments):
            model_info, model_meta, remove_unused_columns = self.tokenizer.model_info, self.tokenizer.model_meta, True

        return get_template(self.tokenizer, **Arguments(**flags).get_template_kwargs())

    def prompting(self, **flags):
        return Prompting(**flags).with_tokenizer(self.tokenizer)

    def check(self, chats, tools=None, options=None, *, bound=True, **flags):
        template, prompting = self.template(**flags), self.prompting(**flags) if bound else Prompting(**flags)
        for messages in chats:
            row = {"messages": messages, "tools": tools, "chat_template_kwargs": options}
            untouched = copy.deepcopy(row)
            ours = list(self.encoder.encode(prompting.request(**row)).token_ids)
            assert row == untouched
            theirs = template.encode(row, return_template_inputs=True)
            assert self.tokenizer.decode(ours) == self.tokenizer.decode(theirs["input_ids"])  # for a readable failure
            assert ours == theirs["input_ids"]
            opening = template.decode_generate_ids([], template_inputs=theirs["template_inputs"])
            assert prompting.answer("", options) == opening


@cache
def smol():
    return Pair(get_processor(SMOL, model_type="llama"))


@cache
def marking():
    tokenizer = _marking_tokenizer()
    tokenizer.model_info, tokenizer.model_meta = smol().tokenizer.model_info, smol().tokenizer.model_meta
    return Pair(tokenizer)


@pytest.fixture(params=[smol, marking])
def pair(request):
    return request.param()


@pytest.mark.parametrize("name", NAMES)
def test_chats(pair, name):
    pair.check(CHATS.values(), template=name)


@pytest.mark.parametrize("name", NAMES)
def test_one_turn_needs_no_tokenizer(pair, name):
    pair.check([CHATS["one turn"], CHATS["system"]], template=name, bound=False)


@pytest.mark.parametrize("name", NAMES)
def test_flags(name):
    chats = [CHATS["one turn"], CHATS["system"], HISTORY]
    systems = [] if name == "gemma3_text" else [{"system": "Mine."}, {"system": ""}]  # ms-swift refuses those
    thinking = [{"enable_thinking": True}, {"enable_thinking": False}]
    for flags in [*systems, *thinking, {"response_prefix": "So"}, {"response_prefix": ""}]:
        marking().check(chats, template=name, **flags)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_thinking", "deepseek_r1"])
@pytest.mark.parametrize(
    "options",
    [{"enable_thinking": True}, {"enable_thinking": False}, {"preserve_thinking": True}, {"response_prefix": "So"}],
)
def test_a_rows_own_options(name, options):
    marking().check(CHATS.values(), options=options, template=name, enable_thinking=False)


@pytest.mark.parametrize("name", NAMES)
def test_tools_under_the_templates_own_agent(pair, name):
    if pair.template(template=name).template_meta.agent_template in ("hermes", "llama3"):
        pair.check(TOOL_CHATS.values(), TOOLS, template=name)
    else:
        with pytest.raises(UnsupportedError, match="--agent_template"):
            pair.prompting(template=name).request(TOOL_CHATS["offer"], TOOLS)


@pytest.mark.parametrize("agent", ["hermes", "llama3"])
@pytest.mark.parametrize("name", ["chatml", "default", "llama", "llama3", "qwen3_coder"])
def test_tools_under_a_named_agent(name, agent):
    marking().check(TOOL_CHATS.values(), TOOLS, template=name, agent_template=agent)


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_raw_text(pair, name):
    chats = [chat for chat in CHATS.values() if name != "gemma3_text" or chat[0]["role"] != "system"]
    pair.check([*chats, [assistant("\nOnce upon\n")]], template=name, use_chat_template=False)
    pair.check([HISTORY], template=name, use_chat_template=False, response_prefix=" So")


@pytest.mark.parametrize(
    "flags",
    [
        {"template": "dummy"},
        {"template": "qwen2_5", "template_backend": "jinja"},
        {"template": "qwen2_5", "template_backend": "jinja", "system": ""},
        {"template": "qwen3", "template_backend": "jinja"},
        {"template": "qwen3", "template_backend": "jinja", "enable_thinking": True},
        {"template": "qwen3_thinking", "template_backend": "jinja", "system": "Mine."},
    ],
    ids=str,
)
def test_the_models_own_template(flags):
    tokenizer = copy.copy(smol().tokenizer)
    tokenizer.chat_template += "{% if enable_thinking is false %}Do not think.{% endif %}"
    Pair(tokenizer).check([CHATS["one turn"], CHATS["system and history"]], **flags)


@pytest.mark.parametrize("use_chat_template", [True, False])
@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_stop_words(name, use_chat_template):
    flags, eos = {"template": name, "use_chat_template": use_chat_template}, "</s>"  # the engine always stops at EOS
    theirs = {word for word in marking().template(**flags).template_meta.stop_words if isinstance(word, str)}
    assert {*(Prompting(**flags).config(RequestConfig()).stop or ()), eos} == {word.strip() for word in theirs}


@pytest.mark.parametrize("name", ["phi3", "qwen3"])
@pytest.mark.parametrize("text", ["Paris", " Paris"])
def test_the_answers_text(pair, name, text):
    ids = pair.tokenizer.encode(text, add_special_tokens=False)
    streamer = TokenStreamer(Vocabulary(pair.tokenizer), continues_text=True)  # as after a prompt of ids
    ours = pair.prompting(template=name).answer("".join(map(streamer.push, ids)))
    assert ours == pair.template(template=name).decode_generate_ids(ids)


_FRAGMENTS = ["a", " ", "\n", "<think>", "</think>", "<think>\n\n</think>\n\n", "{", "<image>"]
_TEXTS = st.lists(st.sampled_from(_FRAGMENTS), max_size=4).map("".join)
_REPLIES = st.one_of(
    st.tuples(st.builds(assistant, _TEXTS)),
    st.tuples(st.builds(assistant, _TEXTS), st.builds(assistant, _TEXTS)),
    st.tuples(
        st.builds(assistant, _TEXTS, tool_calls=st.just(CALLS)),
        st.builds(turn, st.just("tool"), _TEXTS),
        st.builds(assistant, _TEXTS),
    ),
)


@settings(max_examples=400)
@given(
    name=st.sampled_from(["gemma3_text", "llama3_2", "qwen2_5", "qwen3", "qwen3_thinking"]),
    rounds=st.lists(st.tuples(st.builds(user, _TEXTS), _REPLIES), min_size=1, max_size=3),
    unanswered=st.booleans(),
    preserve_thinking=st.none() | st.booleans(),
)
def test_random_chats(name, rounds, unanswered, preserve_thinking):
    messages = [message for query, replies in rounds for message in (query, *replies)]
    chat = messages[:-1] if unanswered else messages
    marking().check([chat], options={"preserve_thinking": preserve_thinking}, template=name, agent_template="hermes")

"""What needs no ms-swift. `tests/backends/ms_swift` compares every template with the real one."""

import subprocess
import sys

import pytest

from swiftlite import InferRequest, InvalidRequestError, RequestConfig, UnsupportedError
from swiftlite.templates.prompting import Prompting
from tests.support import models

HI = {"role": "user", "content": "Hi"}
BRIEFLY = {"role": "system", "content": "Answer briefly."}
RESULT = {"role": "tool", "content": "Sunny"}
TOOLS = [{"name": "weather"}]


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def bound(template, **flags):
    return Prompting(template, **flags).with_tokenizer(models.smol_tokenizer())


def text_of(request):
    return models.smol_tokenizer().decode(request.token_ids)


def test_chatml_gives_the_responses_that_ms_swift_wrote(load):
    engine = load(models.SMOL)
    chats = [
        [{"role": "user", "content": "What is the capital of France?"}],
        [BRIEFLY, {"role": "user", "content": "Name a primary colour."}],
    ]
    for prompting in (Prompting("chatml"), Prompting("chatml").with_tokenizer(engine.tokenizer)):
        config = prompting.config(RequestConfig(temperature=0, max_tokens=12))
        responses = engine.infer([prompting.request(chat) for chat in chats], config)
        assert [prompting.answer(response.choices[0].message.content) for response in responses] == [
            "The capital of France is Paris. Paris is a city located",
            "The primary colour is the color that is most strongly associated with",
        ]


def test_the_defaults_change_nothing():
    prompting, config, options = bound(None), RequestConfig(), {"style": "terse"}
    assert prompting.request([HI], TOOLS, options) == InferRequest([HI], tools=TOOLS, chat_template_kwargs=options)
    assert prompting.config(config) == config
    assert prompting.answer(" Hello") == " Hello"


def test_a_rows_system_turn_wins():
    prompting = Prompting(system="Mine.")
    assert prompting.request([HI]).messages == [{"role": "system", "content": "Mine."}, HI]
    assert prompting.request([BRIEFLY, HI]).messages == [BRIEFLY, HI]


def test_an_empty_system_removes_the_templates():
    assert text_of(bound("qwen").request([HI])).startswith("<|im_start|>system\nYou are a helpful assistant.")
    assert text_of(bound("qwen", system="").request([HI])).startswith("<|im_start|>user")


def test_earlier_answers_are_tokenised_apart():
    pieces = ["### Human:\nHi\n\n### Assistant:\n", "Hello\n", "\n\n### Human:\nHi\n\n### Assistant:\n"]
    ids = bound("default", system="").request([HI, said("Hello\n"), HI]).token_ids
    assert ids == [id_ for piece in pieces for id_ in models.encode(piece)] != models.encode("".join(pieces))
    with pytest.raises(UnsupportedError, match="with_tokenizer"):
        Prompting("default").request([HI, said("Hello\n"), HI])


def test_reasoning_leaves_the_history_and_its_prefix_returns_in_the_answer():
    prompting = bound("qwen3_thinking")
    query = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    request = prompting.request([HI, said("<think>\nHm.\n</think>\n\nHello."), HI])
    assert text_of(request) == f"{query}Hello.<|im_end|>\n{query}<think>\n"
    assert prompting.answer("Hm") == "<think>\nHm"
    assert prompting.answer("Hello", {"enable_thinking": False}) == "Hello"


def test_stop_words_join_the_callers():
    assert Prompting("qwen").config(RequestConfig(stop="END")).stop == ("END", "<|im_end|>", "<|endoftext|>")
    assert Prompting("qwen").config(RequestConfig(stop="END", ignore_eos=True)).stop == ("END",)


def test_a_templates_stop_word_ends_the_answer(load):
    model = models.scripted(models.encode("\nHello<|endoftext|> again"))
    prompting = bound("qwen")
    [response] = load(model).infer([prompting.request([HI])], prompting.config(RequestConfig(max_tokens=3)))
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == ("Hello", "stop")


def test_an_unknown_template_names_a_way_out_that_works():
    with pytest.raises(UnsupportedError, match=r"'glm4'.*--template_backend jinja"):
        Prompting("glm4")
    assert Prompting("glm4", template_backend="jinja").request([HI]) == InferRequest([HI])
    with pytest.raises(UnsupportedError, match="--template dummy"):
        Prompting("glm4", use_chat_template=False)
    assert Prompting("dummy", use_chat_template=False).request([HI]) == InferRequest(prompt="Hi")


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ({"template_backend": "mako"}, InvalidRequestError, "template_backend"),
        ({"template_backend": "jinja", "use_chat_template": False}, InvalidRequestError, "is a chat template"),
        ({"system": "Mine.", "use_chat_template": False}, InvalidRequestError, "no system prompt"),
        ({"response_prefix": "So"}, UnsupportedError, "no response prefix"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(flags, error, message):
    with pytest.raises(error, match=message):
        Prompting(**flags)


@pytest.mark.parametrize(
    ("flags", "row", "message"),
    [
        ({"template": "chatml"}, ([HI], TOOLS), "it is not set"),
        ({"template": "qwen", "agent_template": "react_en"}, ([HI], TOOLS), "it is react_en"),
        ({"template": None, "agent_template": "hermes"}, ([HI], TOOLS), "needs one of ms-swift's templates"),
        ({"template": "qwen", "use_chat_template": False}, ([HI], TOOLS), "need a chat template"),
        ({"template": "gemma3_text", "agent_template": "hermes"}, ([HI], TOOLS), "no system turn"),
        ({"template": "gemma3_text", "use_chat_template": False}, ([BRIEFLY, HI],), "no system prompt"),
        ({"template": "llama3"}, ([said("Hello"), HI], TOOLS), "start with a query"),
        ({"template": "qwen"}, ([HI, said("Action: weather\nAction Input: {}"), RESULT],), "ReAct"),
        ({"template": "qwen"}, ([HI, RESULT],), "tool results must"),
        ({"template": "qwen"}, ([RESULT],), "tool results must"),
        ({"template": "qwen"}, ([HI, said("Wait"), RESULT, HI],), "tool results must"),
        ({"template": "qwen"}, ([{"role": "user", "content": "{{ROUND0}}"}],), "ROUND0"),
        ({"template": "qwen"}, ([{"role": "user", "content": [{"type": "image"}]}],), "takes no images"),
        ({"template": "qwen"}, ([HI], None, {"style": "terse"}), "style"),
    ],
)
def test_a_row_that_would_differ_from_ms_swifts_is_refused(flags, row, message):
    with pytest.raises(UnsupportedError, match=message):
        bound(**flags).request(*row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("Hi",), "messages"),
        (([{"content": "Hi"}],), "a role"),
        (([BRIEFLY],), "empty"),
        (([HI, BRIEFLY],), "'system' turn as message 2"),
        (([{"role": "user", "content": 3}],), "content"),
        (([{"role": "user", "content": "\ud800"}],), "Unicode"),
        (([HI, said(None, tool_calls="weather")],), "tool_calls"),
        (([HI, said(None, tool_calls=[{"function": {}}])],), "name"),
        (([HI, said(None, tool_calls=[{"name": "weather", "arguments": "{"}])],), "arguments"),
        (([HI], "weather"), "tools"),
        (([HI], [{"name": print}]), "not JSON"),
        (([HI], None, "terse"), "chat_template_kwargs"),
        (([HI], None, {"enable_thinking": "false"}), "enable_thinking"),
    ],
)
def test_a_malformed_row_is_refused(row, message):
    with pytest.raises(InvalidRequestError, match=message):
        bound("qwen").request(*row)


def test_checking_flags_imports_no_model_library():
    code = "import sys, swiftlite.templates.prompting; sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""Finding the chat and the reference answer among a row's columns."""

import json

import pytest

from swiftlite import InvalidRequestError
from swiftlite.data.dataset import Dataset
from tests.support.files import chat

SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
CALL = {"name": "f", "arguments": {"x": 1}}
WITH_TOOL = [
    *chat("Q"),
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "2"},
]


def example(row, renames=None):
    return next(iter(Dataset.of_rows([row], renames)))


@pytest.mark.parametrize(
    ("row", "messages", "label"),
    [
        ({"messages": chat("Q", "A")}, chat("Q"), "A"),
        ({"messages": chat("Q", "A"), "System Prompt": "S"}, chat("Q", system="S"), "A"),
        ({"messages": chat("Q", system="own"), "system": "S"}, chat("Q", system="own"), None),
        ({"messages": chat("Q"), "solution": "A"}, chat("Q"), "A"),
        ({"messages": [{"role": "User", "content": "Q", "loss": False}]}, chat("Q"), None),
        ({"conversations": SHAREGPT}, chat("Q"), "A"),
        ({"conversations": json.dumps(SHAREGPT)}, chat("Q"), "A"),
        ({"conversations": repr(SHAREGPT)}, chat("Q"), "A"),
        (
            {"conversation": [{"assistant": "2", "human": "1"}, {"human": "Q", "assistant": "A"}]},
            chat("1", "2", "Q"),
            "A",
        ),
        ({"instruction": "Q", "input": "I", "output": "A"}, chat("Q\nI"), "A"),
        ({"instruction": "Q", "input": "", "output": ""}, chat("Q"), None),
        ({"instruction": "Q", "input": float("nan"), "output": 0}, chat("Q"), 0),
        ({"query": "Q", "response": "A", "history": [["1", "2"]]}, chat("1", "2", "Q"), "A"),
        ({"query": "Q", "history": "[['1', '2']]", "system": "", "images": []}, chat("1", "2", "Q"), None),
        ({"query": "Q", "prompt": "other", "response": "A", "answer": "other"}, chat("Q"), "A"),
        ({"Problem": 12, "answerKey": "A"}, chat("12"), "A"),
        ({"problem": "Q", "solution": "Count on.", "Answer": "A"}, chat("Q"), "A"),
        ({"problem": "Q", "solution": "Count on.", "answer": ""}, chat("Q"), "Count on."),
        ({"messages": chat("Q"), "solution": "Count on.", "target": 2}, chat("Q"), 2),
        ({"problem": "Q", "answer": "Count on.\n#### 2", "solution": "2"}, chat("Q"), None),
        ({"problem": "Q", "answer": "Two and three make 5.", "solution": "5"}, chat("Q"), None),
        ({"problem": "Q", "answer": "5", "solution": "12"}, chat("Q"), None),
        ({"problem": "Q", "answer": "A", "output": "B"}, chat("Q"), None),
        ({"problem": "Q", "answer": "A", "output": "A"}, chat("Q"), "A"),
        ({"question": "Q", "answers": ["A", "B"]}, chat("Q"), ["A", "B"]),
        ({"prompt": chat("Q"), "completion": chat("", "A")[1:]}, chat("Q"), "A"),
        ({"prompt": json.dumps(chat("Q")), "completion": repr(chat("", "A")[1:])}, chat("Q"), "A"),
        ({"prompt": '[{"a": 1}]', "answer": "[1, 2]"}, chat('[{"a": 1}]'), "[1, 2]"),
        ({"question": "[Q]", "answers": '["A", "B"]'}, chat("[Q]"), ["A", "B"]),
        ({"question": "Q", "answers": {"text": ["A"], "answer_start": [4]}}, chat("Q"), ["A"]),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, chat("Q"), "A"),
        ({"messages": WITH_TOOL[:2]}, chat("Q"), json.dumps(CALL)),
        (
            {
                "conversations": [
                    SHAREGPT[0],
                    {"from": "function_call", "value": json.dumps(CALL)},
                    {"from": "observation", "value": "2"},
                ]
            },
            WITH_TOOL,
            None,
        ),
        (
            {
                "messages": [
                    *chat("Q"),
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"function": CALL | {"arguments": '{"x":1}'}}],
                    },
                    {"role": "tool_response", "content": 2},
                ]
            },
            WITH_TOOL,
            None,
        ),
    ],
)
def test_chat_and_label(row, messages, label):
    found = example(row)
    assert (found.messages, found.label) == (messages, label)


def test_tools_and_template_options_as_text():
    found = example({"query": "Q", "tools": json.dumps(CALL), "chat_template_kwargs": '{"enable_thinking": false}'})
    assert (found.tools, found.template_options) == ([CALL], {"enable_thinking": False})


def test_renamed_columns():
    found = example({"Title": "Q", "answer": "A", "solution": "B"}, {"title": "query", "answer": "response"})
    assert (found.messages, found.label, found.columns) == (chat("Q"), "A", {"solution": "B"})
    found = example({"messages": chat("Q", "Reasoning"), "answer": "A"}, {"answer": "response"})
    assert (found.messages, found.label) == (chat("Q"), "A")


@pytest.mark.parametrize(
    ("row", "renames", "cause"),
    [
        ({"title": "Q"}, None, "--columns: it has title"),
        ({"prompt": "Q", "question": "R"}, None, "prompt and question mean the same"),
        ({"query": "Q", "video": "a.mp4"}, None, "only text and images"),
        ({"query": {"a": 1}}, None, "not text"),
        ({"query": "Q", "history": ["1"]}, None, "pairs"),
        ({"query": "Q", "tools": "{oops"}, None, "tools must be JSON"),
        ({"messages": "Hi"}, None, "messages must be JSON"),
        ({"messages": ["Hi"]}, None, "list of objects"),
        ({"messages": [{"text": "Hi"}]}, None, "a role and a content"),
        ({"messages": [{"role": "narrator", "content": "Hi"}]}, None, "unknown role 'narrator'"),
        ({"messages": chat("", "A")[1:]}, None, "no message to answer"),
        ({"messages": chat("", system="S")}, None, "no message to answer"),
        ({"messages": [{"role": "tool_call", "content": "1"}]}, None, "a tool call must be"),
        ({"query": "Q"}, {"anwser": "response"}, "anwser, which no row has"),
        ({"query": "Q", "title": "R"}, {"title": "query"}, "two columns the name query"),
        ({"query": "Q"}, {"query": 1}, "old and new names"),
    ],
)
def test_refusals(row, renames, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        example(row, renames)

"""Questions that span several columns, nested references, and OpenAI's batch lines."""

import csv
import json

import pyarrow
import pytest
from pyarrow import parquet

from swiftlite import InvalidRequestError
from swiftlite.data.dataset import Dataset
from swiftlite.data.questions import PromptTemplate
from swiftlite.data.reading import Reading
from swiftlite.evaluation.aggregation import check_labelled
from swiftlite.evaluation.metrics import find_metrics
from tests.support.files import chat, write

ASK = "\n\nAnswer with the letter of the right choice, and nothing else."
XY = f"Q\n\nA. x\nB. y{ASK}"
MMLU = {"question": "Q", "subject": "sums", "choices": ["2", "0", "1", "3"], "answer": 2}
PLAIN = {"question": "Q", "choices": ["x", "y"]}
VERL = {"prompt": chat("Q"), "reward_model": {"style": "rule", "ground_truth": "7"}}


def in_every_format(row):
    with open("a.csv", "w", newline="") as file:  # noqa: PTH123
        cells = [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values()]
        csv.writer(file).writerows([row, cells])
    parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    return ["a.csv", "a.parquet", write("a.jsonl", [row])]


def assert_read_as(row, messages, label, renames=None, template=None):
    reading = Reading(template=template and PromptTemplate(template))
    for path in in_every_format(row):
        [example] = Dataset.open([path], renames, reading=reading)
        assert (example.messages, example.label) == (chat(messages) if isinstance(messages, str) else messages, label)


@pytest.mark.parametrize(
    ("row", "prompt", "label"),
    [
        ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, "C\n\nQ", "A"),
        ({"instruction": "Q", "context": "", "response": "A"}, "Q", "A"),
        ({"Context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}, "C\n\nQ", ["A"]),
        ({"question": "Q", "passage": ["C", "D"], "hint": None}, "C\n\nD\n\nQ", None),
        ({"question": "Given C, Q", "context": "C", "evidence": "C"}, "Given C, Q", None),
        (MMLU, f"Q\n\nA. 2\nB. 0\nC. 1\nD. 3{ASK}", "C"),
        ({"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"}, XY, "B"),
        ({"question": "Q", "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}]}, XY, None),
        ({"question": "Q", "options": {"A": "x", "B": "y", "C": None}, "answer": "y"}, XY, "B"),
        ({"question": "Q", "options": ["A)x", "B)y"], "answer": "(A)"}, XY, "A"),
        ({"article": "C", "question": "Q", "options": ["x", "y"], "answer_index": 1}, f"C\n\n{XY}", "B"),
        ({"question": "Q", "B": "y", "A": "x", "C": "", "answer": "B"}, XY, "B"),
        ({"question": "Q", "option1": "x", "option2": "y", "answer": "1"}, XY, "A"),
        ({"question": "Q", "choices": ["10", "20"], "answer": 20}, f"Q\n\nA. 10\nB. 20{ASK}", "B"),
        (PLAIN | {"answer": "So it is y."}, XY, "So it is y."),
        (PLAIN | {"question": "Q (A) x (B) y", "answer": "y"}, "Q (A) x (B) y", "y"),
        ({"messages": chat("C. x or y?", "y"), "context": "C", "choices": ["x", "y"]}, "C. x or y?", "y"),
        ({"question": "Q", "a": 1, "b": 2, "choices": []}, "Q", None),
        (VERL, "Q", "7"),
    ],
)
def test_well_known_layouts(row, prompt, label):
    assert_read_as(row, prompt, label)


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"question": "Q", "context": {"title": ["T"], "sentences": [["S"]]}}, "context"),
        ({"question": "Q", "options": "x|y"}, "options"),
        ({"question": "Q", "options": {"temperature": 0, "top_p": 1}}, "options"),
        (PLAIN | {"options": ["y", "z"]}, "choices and options"),
        ({"question": "Q", "a": "w", "b": "x", "c": "y", "d": "z"}, "a and b"),
        ({"question": "Q", "support": "S"}, "support"),
        ({"messages": chat("Q"), "context": "C"}, "context"),
        ({"prompt": chat("Q"), "choices": ["x", "y"]}, "choices"),
    ],
)
def test_doubt_about_one_row_refuses_the_job_until_a_template_settles_it(row, column):
    for path in in_every_format(row):
        with pytest.raises(InvalidRequestError, match=f"{path}, .*: {column}.* may be part of .* --prompt_template"):
            Dataset.open([write("good.jsonl", [{"query": "Q"}]), path])
    assert_read_as(row, "Q", None, template=f"{{{next(iter(row))}}}")


def test_number_that_may_count_from_0_or_1_is_asked_but_not_scored():
    for row in (PLAIN | {"answer": 1}, MMLU | {"answer": 4}, {"question": "Q", "choices": ["1", "5"], "answer": 1}):
        [example] = dataset = Dataset.of_rows([row])
        assert (example.label, example.columns["answer"]) == (None, row["answer"])
        with pytest.raises(InvalidRequestError, match=r"row 0: its answer is \d.*answer_index"):
            check_labelled(dataset, find_metrics("acc"))
    assert_read_as(PLAIN | {"answer": 1}, XY, "B", {"answer": "answer_index"})
    assert_read_as(PLAIN | {"answer": 1}, XY, "A", {"answer": "answer_number"})


@pytest.mark.parametrize(
    ("row", "template", "messages", "label"),
    [
        ({"Title": "T", "text": "X", "answer": "A"}, "{title}: {text} \\boxed{{}}", "T: X \\boxed{}", "A"),
        ({"q": "{n}", "n": [1, 2], "e": None, "system": "S"}, "{q}{e} {n}", chat("{n} [1, 2]", system="S"), None),
        (MMLU, "{choices}\n{question}", "A. 2\nB. 0\nC. 1\nD. 3\nQ", "C"),
        (PLAIN | {"answer": "y"}, "{choices[0]} or {choices.1}?", "x or y?", "y"),
        ({"messages": chat("1", "2", "Q", "A"), "context": "C"}, "{context} {messages}", chat("1", "2", "C Q"), "A"),
        (VERL, "{prompt} ({reward_model.style})", "Q (rule)", "7"),
        ({"question": "Q", "answer": "A"}, "{question} {answer}", "Q A", None),
    ],
)
def test_template(row, template, messages, label):
    assert_read_as(row, messages, label, template=template)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{question} \\boxed{}", "twice"),
        ('{question} {"a": 1}', "twice"),
        ("{question", "twice"),
        ("{{question}}", "names no column"),
        ("{qestion}", "names qestion, which it lacks: it has question"),
        ("{question.__class__}", "which it lacks"),
        ("Say {empty}", "are empty"),
        (3, "must be text"),
    ],
)
def test_bad_template(template, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Dataset.of_rows([{"question": "Q", "empty": ""}], reading=Reading(template=PromptTemplate(template)))


def test_part_of_a_column_can_be_named():
    row = {"item": {"stem": "Q"}, "answer": {"value": "A", "aliases": ["A", "a"]}}
    assert_read_as(row, "Q", ["A", "a"], {"item.stem": "query", "answer.aliases": "response"})
    assert_read_as({"query": "Q", "a.b": "A"}, "Q", "A", {"a.b": "response"})
    for name in ("reward_model", "reward_model.ground_truth"):
        assert_read_as(VERL | {"answer": "other"}, "Q", "7", {name: "response"})
    with pytest.raises(InvalidRequestError, match=r"reward_model\.truth, which no row has"):
        Dataset.of_rows([VERL], {"reward_model.truth": "response"})


@pytest.mark.parametrize("empty", [None, ""])
@pytest.mark.parametrize(
    ("row", "others", "renames", "label"),
    [
        ({"question": "Q", "answer": "A"}, "messages query prompt instruction input response output", None, "A"),
        ({"question": "Q", "answer": "A"}, "instruction input system system_prompt history videos", None, "A"),
        ({"instruction": "Q", "output": "A", "text": "Q A"}, "query input response", None, "A"),
        ({"instruction": "Q", "text": "Q and its answer"}, "input output", None, None),
        ({"messages": chat("Q", "A"), "solution": "S"}, "answer", {"answer": "response"}, None),
    ],
)
def test_empty_cell_is_a_missing_one(row, others, renames, label, empty):
    assert_read_as(row | dict.fromkeys(others.split(), empty), "Q", label, renames)


def batch_line(url="/v1/chat/completions", **body):
    return {"custom_id": "a", "method": "POST", "url": url, "body": {"model": "m", "messages": chat("Q"), **body}}


def test_row_that_failed_in_the_first_release_still_does_in_its_jobs():
    rows, renames = [{"query": "Q", "answer": "A", "response": ""}, {"query": "Q"}], {"answer": "response"}
    old, new = (next(iter(Dataset.of_rows(rows, renames, Reading(knows_layouts=knows)))) for knows in (False, True))
    assert ("two columns" in old.problem, new.label) == (True, "A")


def test_openai_batch_line():
    assert_read_as(batch_line(), "Q", None)
    tools, form = [{"name": "f"}], {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "null"}}}
    [example] = Dataset.of_rows([batch_line(max_completion_tokens=5, n=1, tools=tools, response_format=form)])
    assert (example.messages, example.tools, example.columns["custom_id"]) == (chat("Q"), tools, "a")
    assert example.settings == {"max_tokens": 5, "json_schema": {"type": "null"}}
    assert Dataset.of_rows([batch_line(seed=1)]).digest != Dataset.of_rows([batch_line(seed=2)]).digest


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (batch_line("/v1/embeddings"), "a request to /v1/embeddings"),
        (batch_line(messages=None), "an object with messages"),
        (batch_line(tool_choice="required"), "sets tool_choice"),
        (batch_line(temperature=-1), "temperature"),
        (batch_line(response_format={"type": "xml"}), "response_format"),
    ],
)
def test_batch_line_that_cannot_be_honoured_fails(line, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Dataset.of_rows([line])


@pytest.mark.parametrize("other", ["input", "Instruction", "question"])
def test_query_never_hides_another_part_of_the_question(other):
    for path in in_every_format({"query": "Q", other: "more"}):
        with pytest.raises(InvalidRequestError, match=f"{other} may be part of the question"):
            Dataset.open([path])
        assert [example.messages for example in Dataset.open([path], {"query": "query"})] == [chat("Q")]
    rows = [{"query": "Q", other: ""}, {"query": "Q and more", other: "more"}]
    assert [example.messages for example in Dataset.of_rows(rows)] == [chat("Q"), chat("Q and more")]


def test_object_that_a_table_spells_is_not_compared_as_text():
    printed = write("printed.csv", "question,answer\nQ,{'value': '7'}\n")
    for path in [*in_every_format({"question": "Q", "answer": {"value": "7"}}), printed]:
        with pytest.raises(InvalidRequestError, match="the reference answer is an object"):
            check_labelled(Dataset.open([path]), find_metrics(["acc"]))
        assert [example.label for example in Dataset.open([path], {"answer.value": "response"})] == ["7"]
    texts = [write("a.jsonl", [{"query": "Q", "answer": '{"a": 1}'}]), write("a.csv", 'query,answer\nQ,"{1, 2}"\nQ,{}')]
    assert [example.label for example in Dataset.open(texts)] == ['{"a": 1}', "{1, 2}", "{}"]


def test_context_is_not_found_inside_a_longer_word():
    [example] = Dataset.of_rows([{"context": "1", "question": "Is it under 12?"}])
    assert example.messages == chat("1\n\nIs it under 12?")

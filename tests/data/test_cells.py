"""Lists, objects and empty cells mean the same in every format."""

import itertools
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swiftlite.data.cells import collection_in
from swiftlite.data.dataset import Dataset
from tests.support.files import chat, write

TOOLS = [{"name": "f", "required": ["a", "b"]}, {"name": "g", "required": ["c"]}]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


def meaning(dataset):
    return [(one.messages, one.label, one.tools or None, bool(one.images), bool(one.problem)) for one in dataset]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answers": ["Paris", "City of Light", 'it\'s "here"\n' * 9]},
        {"question": "Q", "targets": [1, -2, 30]},
        {"question": "Q", "answers": {"text": ["A", "B"], "answer_start": [4, 9]}},
        {"prompt": chat("Q", system="S"), "completion": chat("", "A")[1:], "tools": TOOLS},
        {"query": "Q", "history": [["1", "2"], ["3", "4"]]},
    ],
)
def test_csv_from_datasets(row):
    datasets.Dataset.from_list([row]).to_csv("a.csv")
    assert meaning(Dataset.open(["a.csv"])) == meaning(Dataset.of_rows([row]))


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_csv_of_json_columns(column):
    row = {column: chat("Q", system="S"), "tools": TOOLS}
    features = datasets.Features(dict.fromkeys(row, datasets.List(datasets.Json())))
    datasets.Dataset.from_list([row], features).to_csv("a.csv")
    assert meaning(Dataset.open(["a.csv"])) == meaning(Dataset.of_rows([row]))


def test_list_that_numpy_cut_short_fails_its_row():
    many = list(range(1001))
    datasets.Dataset.from_dict({"query": ["Q", "R"], "answers": [many, [1]]}).to_csv("a.csv")
    cut, whole = Dataset.open(["a.csv"])
    assert ("NumPy left items out" in cut.problem, whole.label) == (True, [1])


@settings(max_examples=40, deadline=None)
@given(st.lists(VALUES, max_size=3))
def test_what_python_prints(value):
    assert collection_in(repr(value)) == value


def test_what_numpy_prints():
    value = [np.array([]), np.array([1.0, 2.5e-9]), np.array(["a"]), np.eye(2, dtype="i1"), np.str_("b"), b"\0"]
    assert collection_in(repr(value)) == [[], [1.0, 2.5e-9], ["a"], [[1, 0], [0, 1]], "b", "AA=="]


@pytest.mark.parametrize(
    "text",
    ["[1-2]", "[a b]", "['a' 'b', 'c']", "[1] or [2]", "[1, 2, 3, ..., 7, 8, 9]", "{1, 2}", "['\\x']", "[" * 2000],
)
def test_other_text_stays_text(text):
    assert collection_in(text) == text


def test_long_list_takes_little_memory():
    text = repr(["a"] * 5000)
    tracemalloc.start()
    try:
        assert len(collection_in(text)) == 5000
        assert tracemalloc.get_traced_memory()[1] < 10 * len(text)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("full", "renames"),
    [
        ({"instruction": "Q R", "input": "I", "output": "A", "question": "R", "answer": "B", "text": "T"}, None),
        ({"query": "Q", "prompt": "P", "response": "A", "solution": "B", "system": "S", "system_prompt": "T"}, None),
        ({"messages": chat("Q"), "conversations": chat("R"), "query": "S", "answers": ["A"], "target": "B"}, None),
        ({"query": "Q", "history": [["1", "2"]], "tools": TOOLS, "images": ["a.png"], "image": "b.png"}, None),
        ({"title": "Q", "query": "R", "gold": "A", "answer": "B"}, {"title": "query", "gold": "response"}),
    ],
)
def test_whichever_columns_are_empty(full, renames):
    def rows(empty):
        cells = [(cell, empty(cell)) for cell in full.values()]
        return [dict(zip(full, row, strict=True), id=1) for row in itertools.product(*cells)]

    write("nulls.jsonl", nulls := rows(lambda cell: None))
    write("blanks.jsonl", blanks := rows(lambda cell: type(cell)()))
    for name, frame in (("nulls", pd.DataFrame(nulls)), ("blanks", pd.DataFrame(blanks))):
        frame.to_csv(f"{name}.csv", index=False)
        frame.to_parquet(f"{name}.parquet")
    pd.DataFrame(blanks).to_excel("blanks.xlsx", index=False)
    expected = meaning(Dataset.open(["nulls.jsonl"], renames))
    assert not all(failed for *_, failed in expected[1:])
    for name in ("blanks.jsonl", "nulls.csv", "blanks.csv", "nulls.parquet", "blanks.parquet", "blanks.xlsx"):
        for row, found, wanted in zip(blanks, meaning(Dataset.open([name], renames)), expected, strict=True):
            assert found == wanted, (name, row)

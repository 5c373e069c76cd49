"""Files as people save them give the same examples, or an error that names the cause."""

import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from swiftlite import InvalidRequestError, SwiftliteError
from swiftlite.data import arrow, json_files
from swiftlite.data.columns import Columns
from swiftlite.data.dataset import Dataset
from swiftlite.data.reading import Reading
from swiftlite.data.rows import MAX_DEPTH, MAX_ROW_CHARACTERS
from tests.support.files import SUMS, jsonl, write

ROWS = [
    {"question": 'Say "caf\u00e9", twice; then stop', "answer": "007", "id": "NA"},
    {"question": "\u95eb\u2028?\nSecond line\t\U0001f600", "answer": "1.10", "id": "1e5"},
]
EXPECTED = [(row["question"], row["answer"], row["id"]) for row in ROWS]


def table(separator=",", header=tuple(ROWS[0]), rows=ROWS, **style):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **style).writerows([header, *map(dict.values, rows)])
    return text.getvalue()


def read(*specs, **options):
    return list(Dataset.open(specs, **options))


def gist(examples):
    return [(example.messages[0]["content"], example.label, *example.columns.values()) for example in examples]


FILES = {
    "a.jsonl": jsonl(ROWS),
    "blank lines.JSONL": "\n" + jsonl(ROWS).replace("\n", "\n  \n").rstrip(),
    "commas.jsonl": jsonl(ROWS).replace("\n", ",\n"),
    "lines.json": jsonl(ROWS),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "wrapped and indented.json": json.dumps({"data": ROWS}, indent=2),
    **{f"{way}.json": pd.DataFrame(ROWS).to_json(orient=way) for way in ("columns", "index", "split")},
    "table.json": pd.DataFrame(ROWS).to_json(orient="table", index=False),
    "excel.txt": table("\t"),
    "commas.txt": table(),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": table(";"),
    "sep.csv": "sep=;\n" + table(";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header case.csv": table(header=[" Question", "ANSWER ", "id"]),
    "title.csv": ",Question,\n,,Made by hand\n\n" + table(),
    "fenced.csv": f"```csv\n{table()}```\n",
    "blank rows.csv": table() + ",,\n\n \n",
    "trailing.csv": table(header=[*ROWS[0], ""], rows=[row | {"": ""} for row in ROWS]),
    "joined.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_it(name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for line_end in ("\n", "\r\n", "\r"):
            path = write(name, FILES[name].replace("\n", line_end).encode(encoding))
            assert gist(read(path)) == EXPECTED, (encoding, line_end)


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "wrapped.json", "a.csv", "excel.txt"])
def test_gzipped(name):
    assert gist(read(write(f"{name}.gz", gzip.compress(FILES[name].encode("utf-16"))))) == EXPECTED


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl", "a.json"])
def test_other_encodings_must_be_named(name):
    """In GBK, the first answer is also valid UTF-8."""
    rows = [{"question": "school", "answer": "\u5b66\u6821"}, {"question": "hello", "answer": "\u4f60\u597d"}]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    texts = {"a.csv": table(",", rows[0], rows), "a.txt": table("\t", rows[0], rows), "a.jsonl": "\n".join(lines)}
    path = write(name, texts.get(name, f"[{','.join(lines)}]").encode("gbk"))
    with pytest.raises(InvalidRequestError, match=r"not valid UTF-8.*--encoding"):
        read(path)
    assert gist(read(path, reading=Reading(encoding="gbk"))) == [tuple(row.values()) for row in rows]
    with pytest.raises(InvalidRequestError, match="'gkb' is not a text encoding"):
        read(path, reading=Reading(encoding="gkb"))


def test_encoding_is_for_text_files():
    pd.DataFrame(ROWS).to_parquet("a.parquet")
    with pytest.raises(InvalidRequestError, match="this dataset has none"):
        read("a.parquet", reading=Reading(encoding="gbk"))


def test_one_object():
    path = write("a.json", json.dumps({"train": SUMS, "test": ROWS}))
    assert gist(read(f"{path}:test")) == EXPECTED
    row = {"question": "Q", "shots": [{"question": "R"}]}
    assert gist(read(write("row.json", json.dumps(row)))) == [("Q", None, row["shots"])]
    rows = [{"query": "a" * 2**20}] * 17
    assert Dataset.open([write("large.json", json.dumps({"data": rows}, indent=1))]).size == 17


def test_tabs_in_prompts():
    lines = ["\tindented", "\tindented too", "a\tinput", "plain", "Yes, question, no", "One, two, three"]
    assert gist(read(write("a.txt", "\n".join(lines)))) == [(line, None) for line in lines]
    first_release = Reading(strict=False)
    assert gist(read(write("a.txt", "query\tid\nQ\t1"), reading=first_release)) == [("query\tid", None), ("Q\t1", None)]


def test_digest_is_of_the_content():
    def digest(name, content):
        return Dataset.open([write(name, content)]).digest

    assert digest("a.csv", table(";")) == digest("b.jsonl", ROWS)
    changed = [[ROWS[0] | {name: "x"}, ROWS[1]] for name in ROWS[0]]
    assert len({digest("c.jsonl", rows) for rows in [ROWS, ROWS[::-1], ROWS[:1], *changed]}) == 6


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", 'One, two\r\n\r\n"007"; NA'), ("a.csv", 'prompt\nOne, two\n"""007""; NA"\n')]
)
def test_one_prompt_a_line(name, content):
    assert gist(read(write(name, content))) == [("One, two", None), ('"007"; NA', None)]


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("prompt,task,format\nOne,math,number\nTwo,question,text\n", ["One", "Two"]),
        ("prompt\nOne\nGive a title, question, answer\nTwo\n", ["One", "Give a title, question, answer", "Two"]),
        ("question\nriddle\nquestion\n", ["riddle", "question"]),
        ("prompt\nquestion, answer\nOne, two\n", ["question, answer", "One, two"]),
        ("prompt\nOne\n\ninput,output\nTwo\n", ["One", "input,output", "Two"]),
        ('id,prompt\n1,"See\n| input | output | id |\n"\n', ["See\n| input | output | id |\n"]),
        ('id,prompt\n1,"| input | output | id |\nSee"\n', ["| input | output | id |\nSee"]),
    ],
)
def test_row_that_looks_like_a_header(content, prompts):
    assert [example.messages[0]["content"] for example in read(write("a.csv", content))] == prompts


@pytest.mark.parametrize(
    "above",
    [
        *("One,1,a\n", '"One,\nmore",1,a\n', "One,1,a\n\n", "One,1\n", "One,,\n", "# of 1,1,a\n"),
        *("One\n", "One,,\n\n", "One, 1\n", "```x``` means?,1,a\n"),
    ],
)
def test_what_may_be_a_row_above_the_header_is_refused(above):
    with pytest.raises(InvalidRequestError, match="may be a row, and the header is on line"):
        read(write("a.csv", above + table()))
    with pytest.raises(InvalidRequestError, match="may be a row, and the header is on line"):
        read(write("a.csv", above + "prompt\nTwo\n"))
    assert gist(read(write("a.csv", above + table()), reading=Reading(strict=False))) == EXPECTED


def test_title_that_is_left_out_is_named(caplog):
    assert gist(read(write("a.csv", ",,Quiz\n\n" + table()))) == EXPECTED
    assert "left out as a title: ',,Quiz'" in caplog.text


@pytest.mark.parametrize(
    ("splits", "taken"),
    [
        ("train validation test", "test"),
        ("train validation", "validation"),
        ("train dev", "dev"),
        ("other", "other"),
        ("train extra", "choose one with --split"),
        ("train", "pass --split train"),
    ],
)
def test_split_that_is_scored(splits, taken):
    tables = {name: datasets.Dataset.from_list([{"query": "Q", "answer": name}]) for name in splits.split()}
    datasets.DatasetDict(tables).save_to_disk("saved")
    if taken in tables:
        assert gist(read("saved", reading=Reading(takes_train=False))) == [("Q", taken)]
    else:
        with pytest.raises(InvalidRequestError, match=taken):
            read("saved", reading=Reading(takes_train=False))
        assert gist(read("saved", split="train", reading=Reading(takes_train=False))) == [("Q", "train")]


def test_files_that_name_no_split_are_no_training_data():
    Path("training").mkdir()
    write("training/sums.jsonl", SUMS)
    assert len(read("training", reading=Reading(takes_train=False))) == len(SUMS)
    Path("training/sums.jsonl").rename("training/train.jsonl")
    assert len(read("training")) == len(SUMS)
    with pytest.raises(InvalidRequestError, match="only the split train"):
        read("training", reading=Reading(takes_train=False))


def test_parquet_and_folders():
    test, train = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(SUMS)
    test.to_parquet("a.parquet")
    test.save_to_disk("saved")
    datasets.DatasetDict(train=train, test=test).save_to_disk("splits")
    Path("files").mkdir()
    write("files/test.csv", table())
    write("files/train.csv", table(rows=SUMS))
    for spec, split in [
        ("a.parquet", None),
        ("saved", None),
        ("splits:test", None),
        ("splits", "test"),
        ("splits", None),
        ("files", None),
    ]:
        assert gist(read(spec, split=split)) == EXPECTED
    assert len(read("files", split="train")) == len(SUMS)
    assert len(read("splits", "./splits:test", reading=Reading(repeats=False))) == len(ROWS)
    with pytest.raises(InvalidRequestError, match="--split names another"):
        read("splits:test", split="train")
    with pytest.raises(InvalidRequestError, match="no split 'tset': did you mean 'test'"):
        read("files", split="tset")


def test_subsets():
    Path("hub").mkdir()
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in ("odd", "even")]
    write("hub/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    write("hub/odd.jsonl", SUMS[1::2])
    write("hub/even.jsonl", SUMS[::2])
    assert [example.columns["id"] for example in read("hf::hub:even/odd#4")] == [0, 2, 4, 1]


def test_hub_id_goes_to_datasets(monkeypatch):
    """The hub is a stand-in."""
    asked = []
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS))
    monkeypatch.setattr(datasets, "load_dataset", lambda *arguments: asked.append(arguments) or splits)
    assert gist(read("owner/name:main#1")) == EXPECTED[:1]
    assert asked == [("owner/name", "main")]


def test_arrow_padding_is_dropped():
    tools = [{"name": "f", "parameters": {"a": "int"}}, {"name": "g", "parameters": {"b": "str"}}]
    datasets.Dataset.from_list([{"query": "Hi", "tools": tools}]).to_parquet("a.parquet")
    assert read("a.parquet")[0].tools == tools


@pytest.mark.parametrize("source", ["a.parquet", "saved", "memory", "numpy"])
def test_json_columns_keep_their_nulls(source):
    rows = [
        {"query": "Hi", "tools": [{"name": "f", "default": None}], "more": {"any": {"a": None}, "padded": 1}},
        {"query": "Ho", "tools": [{"name": "g", "x": 0.1234567}], "more": {"any": [None]}},
    ]
    text, anything = datasets.Value("string"), datasets.Json()
    more = {"any": anything, "padded": datasets.Value("int64")}
    saved = datasets.Dataset.from_list(rows, datasets.Features(query=text, tools=datasets.List(anything), more=more))
    saved.to_parquet("a.parquet")
    saved.save_to_disk("saved")
    held = {"memory": saved, "numpy": saved.with_format("numpy")}
    found = Dataset.of_rows(held[source]) if source in held else read(source)
    assert [(one.tools, one.columns["more"]) for one in found] == [(row["tools"], row["more"]) for row in rows]
    assert saved[0] == rows[0]


def test_long_lists_in_parquet_are_not_held_together(monkeypatch):
    monkeypatch.setattr(arrow, "_BATCH_BYTES", 2**17)
    pd.DataFrame({"query": "Q", "ids": [[0] * 2**14] * 6}).to_parquet("a.parquet")
    rows = arrow.read_parquet(Path("a.parquet"))
    tracemalloc.start()
    try:
        assert len(next(rows).cells["ids"]) == 2**14
        assert tracemalloc.get_traced_memory()[1] < 5 * 8 * 2**14
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("specs", "options", "ids"),
    [
        (["a.jsonl#2"], {}, [0, 1]),
        (["a.jsonl#8"], {}, [0, 1, 2, 3, 4, 5, 0, 1]),
        (["a.jsonl#1", "a#2.jsonl"], {}, [0, 5]),
        (["a.jsonl"], {"sample": 3}, [0, 1, 5]),
        (["a.jsonl"], {"sample": 7}, [0, 0, 1, 2, 3, 4, 5]),
        (["a.jsonl"], {"limit": 2}, [0, 1]),
    ],
)
def test_choice_of_rows(specs, options, ids):
    write("a.jsonl", SUMS)
    write("a#2.jsonl", SUMS[5:])
    dataset = Dataset.open(specs, **options)
    assert ([example.columns["id"] for example in dataset], dataset.size) == (ids, len(ids))
    assert [example.columns["id"] for example in dataset.starting_at(1)] == ids[1:]


@pytest.mark.parametrize(
    ("specs", "sample", "ids"),
    [
        (["a.jsonl#40"], None, [0, 1, 2, 3, 4, 5]),
        (["a.jsonl"], 40, [0, 1, 2, 3, 4, 5]),
        (["a.jsonl#2", "./a.jsonl#4", "link.jsonl#3"], None, [0, 1, 2, 3]),
        (["a.jsonl", "a.jsonl"], 3, [0, 1, 5]),
        (["twins.jsonl#3"], None, [0, 0]),
    ],
)
def test_each_row_once(specs, sample, ids):
    Path("link.jsonl").symlink_to(write("a.jsonl", SUMS))
    write("twins.jsonl", SUMS[:1] * 2)
    dataset = Dataset.open(specs, reading=Reading(repeats=False), sample=sample)
    assert ([example.columns["id"] for example in dataset], dataset.has_repeats) == (ids, False)
    assert Dataset.open(specs, sample=sample).has_repeats


def nested(depth):
    return '{"query": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


BAD_ROWS = {
    "torn.jsonl": ('{"query": "a', "not JSON"),
    "list.jsonl": ("[1]", "not an object"),
    "deep.jsonl": (nested(MAX_DEPTH + 1), "64 levels"),
    "deeper.jsonl": (nested(100_000), "64 levels"),
    "long.jsonl": (json.dumps({"query": "a" * 2 * MAX_ROW_CHARACTERS}), "16,777,216 characters"),
    "long.csv": ("a" * 2 * MAX_ROW_CHARACTERS, "16,777,216 characters"),
    "cells.csv": ("One, two,3", "more cells"),
    "quote.csv": ('"Hi" she said,1', "quote"),
    "empty.csv": (",1", "empty"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_bad_row_fails_alone(name):
    bad, cause = BAD_ROWS[name]
    head, good = (b"query,answer\n", b"ok,1\n") if name.endswith("csv") else (b"\n", nested(MAX_DEPTH).encode() + b"\n")
    first, second, third = read(
        write(name, head + good + (bad if isinstance(bad, bytes) else bad.encode()) + b"\n" + good)
    )
    assert (first.problem, second.place, third.problem, third.place) == (None, "line 3", None, "line 4")
    assert cause in second.problem


BAD_FILES = {
    "empty.jsonl": ("", "no rows"),
    "empty.json": ("[]", "no rows"),
    "empty.csv": ("\n", "no rows"),
    "header.csv": ("query,answer\n", "no rows"),
    "headless.csv": ("Hi,1\n", "no header"),
    "twice.csv": ("query,id,id\nHi,1,2\n", "two columns are called 'id'"),
    "quote.csv": ('query,id\n"Hi,1\nHo,2\n', "line 2: a quote"),
    "stray.tsv": ('query\tid\n"Twelve inch\t1\nplain\t2\nsize 12"\t3\n', "line 2: a quote"),
    "table.jsonl": ("a,b\n1,2\n", "not JSON"),
    "lists.json": (json.dumps({"train": ROWS, "test": ROWS}), "choose one, as in 'lists.json:train'"),
    "beside.json": (json.dumps({"system": "Be brief.", "data": ROWS}), "system beside its rows"),
    "headless.txt": ("One\t1\nTwo\t\n", "columns between tabs, and no header"),
    "column.txt": ("Question\nOne\n", "may be a header or a prompt"),
    "sentence.csv": ("One\nGive a title, question, answer\nTwo\nThree\n", "no header"),
    "words.csv": ("One\ninput,output\nTwo\nThree\n", "no header"),
    "rivals.csv": ("prompt\nquestion,answer\nOne,two\n", "on line 1 or on line 2"),
    "plain.jsonl.gz": (jsonl(ROWS), "cannot unpack"),
    "cut.jsonl.gz": (gzip.compress(jsonl(ROWS).encode(), mtime=0)[:-12], "cannot unpack"),
    "cut.json": (json.dumps(ROWS)[:-1], "not closed"),
    "fault.json": ('[{"query": "a"},\n\n{"query": oops, "and": "some more text"}]', "line 3: it is not JSON"),
    "deep.json": ("[" + nested(100_000) + "]", "64 levels"),
    "long.json": (json.dumps([{"query": "a" * 3 * MAX_ROW_CHARACTERS}]), "16,777,216 characters"),
    "odd.jsonl": (jsonl(ROWS).encode("utf-16")[:-1], "not valid UTF-16"),
    "a.parquet": ("query\nHi\n", "cannot read the dataset"),
    "a.xlsx": ("PK", "cannot read the dataset"),
    "a.xls": ("PK", "use .jsonl"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file_is_refused(name):
    with pytest.raises(SwiftliteError, match=BAD_FILES[name][1]):
        read(write(name, BAD_FILES[name][0]) + "#5")  # which must not loop over an empty file


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("absent.jsonl", "no dataset file"),
        ("./absent", "no dataset file"),
        ("a.jsonl#0", "N above 0"),
        ("a.jsonl:main", "no subsets"),
        ("/dev/null", "a pipe or a device"),
    ],
)
def test_bad_name_is_refused(spec, cause):
    write("a.jsonl", SUMS)
    with pytest.raises(SwiftliteError, match=cause):
        read(spec)


def test_file_that_changes_under_a_job():
    dataset = Dataset.open([write("a.jsonl", SUMS)])
    write("a.jsonl", SUMS[1:])
    with pytest.raises(InvalidRequestError, match="changed while"):
        next(iter(dataset))


VALUES = st.recursive(st.none() | st.booleans() | st.floats(-1e30, 1e30) | st.text(), st.lists, max_leaves=5)


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), st.sampled_from([None, 1]), st.integers(1, 9)
)
def test_array_reads_the_same_wherever_the_buffer_ends(monkeypatch, rows, indent, chunk):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    path = Path(write("a.json", json.dumps(rows, indent=indent)))
    assert [row.cells for row in json_files.read_json(path, None, Columns(), Reading())] == rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_rows_are_not_held(name):
    rows = [{"question": f"{n:01000}", "answer": "1", "id": n} for n in range(3000)]
    path = write(name, {"a.jsonl": jsonl, "a.json": json.dumps, "a.csv": lambda rows: table(rows=rows)}[name](rows))
    tracemalloc.start()
    try:
        assert Dataset.open([path]).size == len(rows)
        assert tracemalloc.get_traced_memory()[1] < Path(path).stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_split_is_for_the_sources_that_have_splits():
    Path("folder").mkdir()
    for name in ("single", "folder/train", "folder/test"):
        write(f"{name}.jsonl", [{"query": "Q", "answer": name}])
    datasets.Dataset.from_list([{"query": "Q", "answer": "table"}]).save_to_disk("table")
    found = Dataset.open(["single.jsonl", "table", "folder"], split="train")
    assert [example.label for example in found] == ["single", "table", "folder/train"]
    with pytest.raises(InvalidRequestError, match=r"drop --split for single\.jsonl, table"):
        Dataset.open(["single.jsonl", "table"], split="train")

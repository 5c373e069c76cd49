"""`swiftlite infer`, from its arguments to its file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from swiftlite import RequestConfig
from swiftlite.cli import main

ROWS = [{"question": f"What is {n} + {n}?", "answer": str(2 * n), "id": n} for n in range(6)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def infer(checkpoint, tmp_path, monkeypatch):
    """Runs the command on a file of this content. Returns its records, and its exit message if it failed."""
    monkeypatch.chdir(tmp_path)

    def infer(content, *flags, dataset="in.jsonl", model=checkpoint):
        Path("in.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        files = ["--val_dataset", dataset, "--result_path", "out.jsonl"]
        monkeypatch.setattr(sys, "argv", ["swift", "infer", "--model", model, *files, "--max-new-tokens", "3", *flags])
        with pytest.raises(SystemExit) as exited:
            main()
        lines = Path("out.jsonl").read_bytes().splitlines() if Path("out.jsonl").exists() else []
        return [json.loads(line) for line in lines], exited.value.code

    return infer


def test_each_row_gets_the_engines_answer_in_order(infer, load, checkpoint):
    records, failure = infer(jsonl(ROWS), "--temperature", "1", "--seed", "5")
    config = RequestConfig(max_tokens=3, temperature=1, seed=5)
    responses = load(checkpoint, dtype="auto").infer([row["question"] for row in ROWS], config)
    assert not failure
    for number, (record, row, response) in enumerate(zip(records, ROWS, responses, strict=True)):
        text = response.choices[0].message.content
        assert (record["response"], record["labels"], record["row"], record["id"]) == (
            text,
            row["answer"],
            number,
            number,
        )
        assert record["messages"] == [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": text},
        ]


def test_last_assistant_turn_is_the_label(infer):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    [record], _ = infer(jsonl([{"messages": chat, "system": "Be brief."}]))
    assert record["labels"] == "Hello"
    assert record["messages"][:-1] == [{"role": "system", "content": "Be brief."}, chat[0]]


@pytest.mark.parametrize("size", [4, 8])
def test_sample_of_rows(infer, size):
    records, _ = infer(jsonl(ROWS), dataset=f"in.jsonl#{size}")
    ids = [record["id"] for record in records]
    assert (len(ids), len(set(ids)), ids) == (size, min(size, 6), sorted(ids))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_as_windows_saves_it(infer, encoding):
    records, failure = infer(jsonl([{"Query ": "\u95eb\u2028?"}] * 2).replace("\n", "\r\n\r\n").encode(encoding))
    assert not failure
    assert [record["messages"][0]["content"] for record in records] == ["\u95eb\u2028?"] * 2


def test_bad_rows_become_records_and_the_job_goes_on(infer):
    bad = [b"{torn", b"[1]", b'{"query": "caf\xe9"}', b'{"title": "x"}', b'{"query": "%s"}' % (b"a " * 5000)]
    records, failure = infer(b"\n".join([b'{"query": "a"}', *bad, b'{"query": "b"}']))
    causes = ["JSON", "object", "UTF-8", "columns", "context"]
    for number, (record, cause) in enumerate(zip(records[1:-1], causes, strict=True), 2):
        assert record["error"].startswith(f"line {number}: ")
        assert cause in record["error"]
    assert [record["messages"][0]["content"] for record in (records[0], records[-1])] == ["a", "b"]
    assert "5 of the rows failed" in failure


@pytest.mark.parametrize(
    ("content", "dataset", "flags", "cause"),
    [
        ("", "in.jsonl", [], "no rows"),
        ("a,b\n1,2\n", "in.jsonl", [], "not JSON"),
        (jsonl(ROWS), "absent.jsonl", [], "no dataset file"),
        (jsonl(ROWS), "in.jsonl", ["--temperature", "nan"], "temperature"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(infer, content, dataset, flags, cause):
    _, failure = infer(content, *flags, dataset=dataset, model="./absent")
    assert cause in failure


def test_missing_model_leaves_no_file(infer):
    _, failure = infer(jsonl(ROWS), model="./absent")
    assert "cannot load the model" in failure
    assert not Path("out.jsonl").exists()


def test_results_are_never_overwritten(infer):
    Path("out.jsonl").write_text('{"mine": 1}\n')
    records, failure = infer(jsonl(ROWS))
    assert records == [{"mine": 1}]
    assert "already exists" in failure


@pytest.mark.parametrize("name", ["swiftlite", "swift"])
def test_both_programs_are_installed(name):
    finished = subprocess.run([Path(sys.executable).with_name(name), "infer", "--help"], capture_output=True, text=True)
    assert "--val_dataset" in finished.stdout

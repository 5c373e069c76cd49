"""A result file resumes from any byte, and what is not this job's is left as it is."""

from pathlib import Path

import pytest

from swiftlite import InvalidRequestError, SwiftliteError
from swiftlite.batch.results import ResultFile, read_records
from tests.support.files import jsonl, write

JOB = {"rows": 3, "model": "m", "data": "d", "stop_words": ("a",)}
RECORDS = [{"row": row, "response": "\u95eb\ud800\n\u2028", "usage": None} for row in range(3)]
PATH = Path("out.jsonl")


def finish(job=JOB):
    with ResultFile(PATH, job) as results:
        kept = results.rows
        for record in RECORDS[kept:]:
            results.append(record)
    return kept


@pytest.fixture
def whole():
    finish()
    return PATH.read_bytes()


@pytest.mark.parametrize("padding", [b"", b"\0" * 50], ids=["torn", "padded with zeros"])
def test_resumes_from_every_byte(whole, padding):
    for size in range(bool(padding), len(whole)):
        write(PATH, whole[:size] + padding)
        assert finish() == whole[:size].count(b"\n")
        assert PATH.read_bytes() == whole


@pytest.mark.parametrize("padding", [b"", b"\0" * 50], ids=["torn", "padded with zeros"])
def test_file_that_ends_inside_a_character_is_read(whole, padding):
    write(PATH, whole[: whole.rindex("\u95eb".encode()) + 1] + padding)
    with pytest.raises(InvalidRequestError, match="has 2 of its job's 3 rows"):
        list(read_records(PATH))


def assert_refused(cause, job=JOB):
    before = PATH.read_bytes()
    with pytest.raises(InvalidRequestError, match=cause):
        finish(job)
    assert PATH.read_bytes() == before


@pytest.mark.parametrize(
    "content",
    ["notes", "\n", b"\0" * 99, '{"response": "torn', jsonl([{"response": "a"}]), '{"row": 0, "response": "a"}'],
)
def test_file_that_is_not_ours(content):
    write(PATH, content)
    assert_refused("not a result file of swiftlite")


@pytest.mark.parametrize("order", [[0, 2], [0, 0], [0, "notes"], [0, '{"row": 1, "response": "a\n', 2]])
def test_file_that_was_edited(whole, order):
    lines = whole.splitlines(keepends=True)
    write(PATH, b"".join(lines[item] if isinstance(item, int) else item.encode() for item in order))
    assert_refused("line 2 is not the record of row 1")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "n"}, "the model differs"),
        ({"data": "e", "rows": 4}, "the data differs"),
        ({"top_k": 5}, "top_k was unset and is now 5"),
    ],
)
def test_another_job_keeps_even_its_torn_line(whole, change, cause):
    write(PATH, whole[:-9])
    assert_refused(cause, JOB | change)


def test_newer_format(whole):
    write(PATH, whole.replace(b'"format": 1', b'"format": 2'))
    assert_refused("format 2, which needs a newer swiftlite")


@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize("change", ["replaced", "moved", "removed"])
def test_job_stops_when_its_file_is_no_longer_at_its_path(whole, change, rows):
    def job():
        with ResultFile(PATH, JOB) as results:
            for record in RECORDS[:rows]:
                results.append(record)
            content = PATH.read_bytes()
            if change == "replaced":
                Path(write("draft", content)).replace(PATH)
            else:
                PATH.rename("elsewhere") if change == "moved" else PATH.unlink()
            for record in RECORDS[rows:]:
                results.append(record)

    PATH.unlink()
    with pytest.raises(SwiftliteError, match="was replaced, moved or removed"):
        job()
    assert PATH.exists() == (change == "replaced")
    assert (finish(), PATH.read_bytes()) == (rows if change == "replaced" else 0, whole)


def test_file_that_is_cut_after_the_last_row_is_no_success():
    def job():
        with ResultFile(PATH, JOB) as results:
            results.append(RECORDS[0])
            write(PATH, "")

    with pytest.raises(SwiftliteError, match="something else has written"):
        job()

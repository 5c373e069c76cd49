"""Scores in a result file, and the differences between checkpoints."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from scipy import stats

from swiftlite.evaluation.intervals import interval_of_difference
from tests.support.files import chat, records, write

OUT = Path("out.jsonl")
LENGTH = "def length(response, label):\n    print('called')\n    return len(response)\n"


def test_each_sample_is_scored_once_into_the_file(infer, swift):
    flags = ["--n", 2, "--metric", "acc", write("mine.py", LENGTH) + ":length"]
    outcome = infer(*flags)
    assert (outcome.status, outcome.err.count("called")) == (0, 12)
    for record in records():
        assert record["scores"] == {"acc": [0, 0], "length": [len(each["response"]) for each in record["samples"]]}
    whole = OUT.read_bytes()
    write(OUT, whole[: len(whole) // 2])
    assert (infer(*flags).out, OUT.read_bytes()) == (outcome.out, whole)

    write("mine.py", "def length(response, label):\n    return -7\n")
    for again in (infer(*flags), swift("eval", "--result_path", OUT, *flags[2:])):
        assert ("-7.000" in again.out, OUT.read_bytes()) == (True, whole)


def test_metric_that_fails_costs_no_answer(infer):
    write("mine.py", "async def share(response, label):\n    return 2 / int(label)\n")
    assert "row 0: the metric share raised ZeroDivisionError" in infer("--metric", "mine.py:share").status
    assert [record.get("scores") for record in records()] == [None, *({"share": [1 / n]} for n in range(1, 6))]


def test_first_releases_file_of_a_template_that_opens_the_thought(swift):
    """That release wrote it. Its second response is a thought that was cut off, and has no marker."""
    stored = Path(__file__).parent / "stored/first_release/thinking.jsonl"
    shutil.copy(stored, OUT)
    assert [(record["response"], record["labels"]) for record in records()] == [("4</think>5", "5"), ("4", "4")]
    [column] = json.loads(swift("eval", "--result_path", OUT, "--metric", "acc", "--json").out).values()
    assert (column["acc"]["value"], OUT.read_bytes()) == (0.5, stored.read_bytes())
    assert "1.000" in swift("eval", "--result_path", f"{OUT}#1", "--metric", "acc").out


def results(path, right, rows=range(100)):
    answers = {row: "a" if row < right else "b" for row in rows}
    return write(path, [{"response": a, "labels": "a", "messages": chat(str(row), a)} for row, a in answers.items()])


def test_paired_differences_in_natural_order(swift):
    paths = [results("step-1000", 60, range(99, -1, -1)), results("step-500", 50), results("other", 0, range(90, 110))]
    outcome = swift("eval", "--result_path", *paths, "--metric", "acc", "--json")
    columns = json.loads(outcome.out)
    assert list(columns) == ["step-500", "step-1000", "other"]
    assert columns["step-1000"]["acc"]["low"] < columns["step-500"]["acc"]["high"]
    margin = 1.96 * ((11 + 1) / 102 - (10 / 102) ** 2) ** 0.5 / 102**0.5  # Bonett and Price's
    expected = pytest.approx({"value": 0.1, "low": 10 / 102 - margin, "high": 10 / 102 + margin}, abs=0.003)
    assert columns["step-1000"]["paired_difference"] == {"baseline": "step-500", "acc": expected, "total": 100}
    assert ("paired_difference" in columns["other"], "other is not compared" in outcome.err) == (False, True)
    table = swift("eval", "--result_path", *paths, "--metric", "acc").out
    assert "0.100 [0.03" in table.partition("paired difference from step-500")[2]


@pytest.mark.parametrize("chances", [(0.05, 0, 0.95), (0.1, 0.1, 0.8), (0.4, 0.2, 0.4)])
def test_interval_of_a_difference_holds_the_true_one(chances):
    rows, missed = 20, 0
    for wins, losses in itertools.product(range(rows + 1), repeat=2):
        if (ties := rows - wins - losses) >= 0:
            low, high = interval_of_difference([(1, 0)] * wins + [(0, 1)] * losses + [(1, 1)] * ties)
            if not low <= chances[0] - chances[1] <= high:
                missed += stats.multinomial.pmf((wins, losses, ties), rows, chances)
    assert missed < 0.05

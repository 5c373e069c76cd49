import pytest

from swiftlite import evaluate
from tests.support.files import write


@pytest.fixture
def score(tmp_path):
    """Each row is a label and its answers, or a whole record."""

    def score(metrics, *rows):
        records = [
            row if isinstance(row, dict) else {"labels": row[0], "samples": [{"response": text} for text in row[1:]]}
            for row in rows
        ]
        return evaluate(None, write(tmp_path / "results.jsonl", records), metrics)

    return score

"""A thinking model at the command line."""

import pytest

from tests.support.files import records
from tests.support.reasoning import thinker

FLAGS = ("--split_reasoning", "true", "--max_reasoning_tokens", 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    for part in thinker():
        part.save_pretrained(folder)
    return folder


def test_pipe_gets_the_answer_and_stderr_the_thought(swift, folder):
    outcome = swift("infer", "--model", folder, "--max_new_tokens", 9, *FLAGS, stdin=b"Hi")
    assert (outcome.status, outcome.out) == (0, "Yes\n")
    assert "HmHm\n" in outcome.err


def test_records_have_the_thought_apart(swift, folder):
    job = ("--val_dataset", "sums.jsonl", "--result_path", "out.jsonl", "--max_new_tokens", 9)
    assert swift("infer", "--model", folder, *job, *FLAGS).status == 0
    assert {(record["reasoning_content"], record["response"]) for record in records()} == {("HmHm", "Yes")}

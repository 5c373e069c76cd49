"""One writer for a result file, on a file system whose locks fail or reach no other host. That part is a stand-in."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from swiftlite import InvalidRequestError, SwiftliteError
from swiftlite.batch import locking
from swiftlite.batch.results import ResultFile
from tests.support.files import records

PATH, MARKER = Path("out.jsonl"), Path(".out.jsonl.lock")
JOB = {"rows": 3}
FIRST_JOB = """
import fcntl, pathlib, sys
from swiftlite.batch import locking, results
fcntl.lockf, locking.LEASE_SECONDS = lambda *arguments: None, float(sys.argv[1])
with results.ResultFile(pathlib.Path("out.jsonl"), {"rows": 3}) as file:
    file.append({"row": 0, "response": "first"})
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True, params=["no locks", "local locks"])
def _without_locks(request, monkeypatch):
    def lockf(*arguments):
        if request.param == "no locks":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", lockf)


def killed_job(seconds):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", FIRST_JOB, str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as job:
        assert job.stdout.readline()
        job.kill()


def resume():
    with ResultFile(PATH, JOB) as results:
        results.append({"row": results.rows, "response": "second"})


def test_second_job_is_kept_out(monkeypatch):
    """It gives up long before the lease could run out."""
    with ResultFile(PATH, JOB) as results:
        results.append({"row": 0, "response": "first"})
        second = ResultFile(PATH, JOB)
        acquire = locking.filelock.SoftFileLease.acquire
        monkeypatch.setattr(locking.filelock.SoftFileLease, "acquire", lambda lease, timeout: acquire(lease, timeout=0))
        with pytest.raises(InvalidRequestError, match="being written by another job"), second:
            pass
    resume()
    assert ([record["response"] for record in records()], list(Path().iterdir())) == (["first", "second"], [PATH])


def test_job_that_was_killed_on_this_host_resumes_without_waiting(caplog):
    killed_job(locking.LEASE_SECONDS)
    assert MARKER.exists()
    resume()
    assert (len(records()), caplog.text) == (2, "")


def test_job_that_was_killed_on_another_host_resumes_when_its_lease_ends(monkeypatch, caplog):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.3)
    killed_job(locking.LEASE_SECONDS)
    MARKER.write_text(MARKER.read_text().replace(os.uname().nodename, "elsewhere"))
    resume()
    assert (len(records()), "whether it still runs" in caplog.text) == (2, True)


def test_job_that_was_taken_for_dead_leaves_its_successors_records():
    with ResultFile(PATH, JOB) as suspended:
        MARKER.unlink()
        resume()
        with pytest.raises(SwiftliteError, match="taken over"):
            suspended.append({"row": 0, "response": "first"})
    assert [record["response"] for record in records()] == ["second"]

"""Real jobs are stopped in every way, and the same command ends with the file of an unbroken run."""

import contextlib
import resource
import signal
import subprocess
from pathlib import Path

from tests.support.engines import PATIENCE
from tests.support.files import write
from tests.support.programs import SWIFT

# Printing the long labels fills the pipe, so a job can run only some twenty rows ahead of its reader.
ROWS = [{"query": f"Count to {n}." if n % 17 else "", "response": "x" * 4000} for n in range(160)]
FLAGS = ["--val_dataset", "long.jsonl", "--max_new_tokens", "3", "--temperature", "1", "--n", "2", "--stream", "true"]
OUT = Path("out.jsonl")


def test_job_survives_every_kind_of_stop(swift, checkpoint):
    command = ["infer", "--model", checkpoint, *FLAGS, "--result_path"]

    @contextlib.contextmanager
    def started():
        with subprocess.Popen([SWIFT, *command, OUT], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
            try:
                assert any(line.startswith(b"-----") for line in job.stdout), job.stderr.read()
                yield job
            finally:
                job.kill()

    def ended(job):
        before = OUT.stat().st_size
        message = job.communicate(timeout=PATIENCE)[1].decode()
        assert "Traceback" not in message
        assert 0 < before <= OUT.stat().st_size < len(whole)
        return job.returncode, message

    write("long.jsonl", ROWS)
    assert swift(*command, "whole.jsonl").status == 3
    whole = Path("whole.jsonl").read_bytes()

    with started() as job:
        assert "being written by another job" in swift(*command, OUT).status
        job.kill()
        assert ended(job)[0] == -signal.SIGKILL
    write(OUT, OUT.read_bytes()[:-100])
    for stop in (signal.SIGINT, signal.SIGTERM):
        with started() as job:
            job.send_signal(stop)
            status, message = ended(job)
            assert (status, "The same command resumes" in message) == (128 + stop, True)
    with started() as job:  # a limit on the file's size stands in for a full disk
        resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (len(whole) - 5000,) * 2)
        status, message = ended(job)
        assert (status, "error: cannot write out.jsonl" in message) == (1, True)

    assert "Resuming out.jsonl after 158 of 160 rows" in swift(*command, OUT, "--max_batch_size", 3).err
    assert OUT.read_bytes() == whole

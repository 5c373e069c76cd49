"""Real jobs are stopped in every way, and the same command ends with the file of an unbroken run."""

import contextlib
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import models
from tests.support.engines import PATIENCE
from tests.support.files import records, write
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


def test_what_counts_as_another_job(infer, checkpoint, loads):
    shutil.copytree(checkpoint, "copy")
    write("copy/optimizer.pt", "no part of the model")
    infer()
    write(OUT, OUT.read_bytes()[:-9])
    torn = OUT.read_bytes()
    other = models.save(models.tiny(seed=1), Path("other"))
    for outcome, cause in [
        (infer(model=other), "the model differs"),
        (infer(dataset="sums.jsonl#5"), "the data differs"),
        (infer("--seed", 1), "seed was unset and is now 1"),
        (infer("--max_new_tokens", 4), "max_new_tokens was 3 and is now 4"),
        (infer("--system", "Be brief. " * 20), "system was unset"),
        (infer("--torch_dtype", "bfloat16"), "dtype was unset"),
    ]:
        assert cause in outcome.status
    assert (OUT.read_bytes(), len(loads)) == (torn, 1)
    assert infer("--native_kv_cache_bytes", 2**26, "--seed", 42, model="copy").status == 0
    assert len(records()) == 6


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("stored/format_*")), ids=lambda path: path.name)
def test_file_of_an_earlier_release_is_known_and_scored(swift, stored):
    """Never edit these files: a format that changes needs a new folder, and a way to read the old one."""
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    outcome = swift("infer", "arguments.yaml", "--metric", "math")
    assert "is already complete: 3 rows, 1 failed" in outcome.err
    assert "math pass@2" in outcome.out
    assert OUT.read_bytes() == (stored / OUT).read_bytes()

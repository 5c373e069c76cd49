"""`python3 -m tests.gpu --device cpu`, in a bare copy of the checkout, with a GPU machine's libraries and no others."""

import json
import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest
import torch

from tests.gpu.stages import ROOT, STAGES

NO_LIMIT = "--time-limit=3600"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    (checkout := folder / "checkout").mkdir()
    shutil.copy(ROOT / "pyproject.toml", checkout)
    for name in ("swiftlite", "infer_engines", "patches", "benchmarks", "tests"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    venv.create(folder / "venv", symlinks=True)
    libraries = Path(torch.__file__).parents[1]
    machine = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(libraries)}

    def python(*arguments, **variables):
        command = [folder / "venv/bin/python3", *arguments]
        return subprocess.run(command, cwd=checkout, env=machine | variables, capture_output=True, text=True)

    return python


def results_in(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_the_machine_lacks_what_the_real_one_does(python):
    done = python("-c", "import importlib.metadata as m; print(*(each.name.lower() for each in m.distributions()))")
    assert "torch" in (installed := set(done.stdout.split()))
    assert not installed & {"swiftlite", "pydantic", "datasets", "prompt_toolkit"}


def test_every_stage_passes(python, tmp_path):
    done = python("-m", "tests.gpu", "--device=cpu", f"--output={tmp_path}", NO_LIMIT)
    assert done.returncode == 0, done.stdout + done.stderr + "".join(map(Path.read_text, tmp_path.glob("log.txt")))
    machine, *results = results_in(tmp_path)
    assert (machine["torch"], machine["transformers"], machine["triton"]) == ("2.11.0", "5.17.0", "3.6.0")
    assert sorted(result["stage"] for result in results) == sorted(stage.name for stage in STAGES)
    figures = {name for result in results for measurement in result["measurements"] for name in measurement}
    assert figures >= {"mean_error", "step_ms", "tokens_per_s", "wake_up_s", "times_the_limit", "times_as_fast"}
    assert figures >= {"acceptance_rate", "times_the_default"}
    print(done.stdout)


def test_passing_tests_that_replay_no_graph_fail_the_run(python, tmp_path):
    """The one test loads an engine, whose self-test does launch the kernel and replay a graph."""
    arguments = ["--device=cpu", f"--output={tmp_path}", "--stages=conformance", NO_LIMIT]
    done = python("-m", "tests.gpu", *arguments, PYTEST_ADDOPTS="-k test_has_what_it_must")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "Failed: conformance")
    assert "1 passed" in (tmp_path / "log.txt").read_text()
    assert results_in(tmp_path)[1]["problems"] == ["no graph was replayed", "the attention kernel never ran"]


def test_without_a_gpu_it_says_so(python):
    done = python("-m", "tests.gpu", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "torch sees 0 cuda devices" in done.stderr

"""What shows only in a fresh interpreter: importing, workers, and a user's own module called `patches`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.patches import gadgets

ROOT = Path(__file__).resolve().parents[2]

# A worker loads vLLM's plugins, and one of them is ours.
WITH_WORKERS = """
import multiprocessing
from importlib.metadata import entry_points

from infer_engines.patching import patches

patches.registry.PATCHES = (
    patches.patch.Patch(
        name="ten", package="gadget", versions=">=1", reason="", wraps={"gadget:count": lambda f: lambda: f() + 10}
    ),
)

def work():
    entry_points(group="vllm.general_plugins")["swiftlite"].load()()
    import gadget
    print(gadget.count(), flush=True)

def run_a_worker():
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()

if __name__ == "__main__":
    run_a_worker()
    with patches.applied("ten"):
        run_a_worker()
    run_a_worker()
"""


@pytest.fixture
def run(tmp_path):
    def run(script):
        (tmp_path / "train.py").write_text(script)
        variables = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    gadgets.install(tmp_path, "1.5")
    return run


def test_importing_changes_nothing(run, tmp_path):
    for package, version in [("vllm", "0.7.3"), ("vllm_ascend", "0.18.0"), ("lmdeploy", "0.8.0"), ("sglang", "1.0.1")]:
        (tmp_path / f"{package}.py").write_text("")
        (tmp_path / f"{package}-0.dist-info").mkdir()
        (tmp_path / f"{package}-0.dist-info/METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    script = """
import os, sys
before = dict(os.environ), list(sys.path), list(sys.meta_path)
import patches, infer_engines.patching
assert (dict(os.environ), sys.path, sys.meta_path) == before
assert infer_engines.patching.patches is patches
assert not {"torch", "vllm", "vllm_ascend", "lmdeploy", "sglang"} & sys.modules.keys()
print(*sorted({status.state.replace(" ", "-") for status in patches.status()}))
"""
    assert run(script) == ["needed", "not-needed"]


def test_a_spawned_worker_gets_the_patches_that_are_on(run):
    assert run(WITH_WORKERS) == ["1", "11", "1"]


@pytest.mark.parametrize("file", ["patches.py", "patches/__init__.py"])
@pytest.mark.parametrize("theirs_first", [True, False])
def test_a_users_own_patches_module_breaks_neither_side(run, tmp_path, file, theirs_first):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("OWNER = 'user'")
    theirs = "import patches as theirs; assert theirs.OWNER == 'user'\n"
    assert run(theirs + WITH_WORKERS if theirs_first else WITH_WORKERS + theirs) == ["1", "11", "1"]


def test_a_users_own_patches_module_is_not_run_by_ours(run, tmp_path):
    (tmp_path / "patches.py").write_text("raise SystemExit('imported')")
    assert run("from infer_engines.patching import patches; print(bool(patches.status()))") == ["True"]

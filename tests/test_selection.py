"""Which of the slow suites CI runs for a change, and which commit it compares with."""

import subprocess

import grimp
import pytest

from tests.backends import selection
from tests.backends.environments import ROOT
from tests.backends.suite import NATIVE, UNSHARED, all_suites

SUITES = all_suites()
EVERY = {suite.name for suite in SUITES}
OF_VENDORS = {name for name in EVERY if name.startswith(("vllm", "ascend", "lmdeploy", "turbomind", "sglang", "xllm"))}


def chosen(*paths):
    return {suite.name for suite in selection.choose(paths, SUITES)}


@pytest.mark.parametrize(
    "path",
    [
        *("infer_engines/protocol.py", "infer_engines/backends/base.py", "infer_engines/backends/new/backend.py"),
        *("patches/vllm.py", "pyproject.toml", "constraints.txt", "Makefile", ".ci/run", "unheard/of.md"),
        *("tests/conftest.py", "tests/support/models.py", "tests/backends/selection.py"),
        *("tests/backends/requirements/vllm.txt", "tests/backends/startup/sitecustomize.py"),
    ],
)
def test_shared_or_unknown_file_runs_every_suite(path):
    assert chosen("README.md", path) == EVERY


def test_prose_runs_none():
    assert chosen("README.md", "docs/reference/api.md", "docs/app.png") == set()


@pytest.mark.parametrize("path", [f"{NATIVE}scheduler.py", "swiftlite/server/app.py", "swiftlite/__init__.py"])
def test_native_engine_and_swiftlite_run_no_vendor(path):
    own = {"ray-conformance", "gpu-rehearsal"} if path.startswith(NATIVE) else {"app", "ms-swift", "remote", "cli"}
    assert chosen(path) >= {"server", "remote-conformance", "distributed", *own}
    assert not chosen(path) & OF_VENDORS


def test_vendors_backend_runs_that_vendor_alone():
    assert chosen("infer_engines/backends/sglang/backend.py") & OF_VENDORS == {"sglang", "sglang-conformance"}
    on_vllm = {name for name in EVERY if name.startswith(("vllm", "ascend"))}
    assert chosen("infer_engines/backends/vllm/deleted.py") & OF_VENDORS == on_vllm


def test_vendors_suite_runs_for_the_source_that_its_tests_import():
    assert chosen("swiftlite/compat/engine.py") >= {"vllm-integrations", "lmdeploy", "sglang", "ascend"}
    assert chosen("examples/grpo.py") & OF_VENDORS == {"vllm-integrations"}
    assert chosen("swiftlite/rollout/batches.py") & OF_VENDORS == {"vllm-integrations"}  # by a module that it starts


def test_test_file_runs_the_suites_that_run_or_import_it():
    assert chosen("tests/backends/server/test_client.py") == {"server"}
    assert chosen("tests/cli/test_flags.py") & OF_VENDORS == set()
    assert chosen("tests/conformance/test_sleep.py") >= {"vllm-as-on-gpu", "xllm", "remote-conformance", "third-party"}
    assert "vllm-in-worker" not in chosen("tests/conformance/test_sleep.py")


def test_helper_of_tests_runs_the_suites_that_use_its_folder():
    assert chosen("tests/backends/xllm/stand_in/xllm_export.py") == {"xllm"}
    assert chosen("tests/backends/vllm/cpu_kernels.py") >= {"vllm", "ascend", "vllm-current-device"}
    assert chosen("tests/backends/distributed/conftest.py") >= {"distributed", "remote", "vllm-integrations"}


def test_every_path_that_a_suite_covers_exists():
    assert [path for suite in SUITES for path in suite.covers if not (ROOT / path).exists()] == []


def test_no_other_part_of_the_engine_imports_an_unshared_backend():
    graph = grimp.build_graph("infer_engines", "patches", cache_dir=None)
    for backend in (path.rstrip("/").replace("/", ".") for path in UNSHARED if path.startswith("infer_engines")):
        importers = graph.find_downstream_modules(backend, as_package=True)
        assert importers == set(), f"the suites of {backend} are not the only ones that a change to it can break"


class Checkout:
    def __init__(self, folder):
        self.folder = folder

    def git(self, *arguments):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output([*command, *arguments], cwd=self.folder, text=True).strip()

    def commit(self, name):
        (self.folder / name).write_text(name)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", name)
        return self.git("rev-parse", "HEAD")

    def change(self):
        return selection.changed_files(self.folder)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "PASSED", tmp_path / "passed")
    monkeypatch.delenv("SWIFTLITE_CI_BASE", raising=False)
    (checkout := Checkout(tmp_path / "checkout")).folder.mkdir()
    checkout.git("init", "--quiet", "--initial-branch=main")
    return checkout


def test_there_is_no_base_outside_git_without_a_remote_or_in_a_fresh_clone(checkout, tmp_path):
    checkout.commit("a")
    checkout.commit("b")
    checkout.git("clone", "--quiet", ".", tmp_path / "clone")
    assert [selection.changed_files(tmp_path / name) for name in (".", "checkout", "clone")] == [None] * 3


def test_branch_is_judged_by_all_that_differs_from_where_it_left_main(checkout):
    base = checkout.commit("a")
    checkout.git("update-ref", "refs/remotes/origin/main", checkout.commit("later on main"))
    checkout.git("checkout", "--quiet", "--detach", base)
    checkout.commit("b")
    checkout.git("mv", "a", "moved")
    checkout.commit("c")
    (checkout.folder / "untracked").touch()
    assert checkout.change() == (base, ["a", "b", "c", "moved", "untracked"])


def test_nearest_earlier_commit_that_passed_is_the_base(checkout):
    checkout.git("update-ref", "refs/remotes/origin/main", checkout.commit("a"))
    passed = checkout.commit("b")
    selection.record_pass(checkout.folder)
    checkout.commit("c")
    checkout.commit("d")
    assert checkout.change() == (passed, ["c", "d"])
    selection.record_pass(checkout.folder)
    assert checkout.change() == (passed, ["c", "d"])  # so a second run tests as much as the first


def test_pass_with_uncommitted_changes_is_not_recorded(checkout):
    checkout.commit("a")
    (checkout.folder / "a").write_text("mended")
    selection.record_pass(checkout.folder)
    checkout.commit("b")
    assert checkout.change() is None


def test_given_base_wins_and_a_wrong_one_is_no_base(checkout, monkeypatch):
    base = checkout.commit("a")
    checkout.git("update-ref", "refs/remotes/origin/main", checkout.commit("b"))
    checkout.commit("c")
    monkeypatch.setenv("SWIFTLITE_CI_BASE", "HEAD~2")
    assert checkout.change() == (base, ["b", "c"])
    monkeypatch.setenv("SWIFTLITE_CI_BASE", "no-such-commit")
    assert checkout.change() is None

"""The latest LMDeploy as it comes, on a machine with no GPU."""

import subprocess
import sys

import pytest

from infer_engines import patching
from infer_engines.backends.lmdeploy import loading
from infer_engines.backends.lmdeploy.support import RELEASES
from infer_engines.logs import Notices
from infer_engines.patching import patches
from swiftlite import BackendUnavailableError, UnsupportedError, load_engine
from tests.backends.lmdeploy import no_gpu, releases


def test_turbomind_that_cannot_be_imported_is_not_replaced_by_the_other_engine(saved, monkeypatch):
    """The real wheel's native module needs CUDA's libraries."""
    no_gpu.show_devices(1, monkeypatch.setattr)
    with pytest.raises(BackendUnavailableError, match=r"importing lmdeploy failed.*pip install 'lmdeploy"):
        load_engine(saved, "lmdeploy", engine="turbomind", dtype="float16")
    assert loading.probe() == "pytorch on cuda: streaming, abort, seeds, score, weight updates, sleep"


def test_without_an_accelerator(saved):
    with pytest.raises(UnsupportedError, match=r"lmdeploy.*accelerator.*device=cpu"):
        load_engine(saved, "lmdeploy", device="cpu")
    with pytest.raises(BackendUnavailableError, match="accelerator"):
        loading.probe()


def test_newer_release_is_warned_of_once_and_keeps_its_patches(monkeypatch, caplog):
    monkeypatch.setattr(patching, "_NOTICES", Notices())
    needed = []
    for version, warnings in [(releases.ALL[-1], 0), ("0.19.0", 1)]:
        monkeypatch.setattr(patches.patch, "installed_version", lambda package, version=version: version)
        assert RELEASES.require() == RELEASES.require() == version
        assert caplog.text.count("tested with lmdeploy<0.19") == warnings
        needed.append([patch for patch in patches.lmdeploy.PATCHES if patches.patch.in_range(version, patch.versions)])
    assert needed[0] == needed[1]


def test_other_patches_go_on_where_turbomind_cannot_be_imported():
    with patches.applied("lmdeploy"):
        states = {patch.name: patch.state for patch in patches.status()}
    assert (states["lmdeploy-scoring"], states["turbomind-rebuilds"]) == ("applied", "not needed")


def test_float32_is_refused_and_not_rounded(saved, monkeypatch):
    no_gpu.show_devices(1, monkeypatch.setattr)
    with pytest.raises(UnsupportedError, match=r"lmdeploy.*dtype=float32"):
        load_engine(saved, "lmdeploy")


def test_lmdeploy_is_imported_late_and_leaves_logging_alone():
    script = """
import logging, sys
logging.basicConfig(level=logging.INFO)
from infer_engines.backends.lmdeploy import loading
assert "lmdeploy" not in sys.modules
loading._import("pytorch")
assert [handler.level for handler in logging.root.handlers] == [logging.NOTSET]
assert not logging.getLogger("lmdeploy").isEnabledFor(logging.INFO)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

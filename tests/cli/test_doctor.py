"""`swiftlite doctor`, and a backend that is not there. This environment has neither vLLM nor LMDeploy."""

import contextlib
import importlib.metadata
import inspect
import io
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import patches
from infer_engines import patching, registry
from infer_engines.logs import Notices
from swiftlite import BackendUnavailableError, load_engine
from swiftlite.cli import doctor


def report():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert doctor.run([]) == 0
    return " ".join(printed.getvalue().split())


def pretend_installed(monkeypatch, package, version):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version if name == package else real(name))


def test_names_every_device_and_backend():
    text = report()
    assert f"torch {importlib.metadata.version('torch')}" in text
    assert "Devices cpu " in text
    assert f"native swiftlite {importlib.metadata.version('swiftlite')}: streaming, abort" in text
    assert "CPU kernels: built" in text
    for backend in ("vllm", "lmdeploy", "sglang"):
        assert f"{backend} is not installed. Install it with `pip install '{backend}" in text


def test_patches_of_absent_libraries_are_one_line(capsys, monkeypatch):
    pretend_installed(monkeypatch, "trl", None)
    doctor.run([])
    [line] = capsys.readouterr().out.partition("\nPatches.")[2].splitlines()[1:]
    libraries = ", ".join(sorted({status.package for status in patches.status()}))
    assert line == f"  {len(patches.status())} for libraries that are not installed: {libraries}"


def test_each_patch_of_an_installed_library_has_its_state_and_reason(monkeypatch):
    pretend_installed(monkeypatch, "trl", None)
    pretend_installed(monkeypatch, "lmdeploy", "0.1")
    text = report()
    own = [status for status in patches.status() if status.package == "lmdeploy"]
    assert own
    for status in own:
        assert (
            f"{status.name}: not needed Here: lmdeploy 0.1 is outside {status.versions}. Why: {status.reason}." in text
        )
    summary = text.partition(f" {len(patches.status()) - len(own)} for libraries that are not installed: ")[2]
    assert ("vllm" in summary, "lmdeploy" in summary) == (True, False)


def test_says_where_replicas_would_run(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert f"ray {importlib.metadata.version('ray')}: on the cluster at 127.0.0.1:6379" in report()
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "replicas need Ray: install it with `pip install 'swiftlite[ray]'`" in report()


def test_lists_each_accelerator(monkeypatch):
    fake_npus = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 2,
        get_device_properties=lambda index: types.SimpleNamespace(name="Ascend910B", total_memory=64 << 30),
    )
    monkeypatch.setattr(torch, "npu", fake_npus, raising=False)
    assert "npu:0 Ascend910B, 64 GiB npu:1 Ascend910B, 64 GiB" in report()


def test_shows_a_release_that_needs_a_patch_and_cannot_be_imported(monkeypatch):
    pretend_installed(monkeypatch, "vllm", "0.7.3+cu121")
    text = report()
    assert "vllm-parallel-samples: needed Here: vllm 0.7.3+cu121 is in" in text
    assert "No module named 'vllm'" in text


def test_broken_plugin_does_not_hide_the_rest(monkeypatch):
    broken = importlib.metadata.EntryPoint("broken", "json:no_such_function", registry.ENTRY_POINT_GROUP)
    found = importlib.metadata.EntryPoints([broken, *registry.entry_points(group=registry.ENTRY_POINT_GROUP)])
    monkeypatch.setattr(registry, "entry_points", lambda group: found)
    text = report()
    assert "broken it failed with AttributeError" in text
    assert "native swiftlite" in text


@pytest.mark.parametrize("backend", ["vllm", "lmdeploy", "sglang"])
@pytest.mark.parametrize(("version", "cause"), [(None, "not installed"), ("0.1", "not on 0.1"), ("new", "not on new")])
def test_unusable_backend_names_the_install_command(checkpoint, monkeypatch, backend, version, cause):
    if version:
        pretend_installed(monkeypatch, backend, version)
    with pytest.raises(BackendUnavailableError, match=f"{cause}.*pip install '{backend}"):
        load_engine(checkpoint, backend)


def test_says_what_an_installed_engine_asks_for_and_does_not_get(tmp_path, monkeypatch):
    (folder := tmp_path / "lmdeploy-0.18.0.dist-info").mkdir()
    needs = ["peft<=0.14.0", "torch>=2", "transformers<1; extra == 'lite'", "fire"]
    lines = ["Name: lmdeploy", "Version: 0.18.0", *(f"Requires-Dist: {each}" for each in needs)]
    (folder / "METADATA").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    text = report().partition("What cannot share an environment")[2].partition("ms-swift")[0]
    assert text.partition("Here, ")[2] == (
        f"lmdeploy 0.18.0 asks for peft<=0.14.0, and {importlib.metadata.version('peft')} is installed "
    )


@pytest.mark.parametrize("backend", ["vllm", "lmdeploy", "sglang"])
def test_extra_offers_only_tested_releases_and_a_newer_one_is_warned_of_once(monkeypatch, caplog, backend):
    releases = inspect.getmodule(registry.find_backend(backend)).RELEASES
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
    [extra] = map(Requirement, project["optional-dependencies"][backend])
    monkeypatch.setattr(patching, "_NOTICES", Notices())
    numbers = ["0.7.3", "1.0.1", *(f"{major}.{minor}.1" for major in (0, 1) for minor in range(8, 40))]
    for number in numbers:
        caplog.clear()
        with monkeypatch.context() as patch:
            pretend_installed(patch, backend, number)
            is_taken = any(map(releases.is_in, releases.ranges)) and releases.require() == releases.require()
        assert (number in extra.specifier) == (is_taken and not caplog.records), number
    assert is_taken
    assert [f"tested with {backend}<" in record.message for record in caplog.records] == [True]

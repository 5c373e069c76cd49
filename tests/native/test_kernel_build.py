"""The build of the C kernels, its cache, and what happens without them."""

import logging
import os
import shutil

import pytest
import torch

from infer_engines.backends.native.cpu import build
from infer_engines.backends.native.startup import kernel_selection
from swiftlite import UnsupportedError
from tests.support import models, oracle
from tests.support.engines import probe


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(kernel_selection, "_reported", set())
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """A list of them. The source is one small function, and each load is as in a new process."""
    (tmp_path / "answer.c").write_text("int answer(void) { return 0x1234abcd; }")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(build, "_load", build._load.__wrapped__)
    calls, compile_library = [], build.compile_library
    monkeypatch.setattr(build, "compile_library", lambda *given: calls.append(given) or compile_library(*given))
    return calls


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-cc", "no C compiler"), ("false", "does not build")])
def test_without_a_compiler_the_user_is_told_once(load, monkeypatch, warnings, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    load(model := models.small(), kernels=False)
    assert not warnings()
    oracle.assert_matches(model, probe(load(model)))
    load(model)
    [warning] = warnings()
    assert reason in warning
    assert "Install gcc or clang" in warning
    assert "Install gcc or clang" in kernel_selection.describe_kernels()
    with pytest.raises(UnsupportedError, match=f"kernels=True.*{reason}.*Install gcc or clang"):
        load(model, kernels=True)


def test_dtype_without_kernels(load, warnings):
    load(models.small().half())
    [warning] = warnings()
    assert "dtype='bfloat16'" in warning


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["cut short", "empty", "one bit"],
)
def test_damaged_library_is_built_again(builds, tmp_path, damage):
    build.load_library(torch.float32)
    [library] = (tmp_path / "swiftlite").iterdir()
    data = library.read_bytes()
    library.unlink()  # this process has mapped it
    library.write_bytes(damage(data))
    for _ in range(2):
        assert build.load_library(torch.float32).answer() == 0x1234ABCD
        assert len(builds) == 2
    assert len([*library.parent.iterdir()]) == 1


def test_without_a_cache_folder(builds, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert build.load_library(torch.float32).answer() == 0x1234ABCD


@pytest.mark.parametrize(
    ("installed", "chosen"), [({"gcc", "clang"}, "gcc"), ({"clang", "cc"}, "clang"), ({"cc"}, "cc")]
)
def test_choice_of_compiler(monkeypatch, installed, chosen):
    monkeypatch.setenv("CC", " ")
    monkeypatch.setattr(shutil, "which", installed.__contains__)
    monkeypatch.setattr(build, "_load", lambda compiler, flags: compiler)
    assert build.load_library(torch.float32) == (chosen,)

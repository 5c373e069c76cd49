"""The package as a program meets it: importing, choosing a backend, progress, and exit."""

import sys
from importlib.metadata import EntryPoint, EntryPoints

import pytest

from infer_engines import registry
from infer_engines.engine import progress
from swiftlite import BackendUnavailableError, load_engine
from tests.support.engines import PATIENCE, request, rollout
from tests.support.programs import exit_with_an_engine_at_work, python


def test_importing_loads_nothing_heavy():
    code = """
import sys, swiftlite.cli.doctor, swiftlite.cli.eval, swiftlite.cli.infer
swiftlite.RequestConfig(), swiftlite.evaluate
print({"torch", "transformers", "numpy", "pyarrow", "jinja2", "huggingface_hub", "rich"} & {*sys.modules})
"""
    assert python(code).stdout == "set()\n"


def test_program_exits_cleanly_with_an_engine_still_at_work(checkpoint):
    finished = exit_with_an_engine_at_work(checkpoint, "transformers")
    assert finished.returncode == 0
    assert "Traceback" not in finished.stderr


def test_unknown_backend(checkpoint):
    with pytest.raises(BackendUnavailableError, match="no backend 'natve': did you mean 'native'"):
        load_engine(checkpoint, "natve")


def test_backend_whose_package_is_missing(checkpoint, monkeypatch):
    plugin = EntryPoint("plugin", "not_installed_anywhere:load", registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda group: EntryPoints([plugin]))
    with pytest.raises(BackendUnavailableError, match=r"plugin.*not_installed_anywhere"):
        load_engine(checkpoint, "plugin")


@pytest.mark.parametrize(
    ("use_tqdm", "terminal", "long", "shown"),
    [
        (True, False, False, True),
        (False, True, True, False),
        (None, True, True, True),
        (None, True, False, False),
        (None, False, True, False),
    ],
)
def test_progress_bar(load, reference, capsys, monkeypatch, use_tqdm, terminal, long, shown):
    engine = load(reference)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0 if long else 10 * PATIENCE)
    engine.infer([request()] * 3, rollout(), use_tqdm=use_tqdm)
    printed = capsys.readouterr().err
    assert ("3/3" in printed and "tokens/s" in printed) if shown else not printed

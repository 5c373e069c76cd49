import importlib
from pathlib import Path

import pytest


def benchmark(name):
    """A module of `benchmarks/`. They are scripts, which import each other by bare names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).resolve().parents[2] / "benchmarks")
        return importlib.import_module(name)

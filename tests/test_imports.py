"""What import-linter's contracts cannot say of the import graph."""

import graphlib
import tomllib
from pathlib import Path

import grimp
import pytest

from tests.support.programs import python

LINTER = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["tool"]["importlinter"]
[LAYERS] = [contract for contract in LINTER["contracts"] if contract.get("containers") == ["infer_engines"]]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph(*LINTER["root_packages"], cache_dir=None)


def test_no_module_is_in_a_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    [(importer, imported)] = [allowed.split(" -> ") for allowed in LAYERS["ignored_imports"]]
    imports[importer].remove(imported)
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules  # which raises at a cycle


def test_every_part_of_the_engine_has_a_layer(graph):
    layered = {f"infer_engines.{name}" for layer in LAYERS["layers"] for name in layer.split(" | ")}
    parts = graph.find_children("infer_engines") | graph.find_children("infer_engines.backends")
    assert parts - {"infer_engines.backends"} == layered


def test_protocol_and_scheduler_hold_no_tensors():
    modules = "protocol", "requests", "responses", "backends.native.scheduler", "backends.native.blocks"
    imports = ", ".join(f"infer_engines.{module}" for module in modules)
    assert python(f"import sys, {imports}; print('torch' in sys.modules)").stdout == "False\n"

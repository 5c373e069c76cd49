"""The docs' table of oldest versions says what the suites run, and the package's bounds are among those versions."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from infer_engines.backends.native.startup.self_test import OLDEST_TRANSFORMERS
from infer_engines.registry import backend_names
from tests.backends.environments import ROOT
from tests.backends.lmdeploy import releases
from tests.backends.oldest.suites import TORCH, OnOldestTorch
from tests.backends.suite import all_suites

SUITES = {suite.name: suite for suite in all_suites()}
# These two take LMDeploy from its wheels. The one release before 0.7.1 is there to test a patch's range.
LMDEPLOY = {"turbomind": releases.BEFORE_UPDATE_PARAMS[1], "lmdeploy-0.14": releases.WITH_PYTORCH_ENGINE[0]}


def read_table():
    text = (ROOT / "docs/reference/backends.md").read_text().partition("## The oldest versions")[2]
    for backend, library, *versions, suite in re.findall(r"^\| `(\w+)`.*?\|(.*?)\|" + r" (\S+) \|" * 4, text, re.M):
        stated = dict(zip(("torch", "transformers", "peft"), versions, strict=True))
        yield backend, suite.strip("`"), stated | dict([library.split()] if library.strip() else [])


ROWS = [*read_table()]


def pins_of(suite):
    environment = SUITES[suite].environment
    layers = filter(None, [isinstance(environment, OnOldestTorch) and TORCH, environment])
    files = [ROOT / "constraints.txt", *(ROOT / f"tests/backends/requirements/{each.name}.txt" for each in layers)]
    pins = dict(pin for file in files for pin in re.findall(r"^([\w-]+)==(\S+)$", file.read_text(), re.M))
    return pins | {"lmdeploy": LMDEPLOY.get(suite)}


def oldest(package, backend=None):
    return min(Version(stated[package]) for name, _, stated in ROWS if package in stated and backend in (None, name))


def test_every_backend_has_a_row():
    assert {backend for backend, *_ in ROWS} == set(backend_names())


@pytest.mark.parametrize(("suite", "stated"), [row[1:] for row in ROWS], ids=[row[1] for row in ROWS])
def test_row_has_the_versions_of_its_suite(suite, stated):
    assert stated == {package: pins_of(suite).get(package) for package in stated}


@pytest.mark.parametrize("package", ["torch", "transformers", "peft", "vllm", "sglang", "lmdeploy"])
def test_lower_bound_is_the_oldest_that_runs(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, [*project["dependencies"], *project["optional-dependencies"].get(package, ())])
    [bounds] = [requirement.specifier for requirement in requirements if requirement.name == package]
    assert [Version(bound.version) for bound in bounds if bound.operator == ">="] == [oldest(package)]


def test_native_backend_falls_back_below_the_oldest_that_runs():
    assert Version(OLDEST_TRANSFORMERS) == oldest("transformers", "native")

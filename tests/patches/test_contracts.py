"""The checks against published wheels are worth only as much as their reader."""

import pytest

from tests.backends.contracts import Source

FILES = {
    "__init__.py": """
from typing import TYPE_CHECKING
from . import engine
if TYPE_CHECKING:
    from .engine import Engine as Front
from library.options import *
Alias = Front
""",
    "options.py": """
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

@dataclass
class Common:
    model: str
    registry: ClassVar[dict] = {}

@dataclass
class Options(Common):
    _: KW_ONLY
    seed: int = 0

class Base:
    def __init__(self, options, *, quiet=False):
        self.queue, self.done = [], []

    @staticmethod
    def plan(steps): ...
""",
    "engine.py": """
from . import options

class Engine(options.Base[int]):
    async def add(self, request_id, prompt=None, **others): ...

    borrowed = staticmethod(options.Base.plan)
""",
}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "library").mkdir()
    for name, text in FILES.items():
        (tmp_path / "library" / name).write_text(text)
    return Source(tmp_path)


def test_it_follows_imports_aliases_and_bases(source):
    assert source.find("library:Alias.add").is_async
    assert source.find("library:Front.done").module == "library.options"
    assert source.find("library:engine.Engine.plan").decorators == ["staticmethod"]
    assert source.find("library:Options.model").text == "model: str"


@pytest.mark.parametrize("symbol", ["library:Gone", "library:Front.gone", "library.gone:Engine", "library:Gone.add"])
def test_it_fails_on_a_missing_symbol(source, symbol):
    assert not source.has(symbol)
    with pytest.raises(AssertionError, match="is not in"):
        source.find(symbol)


def test_parameters_are_those_that_a_caller_sees(source):
    assert source.parameters("library:Front") == ["options", "quiet"]
    assert source.parameters("library:Front.add") == ["request_id", "prompt"]
    assert source.parameters("library:Front.plan") == ["steps"]
    assert source.parameters("library:Front.borrowed") == ["steps"]
    assert source.parameters("library:Options") == ["model", "seed"]
    source.assert_binds("library:Front.add", 1, ["prompt"])
    source.assert_binds("library:Options", 0, ["model"])
    source.assert_binds("library:Options", 0, ["seed"], partial=True)


@pytest.mark.parametrize(
    ("symbol", "positional", "keywords", "complaint"),
    [
        ("library:Front.add", 1, ["promt"], "no parameter promt"),
        ("library:Front.add", 0, ["prompt"], "missing a required argument"),
        ("library:Front.add", 1, ["request_id"], "multiple values"),
        ("library:Front", 2, [], "too many positional"),
        ("library:Options", 0, ["seed"], "missing a required argument"),
    ],
)
def test_it_fails_on_a_call_that_would_not_bind(source, symbol, positional, keywords, complaint):
    with pytest.raises(AssertionError, match=complaint):
        source.assert_binds(symbol, positional, keywords)

import io
import sys
from dataclasses import dataclass

import pytest

from swiftlite.cli import engines, main
from tests.support.files import SUMS, write


@dataclass
class Outcome:
    status: int | str  # the message, for an error
    out: str
    err: str


@pytest.fixture
def swift(tmp_path, monkeypatch, capfd):
    """Runs the program in this process, in a folder that has `sums.jsonl`."""
    monkeypatch.chdir(tmp_path)
    write("sums.jsonl", SUMS)

    def swift(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["swift", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        with pytest.raises(SystemExit) as exited:
            main()
        return Outcome(exited.value.code, *capfd.readouterr())

    return swift


@pytest.fixture
def infer(swift, checkpoint):
    def infer(*flags, model=checkpoint, dataset="sums.jsonl", path="out.jsonl"):
        named = {"--model": model, "--val_dataset": dataset, "--result_path": path, "--max-new-tokens": 3}
        return swift("infer", *(word for pair in named.items() if pair[1] for word in pair), *flags)

    return infer


@pytest.fixture
def loads(monkeypatch):
    """The options of each engine that the program has loaded."""
    loads, load_engine = [], engines.load_engine

    def spy(model, **options):
        loads.append(options)
        return load_engine(model, **options)

    monkeypatch.setattr(engines, "load_engine", spy)
    return loads

"""What commands print. Answers and scores go to stdout, and everything else to stderr."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TextIO

from swiftlite.evaluation.aggregation import COUNTS, Evaluation, Score

Column = Mapping[str, Score | int]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def own_stdout() -> Iterator[TextIO]:
    """The real stdout. Meanwhile what libraries and their processes print there, as vLLM does, goes to stderr."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with (
            open(real, "w", buffering=1, encoding=sys.stdout.encoding, errors="replace", closefd=False) as stdout,
            contextlib.redirect_stdout(sys.stderr),
        ):
            yield stdout
    finally:
        os.dup2(real, 1)
        os.close(real)


def column_of(evaluation: Evaluation) -> Column:
    counts = {name: getattr(evaluation, name) for name in COUNTS if name != "skipped" or evaluation.skipped}
    return evaluation.scores | counts


def print_table(columns: Mapping[str, Column], stdout: TextIO, title: str = "mean") -> None:
    from rich import box, console, table

    headers = [table.Column(name, overflow="fold") for name in (f"{title} [95% interval]", *columns)]
    grid = table.Table(*headers, box=box.MARKDOWN, show_edge=False)
    names = dict.fromkeys(name for column in columns.values() for name in column)
    if not any(column.get("timed_out") for column in columns.values()):
        names.pop("timed_out", None)  # most metrics have no time limit
    for name in sorted(names, key=COUNTS.__contains__):
        grid.add_row(COUNTS.get(name, name), *(_text(column.get(name)) for column in columns.values()))
    console.Console(file=stdout, width=None if stdout.isatty() else 10_000, markup=False, emoji=False).print(grid)


def _text(cell: Score | int | None) -> str:
    if not isinstance(cell, Score):
        return "" if cell is None else str(cell)
    return f"{cell.value:.3f}" + ("" if math.isnan(cell.low) else f" [{cell.low:.3f}, {cell.high:.3f}]")

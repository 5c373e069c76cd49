"""Scores as a table, with a column for each checkpoint or result file."""

import math
from collections.abc import Mapping
from typing import TextIO

from swiftlite.evaluation.aggregation import COUNTS, Evaluation
from swiftlite.evaluation.scores import Score

Column = Mapping[str, Score | int]


def column_of(evaluation: Evaluation) -> Column:
    return evaluation.scores | {name: getattr(evaluation, name) for name in COUNTS}


def print_table(columns: Mapping[str, Column], stdout: TextIO) -> None:
    from rich import box, console, table

    headers = [table.Column(name, overflow="fold") for name in ("mean [95% interval]", *columns)]
    grid = table.Table(*headers, box=box.MARKDOWN, show_edge=False)
    names = dict.fromkeys(name for column in columns.values() for name in column)
    for name in sorted(names, key=COUNTS.__contains__):
        grid.add_row(COUNTS.get(name, name), *(_text(column.get(name)) for column in columns.values()))
    console.Console(file=stdout, width=None if stdout.isatty() else 10_000, markup=False, emoji=False).print(grid)


def _text(cell: Score | int | None) -> str:
    if not isinstance(cell, Score):
        return "" if cell is None else str(cell)
    return f"{cell.value:.3f}" + ("" if math.isnan(cell.low) else f" [{cell.low:.3f}, {cell.high:.3f}]")

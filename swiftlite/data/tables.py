"""CSV, TSV and `.txt` files as spreadsheets save them. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from infer_engines.errors import InvalidRequestError
from swiftlite.data.columns import Columns
from swiftlite.data.headers import HEAD_LINES, Head, Line, named_row
from swiftlite.data.reading import Reading
from swiftlite.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Reader, Row
from swiftlite.data.text import lines_of, open_rows

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a spreadsheet leaves the commas of a single column unquoted
_HEAD_LINE_CHARACTERS = 2**16


def open_table(path: Path, columns: Columns, reading: Reading) -> Reader:
    """The header settles the separator."""
    header = Head(str(path), _first_lines(path, reading), columns).header(strict=reading.strict)
    return partial(_table_rows, path, reading, header)


def open_txt(path: Path, columns: Columns, reading: Reading) -> Reader:
    """A prompt on each line, unless it is a table, as Excel's tab-delimited text is."""
    if not reading.strict:
        return partial(_prompts, path, reading)
    head = Head(str(path), splits := _first_lines(path, reading), columns)
    for line in (line for line in head.candidates if len(line.cells) > 1):
        is_prose = line.spaced and (line.number > 1 or sum(map(columns.is_known, line.names)) < 2)
        if line.separator == "\t" or (head.has_table_under_it(line) and not is_prose):
            return partial(_table_rows, path, reading, head.header(strict=True))
    lines = [line for line in splits["\t"] if line.filled]
    if lines and lines[0] in head.candidates:
        raise InvalidRequestError(
            f"{path} starts with {lines[0].names[0]!r}, which may be a header or a prompt: "
            "name the file .tsv if it is a header, or move that line down"
        )
    has_cells = [len(line.cells) > 1 and bool(line.names[0] or line.filled > 1) for line in lines]  # not just indented
    if any(line.filled > 1 for line in lines) and sum(has_cells) > len(lines) / 2:
        raise InvalidRequestError(
            f"{path} has columns between tabs, and no header that names a prompt column, such as query: add one, or "
            "name yours with --columns. If the tabs belong to the prompts, save them as JSON Lines"
        )
    return partial(_prompts, path, reading)


def _prompts(path: Path, reading: Reading) -> Iterator[Row]:
    with open_rows(path, reading.encoding) as file:
        for number, line in enumerate(lines_of(file), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                yield Row(f"line {number}", problem=TOO_LONG)
            elif line.strip():
                yield Row(f"line {number}", {"query": line.removesuffix("\n")})


def _first_lines(path: Path, reading: Reading) -> dict[str, list[Line]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_rows(path, reading.encoding) as file:
        texts = [text[:_HEAD_LINE_CHARACTERS] for text in itertools.islice(lines_of(file), HEAD_LINES)]

    def split(separator: str) -> Iterator[Line]:
        reader, number = csv.reader(texts, delimiter=separator, skipinitialspace=True), 1
        for cells in reader:
            yield Line(number, cells, separator, spaced=texts[number - 1].count(f"{separator} ") >= len(cells) - 1 > 0)
            number = reader.line_num + 1

    return {separator: list(split(separator)) for separator in _SEPARATORS}


def _table_rows(path: Path, reading: Reading, header: Line) -> Iterator[Row]:
    separator = header.separator if len(header.cells) > 1 else _NO_SEPARATOR
    with open_rows(path, reading.encoding) as file:
        lines = itertools.islice(lines_of(file), header.number - 1, None)
        next(csv.reader(lines, delimiter=header.separator, skipinitialspace=True))
        above = header.number + "".join(header.cells).count("\n")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=header.spaced, strict=True)
        while True:
            first = above + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                problem = TOO_LONG if "limit" in str(error) else "a quote in it is not closed, or not doubled"
                if above + reader.line_num > first:  # it has swallowed lines that may be rows
                    raise InvalidRequestError(f"{path}, line {first}: {problem}") from None
                yield Row(f"line {first}", problem=problem)
                continue
            if cells is None:
                return
            if separator == "\t" and _has_swallowed_rows(cells, len(header.cells)):
                raise InvalidRequestError(f"{path}, line {first}: a quote in it runs over whole rows")
            if row := named_row(header, f"line {first}", cells, strict=reading.strict):
                yield row


def _has_swallowed_rows(cells: list[str], width: int) -> bool:
    """TSV is often written with no quoting, and then two stray quotes make one cell of all between them."""
    tabs = [line.count("\t") for line in "\t".join(cells).split("\n")]
    return len(tabs) > 1 and set(tabs) == {width - 1}

"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from infer_engines.errors import InvalidRequestError
from swiftlite.data.columns import PROMPT_NAMES, Columns
from swiftlite.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Row
from swiftlite.data.text import lines_of, open_text, problem_with

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a spreadsheet leaves the commas of a single column unquoted
_HEADER_LINES = 30  # the header is among the first so many
_HEADER_CHARACTERS = 2**16
_CODE_FENCE = ["```"]  # it ends a table that was copied from a chat
_NOT_ROWS = ("```", "sep=", "# ")


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    separator: str
    spaced: bool  # a space follows each separator


class Table:
    """The header is the first line that names a prompt column and is no title. It also settles the separator."""

    def __init__(self, path: Path, columns: Columns, *, strict: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        self._path = path
        self._header = _find_header(path, columns)
        for name, count in Counter(filter(None, self._header.names)).items():
            if count > 1:
                raise InvalidRequestError(f"{path}, line {self._header.line}: two columns are called {name!r}")
        if strict and (line := self._row_above_header()):
            raise InvalidRequestError(
                f"{path}, line {line} may be a row, and the header is on line {self._header.line}: "
                "move the header to the top, or put a blank line under the title"
            )

    def rows(self) -> Iterator[Row]:
        header = self._header
        with open_text(self._path) as file:
            lines = itertools.islice(lines_of(file), header.line, None)
            reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
            while True:
                first = header.line + reader.line_num + 1
                try:
                    cells = next(reader, None)
                except csv.Error as error:
                    problem = TOO_LONG if "limit" in str(error) else "a quote in it is not closed, or not doubled"
                    if header.line + reader.line_num > first:  # it has swallowed lines that may be rows
                        raise InvalidRequestError(f"{self._path}, line {first}: {problem}") from None
                    yield Row(f"line {first}", problem=problem)
                    continue
                if cells is None:
                    return
                if self._has_swallowed_rows(cells):
                    raise InvalidRequestError(f"{self._path}, line {first}: a quote in it runs over whole rows")
                texts = [cell.strip() for cell in cells]
                if any(texts) and texts not in (header.names, _CODE_FENCE):
                    yield self._row(f"line {first}", cells)

    def _row_above_header(self) -> int | None:
        """A title has fewer cells than a row, or a blank line under it. Sorting a sheet can put rows up there."""
        header, found = self._header, None
        width = max(index for index, name in enumerate(header.names, 1) if name)
        with open_text(self._path) as file:
            lines = (line[:_HEADER_CHARACTERS] for line in itertools.islice(lines_of(file), header.line - 1))
            for cells in (reader := csv.reader(lines, delimiter=header.separator)):
                if not (filled := [cell for cell in cells if cell.strip()]):
                    found = None
                elif len(cells) >= width and len(filled) >= min(width, 2) and not cells[0].startswith(_NOT_ROWS):
                    found = found or reader.line_num
        return found

    def _has_swallowed_rows(self, cells: list[str]) -> bool:
        """TSV is often written with no quoting, and then two stray quotes make one cell of all between them."""
        if self._header.separator != "\t":
            return False
        tabs = [line.count("\t") for line in "\t".join(cells).split("\n")]
        return len(tabs) > 1 and set(tabs) == {len(self._header.names) - 1}

    def _row(self, place: str, cells: list[str]) -> Row:
        names = self._header.names
        if problem := problem_with(self._header.separator.join(cells) + "\n"):
            return Row(place, problem=problem)
        width = max(index for index, name in enumerate(names, 1) if name)
        if any(map(str.strip, cells[width:])):
            problem = f"it has more cells than the header's {width}: quote a cell that has {self._header.separator!r}"
            return Row(place, problem=problem)
        named = itertools.zip_longest(names[:width], cells[:width], fillvalue="")
        return Row(place, {name or f"column_{at}": cell for at, (name, cell) in enumerate(named, 1) if name or cell})


def _find_header(path: Path, columns: Columns) -> _Header:
    with open_text(path) as file:
        lines = [line[:_HEADER_CHARACTERS] for line in itertools.islice(lines_of(file), _HEADER_LINES)]
    candidates = [
        _as_header(number, line, separator) for number, line in enumerate(lines, 1) for separator in _SEPARATORS
    ]
    usable = [header for header in candidates if any(columns.name_of(name) in PROMPT_NAMES for name in header.names)]
    if not usable:
        first = next((line.strip() for line in lines if line.strip()), None)
        if first is None:
            raise InvalidRequestError(f"{path} has no rows")
        raise InvalidRequestError(
            f"{path} has no header that names a prompt column, such as query or messages: name yours with --columns. "
            f"It starts with {first[:80]!r}"
        )

    def counts(header: _Header) -> tuple[int, int]:
        return sum(map(columns.is_known, header.names)), sum(map(bool, header.names))

    best = max((header for header in usable if header.line == usable[0].line), key=counts)
    for later in usable:  # a title such as "Question" has fewer names than the header, and fewer that are known
        is_in_a_cell = "".join(lines[best.line : later.line - 1]).count('"') % 2 or lines[later.line - 1].count('"') % 2
        if not is_in_a_cell and all(map(operator.gt, counts(later), counts(best))):
            best = later
    return best


def _as_header(number: int, line: str, separator: str) -> _Header:
    names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    if len(names) == 1:
        return _Header(number, names, _NO_SEPARATOR, spaced=False)
    return _Header(number, names, separator, spaced=line.count(f"{separator} ") >= len(names) - 1)

"""Finds a table's header among its first lines, and names the cells of the rows under it."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from infer_engines.errors import InvalidRequestError
from infer_engines.logs import logger
from swiftlite.data.columns import Columns
from swiftlite.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Row

HEAD_LINES = 30  # the header is among the first so many

_NOT_TABLE = re.compile(r"```\w*|sep=.?")  # around a table that was copied from a chat, and Excel's hint


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]
    separator: str = ""  # a workbook has none
    spaced: bool = False  # a space follows each separator, as in prose

    @cached_property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @cached_property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @cached_property
    def width(self) -> int:
        return max((at for at, name in enumerate(self.names, 1) if name), default=0)


def named_row(header: Line, place: str, cells: list[str], *, strict: bool) -> Row | None:
    """None for a blank line, and for the header of a second file that was joined on."""
    texts, width = [cell.strip() for cell in cells], header.width
    if sum(map(len, cells)) + len(cells) > MAX_ROW_CHARACTERS:
        return Row(place, problem=TOO_LONG)
    is_header = texts == header.names and (width > 1 or not strict)  # a single word may be a row
    if not any(texts) or is_header or texts == ["```"]:
        return None
    if any(texts[width:]):
        advice = f"quote a cell that has {header.separator!r}" if header.separator else "name every column"
        return Row(place, problem=f"it has more cells than the header's {width}: {advice}")
    named = itertools.zip_longest(header.names[:width], cells[:width], fillvalue="")
    found = {name or f"column_{at}": cell for at, (name, cell) in enumerate(named, 1) if name or cell}
    return Row(place, found, is_all_text=True)


class Head:
    """A table's first lines, as each separator that it may have would split them."""

    def __init__(self, name: str, splits: dict[str, list[Line]], columns: Columns) -> None:
        self._name = name
        self._splits = splits
        self._columns = columns
        lines = sorted(itertools.chain(*splits.values()), key=lambda line: line.number)
        self._lines = [line for line in lines if line.filled]
        self.candidates = [line for line in self._lines if self._may_be_header(line)]

    def header(self, *, strict: bool) -> Line:
        """The first line that names a prompt column and is no title."""
        if not self._lines:
            raise InvalidRequestError(f"{self._name} has no rows")
        if not self.candidates:
            raise InvalidRequestError(
                f"{self._name} has no header that names a prompt column, such as query or messages: "
                f"name yours with --columns. It starts with {_start_of(self._lines[0])}"
            )
        first = (line for line in self.candidates if line.number == self.candidates[0].number)
        header = max(first, key=lambda line: (self._known(line), line.filled, len(line.cells)))
        for later in self.candidates:
            if self._is_title_of(header, later):
                if strict and len(header.cells) == 1:
                    raise InvalidRequestError(
                        f"{self._name} may have its header on line {header.number} or on line {later.number}: "
                        "delete the first if it is a title, or put the second in quotes if it is a row"
                    )
                header = later
        for name, count in Counter(filter(None, header.names)).items():
            if count > 1:
                raise InvalidRequestError(f"{self._name}, line {header.number}: two columns are called {name!r}")
        if strict:
            self._check_titles(header)
        return header

    def has_table_under_it(self, header: Line) -> bool:
        """Rows may leave off their last cells, but among sentences only the same number of them is evidence."""
        under = [line for line in self._splits[header.separator] if line.number > header.number and line.filled]
        fit = [len(line.cells) == len(header.cells) if line.spaced else len(line.cells) > 1 for line in under]
        return sum(fit) > len(fit) / 2

    def _may_be_header(self, line: Line) -> bool:
        if not any(map(self._columns.is_prompt, line.names)):
            return False
        # Further down, a sentence such as "Give a title, question, answer" has no table under it.
        return line.number == self._lines[0].number or len(line.cells) == 1 or self.has_table_under_it(line)

    def _is_title_of(self, title: Line, later: Line) -> bool:
        """A title such as "Question" has fewer known names than the header under it."""
        starts = {line.number for line in self._splits[title.separator]}  # other lines are inside a quoted cell
        if later.number <= title.number or later.number not in starts or self._known(later) <= self._known(title):
            return False
        if len(title.cells) > 1 and later.separator == title.separator:
            return later.filled > title.filled or (title.spaced and not later.spaced)
        return self.has_table_under_it(later) and (not later.spaced or self._is_set_apart(title, later))

    def _is_set_apart(self, title: Line, header: Line) -> bool:
        lines = self._splits[header.separator]
        return any(title.number < line.number < header.number and not line.filled for line in lines)

    def _check_titles(self, header: Line) -> None:
        """Sorting a sheet can put rows above its header."""
        above = [line for line in self._splits[header.separator] if line.number < header.number and line.filled]
        titles = [line for line in above if line.filled > 1 or not _NOT_TABLE.fullmatch(line.names[0])]
        for line in titles:
            if self._may_be_row(line, header):
                raise InvalidRequestError(
                    f"{self._name}, line {line.number} may be a row, and the header is on line {header.number}: "
                    "delete the line if it is a title, or move the header to the top"
                )
        if titles:
            logger.warning(
                f"{self._name} has its header on line {header.number}, and what is above it is left out as a title: "
                + ", ".join(map(_start_of, titles))
            )

    def _may_be_row(self, line: Line, header: Line) -> bool:
        """A row may leave off its last cells, so one cell in a prompt's column is enough."""
        columns = itertools.compress(header.names, line.names)
        return header.width == 1 or line.filled > 1 or any(map(self._columns.is_prompt, columns))

    def _known(self, line: Line) -> int:
        return sum(map(self._columns.is_known, line.names))


def _start_of(line: Line) -> str:
    return repr((line.separator or " ").join(line.cells[: line.width])[:80])

"""JSON Lines and JSON arrays, a row at a time. The content says which, since files are often misnamed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

from infer_engines.errors import InvalidRequestError
from swiftlite.data.columns import Columns
from swiftlite.data.json_layouts import rows_in
from swiftlite.data.reading import Reading
from swiftlite.data.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Row
from swiftlite.data.text import lines_of, open_rows

_MAX_OBJECT_CHARACTERS = 2**28  # of a file that is one object, which is held whole
_CHUNK = 2**16
_SPANS_LINES = re.compile(r"[\s\ufeff]*(\[|\{[ \t]*\n)")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # a fault this near the buffer's end may be only where the buffer was cut
_DECODER = json.JSONDecoder(strict=False)  # it takes a tab that was typed into a string


def read_json(path: Path, key: str | None, columns: Columns, reading: Reading) -> Iterator[Row]:
    """`key` chooses among the lists of a file that is one object."""
    with open_rows(path, reading.encoding) as file:
        whole = _Document(path, file).only_object()
    if whole and (rows := rows_in(str(path), whole, key, columns)) is not None:
        yield from (Row.of(f"row {index}", cells) for index, cells in enumerate(rows))
        return
    if key is not None:
        raise InvalidRequestError(f"{path} is not one object with lists of rows, so it has no subsets")
    with open_rows(path, reading.encoding) as file:
        spans_lines = _SPANS_LINES.match(file.read(_CHUNK))
    with open_rows(path, reading.encoding) as file:
        yield from _Document(path, file).rows() if spans_lines else _lines(file)


def _lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(lines_of(file), 1):
        place = f"line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row(place, problem=TOO_LONG)
        elif text := line.strip():
            try:
                row = Row.of(place, _DECODER.decode(text.removesuffix(",")))
            except RecursionError:
                row = Row(place, problem=TOO_DEEP)
            except ValueError as error:
                row = Row(place, problem=_not_json(error))
            yield row


def _not_json(error: ValueError) -> str:
    return f"it is not JSON: {getattr(error, 'msg', error)}"


class _DocumentError(InvalidRequestError):
    pass


class _Document:
    """An array, or objects one after another. No row can be found past a fault, so that refuses the file."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._file = file
        self._text = ""
        self._at = 0
        self._line = 1

    def rows(self) -> Iterator[Row]:
        in_array = False
        while character := self._peek():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._at + 1)
            else:
                yield self._row()
        if in_array:
            self._refuse("the array is not closed, so the file may have been cut short")

    def only_object(self) -> dict[str, Any] | None:
        """None if it has anything else, or a fault, which the reader of its rows will name."""
        try:
            whole = self._value(_MAX_OBJECT_CHARACTERS)[0] if self._peek() == "{" else None
        except _DocumentError:
            return None
        return None if self._peek() else whole

    def _peek(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _row(self) -> Row:
        place = f"line {self._line}"
        value, length = self._value(MAX_ROW_CHARACTERS)
        return Row(place, problem=TOO_LONG) if length > MAX_ROW_CHARACTERS else Row.of(place, value)

    def _value(self, limit: int) -> tuple[Any, int]:
        """The next one, and its length."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                self._refuse(TOO_DEEP)
            except ValueError as error:
                fault = getattr(error, "pos", self._at)
                is_cut = fault >= len(self._text) - _LONGEST_TOKEN or "Unterminated" in str(error)
                if is_cut and len(self._text) - self._at > limit:
                    self._refuse(TOO_LONG)
                if not (is_cut and self._read_more()):
                    self._advance(fault)
                    self._refuse(_not_json(error))
            else:
                length = end - self._at
                self._advance(end)
                return value, length

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))  # doubling keeps a long row's cost linear
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _refuse(self, problem: str) -> NoReturn:
        raise _DocumentError(f"{self._path}, line {self._line}: {problem}") from None

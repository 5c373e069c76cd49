"""JSON Lines and JSON arrays, a row at a time. The content says which, since files are often misnamed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, TextIO

from infer_engines.errors import InvalidRequestError
from swiftlite.data.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Row
from swiftlite.data.text import lines_of, open_text, problem_with

_CHUNK = 2**16
_SPANS_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # a fault this near the buffer's end may be only where the buffer was cut
_DECODER = json.JSONDecoder(strict=False)  # it takes a tab that was typed into a string


def read_json(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        spans_lines = _SPANS_LINES.match(file.read(_CHUNK))
    with open_text(path) as file:
        yield from _Document(path, file).rows() if spans_lines else _lines(file)


def _lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(lines_of(file), 1):
        place = f"line {number}"
        if problem := problem_with(line):
            yield Row(place, problem=problem)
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

    def _peek(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _row(self) -> Row:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                self._refuse(TOO_DEEP)
            except ValueError as error:
                fault = getattr(error, "pos", self._at)
                is_cut = fault >= len(self._text) - _LONGEST_TOKEN or "Unterminated" in str(error)
                if is_cut and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    self._refuse(TOO_LONG)
                if not (is_cut and self._read_more()):
                    self._advance(fault)
                    self._refuse(_not_json(error))
            else:
                place, problem = f"line {self._line}", problem_with(self._text[self._at : end])
                self._advance(end)
                return Row(place, problem=problem) if problem else Row.of(place, value)

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))  # doubling keeps a long row's cost linear
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _refuse(self, problem: str) -> NoReturn:
        raise InvalidRequestError(f"{self._path}, line {self._line}: {problem}") from None

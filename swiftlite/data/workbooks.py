"""A sheet of an Excel workbook. Every cell becomes text, as if the sheet had been saved as CSV."""

import contextlib
import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from infer_engines.logs import logger
from swiftlite.data.columns import Columns
from swiftlite.data.headers import HEAD_LINES, Head, Line, named_row
from swiftlite.data.reading import Reading, choose_part, library_errors
from swiftlite.data.rows import Reader, Row

_DIGITS = re.compile(r"(0+)(?:\.(0+))?%?")  # a number format such as 000 or 0.00


def open_workbook(path: Path, sheet: str | None, columns: Columns, reading: Reading) -> Reader:
    with _opened(path, values=True) as book:
        shown = [found for found in book.worksheets if sheet or found.sheet_state == "visible"]
        tops = {found.title: _first_lines(found) for found in shown if _has_cells(found)}
    heads = {title: Head(f"{path}:{title}", {"": lines}, columns) for title, lines in tops.items()}
    tables = [title for title, head in heads.items() if head.candidates]
    title = choose_part(str(path), "sheet", tables if tables and not sheet else list(heads), sheet)
    if not sheet and (others := [other for other in heads if other != title]):
        logger.warning(f"{path} is read from its sheet {title}, since no prompt column is in {', '.join(others)}")
    header = heads[title].header(strict=reading.strict)

    def rows() -> Iterator[Row]:
        # openpyxl gives either a formula or its result.
        with _opened(path, values=True) as results, _opened(path, values=False) as formulas:
            both = enumerate(zip(_rows_of(results[title]), _rows_of(formulas[title]), strict=True), 1)
            for number, (cells, as_typed) in itertools.islice(both, header.number, None):
                texts = list(map(_as_text, cells)) + [""] * (len(header.cells) - len(cells))
                if problem := next(filter(None, map(_problem_with, cells, as_typed)), None):
                    yield Row(f"line {number}", problem=problem)
                elif row := named_row(header, f"line {number}", texts, strict=reading.strict):
                    yield row

    return rows


@contextlib.contextmanager
def _opened(path: Path, *, values: bool) -> Iterator[Any]:
    with library_errors(str(path)):
        import openpyxl

        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would lose in saving
            book = openpyxl.load_workbook(path, read_only=True, data_only=values)
        with contextlib.closing(book):
            yield book


def _rows_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some writers record too small a size, which would leave cells out
    yield from sheet.iter_rows()


def _has_cells(sheet: Any) -> bool:
    return any(cell.value is not None for cells in _rows_of(sheet) for cell in cells)


def _first_lines(sheet: Any) -> list[Line]:
    top = [list(map(_as_text, cells)) for cells in itertools.islice(_rows_of(sheet), HEAD_LINES)]
    width = max(map(len, top))
    return [Line(number, cells + [""] * (width - len(cells))) for number, cells in enumerate(top, 1)]


def _problem_with(cell: Any, as_typed: Any) -> str | None:
    if cell.data_type == "e":
        return f"the cell {cell.coordinate} has the error {cell.value}"
    if as_typed.data_type == "f" and cell.value is None and cell.data_type != "str":  # which is an empty result
        return f"the cell {as_typed.coordinate} is a formula with no saved result: open the workbook and save it"
    return None


def _as_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match value := cell.value:
        case None:
            return ""
        case str():
            return re.sub("\r\n?", "\n", unescape(value))
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format or "")
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value)


def _number(value: float, style: str) -> str:
    """With the zeros and the percent sign that the sheet shows, but never rounded to fit them."""
    percent = "%" if "%" in re.sub(r'"[^"]*"|\\.', "", style) else ""
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    whole, _, fraction = f"{exact.scaleb(2) if percent else exact:f}".partition(".")
    if digits := _DIGITS.fullmatch(style):
        whole, fraction = whole.zfill(len(digits[1]) + (value < 0)), fraction.ljust(len(digits[2] or ""), "0")
    return whole + (f".{fraction}" if fraction else "") + percent

"""A sheet gives the text that it shows."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from swiftlite import InvalidRequestError
from tests.data.test_formats import EXPECTED, ROWS, gist, read

TABLE = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def workbook(**sheets):
    book = openpyxl.Workbook()  # its own first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return book


def edit_sheet(old, new):
    """For what Excel and other writers save, and openpyxl cannot."""
    with zipfile.ZipFile("a.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members["xl/worksheets/sheet2.xml"]
    Path("a.xlsx").unlink()
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


def test_title_blank_rows_and_a_wrong_size():
    workbook(quiz=[[None, "Question"], [], *TABLE[:2], [], TABLE[2]])
    edit_sheet(b'ref="A1:C6"', b'ref="A1:A1"')
    found = read("a.xlsx")
    assert (gist(found), [example.place for example in found]) == (EXPECTED, ["line 4", "line 6"])


def test_row_above_the_header_is_refused():
    workbook(quiz=[["One"], *TABLE])
    with pytest.raises(InvalidRequestError, match="line 1 may be a row"):
        read("a.xlsx")


def test_choice_of_sheet():
    book = workbook(first=[["query"], ["Q"]], second=TABLE)
    with pytest.raises(InvalidRequestError, match=r"choose one, as in 'a\.xlsx:first'"):
        read("a.xlsx")
    assert gist(read("a.xlsx:second/first")) == [*EXPECTED, ("Q", None)]
    book["first"].sheet_state = "hidden"
    book.save("a.xlsx")
    assert gist(read("a.xlsx")) == EXPECTED


def test_sheet_of_notes_is_passed_over(caplog):
    workbook(notes=[["Made on 1 May"]], quiz=TABLE)
    assert gist(read("a.xlsx")) == EXPECTED
    assert "no prompt column is in notes" in caplog.text


def test_cells_become_text():
    cells = [
        (5, "General", "5"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (7, "000", "007"),
        (1.1, "0.00", "1.10"),
        (1.125, "0.00", "1.125"),
        (0.5, "0%", "50%"),
        (0.075, "0.00%", "7.50%"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        ("a_x000D_\nb", "General", "a\nb"),
    ]
    book = workbook(quiz=[["query", "answer"], *(["Q", value] for value, _, _ in cells)])
    for number, (_, style, _) in enumerate(cells, 2):
        book["quiz"].cell(number, 2).number_format = style
    book.save("a.xlsx")
    assert [example.label for example in read("a.xlsx")] == [text for _, _, text in cells]


def test_formulas():
    workbook(quiz=[["query", "answer"], ["Q", "=1+1"], ["Q", "=2+2"], ["Q", "=3+3"], ["Q", "#DIV/0!"]])
    edit_sheet(b"<f>1+1</f>", b"<f>1+1</f><v>2</v>")
    edit_sheet(b"><f>2+2</f>", b' t="str"><f>""</f>')
    saved, empty, unsaved, failed = read("a.xlsx")
    assert (saved.label, empty.label, empty.problem) == ("2", None, None)
    assert "B4 is a formula with no saved result" in unsaved.problem
    assert "B5 has the error #DIV/0!" in failed.problem

"""Text files, in whichever Unicode encoding and line ends they were saved with."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from infer_engines.errors import InvalidRequestError
from swiftlite.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Row

_NOT_UTF8 = "it is not UTF-8: save the file in that encoding"
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # ahead of UTF-16's mark, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def expanded(name: str | Path) -> Path:
    """As in a shell, `~nobody` stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come as surrogates, so that they fail their own row and no other."""
    encoding = _encoding_of(path)
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    try:
        with path.open(encoding=encoding, errors=errors) as file:
            yield file
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{path} is not valid {encoding.upper()}: {error.reason}") from None


def read_text(path: Path) -> str:
    """A small file, whole."""
    with open_text(path) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if problem := problem_with(text):
        raise InvalidRequestError(f"cannot read {path}: {problem}")
    return text


def lines_of(file: TextIO) -> Iterator[str]:
    """An overlong line is cut just past the limit, and the rest of it is never held."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        yield line.removeprefix("\ufeff")  # files that were joined have a mark each
        while line and not line.endswith("\n"):
            line = file.readline(2**20)


def problem_with(text: str) -> str | None:
    if len(text) > MAX_ROW_CHARACTERS:
        return TOO_LONG
    return _NOT_UTF8 if not text.isascii() and _UNDECODED_BYTE.search(text) else None


def read_txt(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(lines_of(file), 1):
            if problem := problem_with(line):
                yield Row(f"line {number}", problem=problem)
            elif line.strip():
                yield Row(f"line {number}", {"query": line.removesuffix("\n")})


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte of each ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > max(len(start) // 100, 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"

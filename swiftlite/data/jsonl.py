"""Reads JSON Lines files, a row at a time."""

import codecs
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError

MAX_LINE_CHARACTERS = 16 * 2**20
_SAMPLE_SEED = 42


@dataclass(frozen=True)
class Line:
    number: int  # in the file, from 1
    text: str

    def parse(self) -> dict[str, Any]:
        try:
            self.text.encode()
            row = json.loads(self.text)
        except UnicodeEncodeError:
            raise InvalidRequestError("it is not UTF-8: save the file in that encoding") from None
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"it is not JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(row, dict):
            raise InvalidRequestError(f"it is a JSON {type(row).__name__}, not an object")
        return row


class Dataset:
    """`path` is every row. `path#N` is a fixed random sample of N in file order, which repeats rows if it must."""

    def __init__(self, spec: str) -> None:
        name, mark, wanted = spec.rpartition("#")
        if not mark or not wanted.isdecimal() or Path(spec).is_file():
            name, wanted = spec, ""
        self.path = Path(name)
        if not self.path.is_file():
            raise InvalidRequestError(f"there is no dataset file {name}")
        if self.path.suffix.lower() not in (".jsonl", ".ndjson"):
            raise InvalidRequestError(f"{name} is not a .jsonl file, the only kind of dataset supported")
        rows = sum(1 for _ in self._lines())
        self.size = int(wanted) if wanted else rows
        if not rows or not self.size:
            raise InvalidRequestError(f"{spec} has no rows")
        self._copies, remainder = divmod(self.size, rows)
        self._sampled = set(random.Random(_SAMPLE_SEED).sample(range(rows), remainder))

    def __iter__(self) -> Iterator[Line]:
        for index, line in enumerate(self._lines()):
            for _ in range(self._copies + (index in self._sampled)):
                yield line

    def _lines(self) -> Iterator[Line]:
        with self.path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        # Bytes that are not UTF-8 are kept as surrogates, so that they fail their own row and no other.
        with self.path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape") as file:
            try:
                for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                    if len(text) > MAX_LINE_CHARACTERS:
                        raise InvalidRequestError(
                            f"line {number} of {self.path} is over the limit of {MAX_LINE_CHARACTERS} characters"
                        )
                    if text.strip():
                        yield Line(number, text)
            except UnicodeDecodeError as error:
                raise InvalidRequestError(f"{self.path} is not valid UTF-16: {error.reason}") from None

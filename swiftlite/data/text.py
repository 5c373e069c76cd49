"""Opens text files, which may be gzipped."""

import contextlib
import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from infer_engines.errors import InvalidRequestError
from swiftlite.data.rows import MAX_ROW_CHARACTERS, TOO_LONG

_SAVE_AS_UTF8 = "save it as UTF-8"
_NAME_THE_ENCODING = f"{_SAVE_AS_UTF8}, or name its encoding with --encoding, such as gbk or cp1252"


def expanded(name: str | Path) -> Path:
    """As in a shell, `~nobody` stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, *, advice: str = _SAVE_AS_UTF8) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        if encoding is None:
            with opener(path, "rb") as start:
                encoding = json.detect_encoding(start.read(4))
        try:
            file = opener(path, "rt", encoding=encoding)
        except (LookupError, TypeError):
            raise InvalidRequestError(f"--encoding {encoding!r} is not a text encoding that Python knows") from None
        with file:
            yield file
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise InvalidRequestError(f"{path} is not valid {str(encoding).upper()} ({cause}): {advice}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidRequestError(f"cannot unpack {path}: {error}") from None


def open_rows(path: Path, encoding: str | None) -> contextlib.AbstractContextManager[TextIO]:
    """A dataset's file, which is the only kind that `--encoding` applies to."""
    return open_text(path, encoding, advice=_NAME_THE_ENCODING)


def read_text(path: Path) -> str:
    """A small file, whole."""
    with open_text(path) as file:
        text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        raise InvalidRequestError(f"cannot read {path}: {TOO_LONG}")
    return text


def lines_of(file: TextIO) -> Iterator[str]:
    """An overlong line is cut just past the limit, and the rest of it is never held."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        yield line.removeprefix("\ufeff")  # files that were joined have a mark each
        while line and not line.endswith("\n"):
            line = file.readline(2**20)

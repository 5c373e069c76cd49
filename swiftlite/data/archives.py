"""Images in a zip archive, which `datasets` does not unpack and names as `zip://MEMBER::ARCHIVE`."""

import re
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError
from infer_engines.images.sources import MAX_FILE_BYTES, locate


def zipped_place(given: Any) -> tuple[Path, str] | None:
    """The archive and its member, if that is what a cell names."""
    origin, place = locate(given)
    match = re.fullmatch("zip:/+(.+?)::(.+)", str(place)) if origin == "path" else None
    return (Path(match[2]), match[1]) if match else None


def read_member(archive: Path, member: str) -> bytes:
    try:
        with _opened(archive, archive.stat().st_mtime_ns).open(member) as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidRequestError(f"cannot read the image {member[:200]!r} in {archive}: {error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"the image {member[:200]!r} is over the limit of {MAX_FILE_BYTES:,} bytes")
    return content


@lru_cache(maxsize=4)
def _opened(archive: Path, modified: int) -> zipfile.ZipFile:
    """Opening one reads the list of all its members, which would be too slow for every row."""
    return zipfile.ZipFile(archive)

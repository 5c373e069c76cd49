"""ms-swift's ways to give images, where they are looser than the engine's."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError
from infer_engines.images.references import TAG, is_image_part
from infer_engines.images.sources import locate

_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]+=*")
_FILE_STARTS = ("iVBOR", "/9j/", "R0lGO", "UklGR", "Qk", "SUkqA", "TU0AK")  # of PNG, JPEG, GIF, WebP, BMP and TIFF
_LONGEST_PATH = 4096


def count_image_tags(messages: Sequence[Any]) -> int:
    """How many tags and image parts there are. A tag that the model wrote is only text."""
    places = 0
    for message in messages:
        if isinstance(message, Mapping) and message.get("role") != "assistant":
            content = message.get("content")
            for part in content if isinstance(content, list | tuple) else [{"text": content}]:
                text = part.get("text") if isinstance(part, Mapping) else None
                places += is_image_part(part) or (text.count(TAG) if isinstance(text, str) else 0)
    return places


def add_image_tags(messages: Sequence[Any], missing: int) -> list[Any]:
    """With so many more places for images, at the start of the user's first message."""
    messages = list(messages)
    for index, message in enumerate(messages if missing > 0 else ()):
        if isinstance(message, Mapping) and message.get("role") == "user":
            if isinstance(content := message.get("content"), str):
                messages[index] = {**message, "content": TAG * missing + content}
            elif isinstance(content, list | tuple):
                messages[index] = {**message, "content": [*({"type": "image"} for _ in range(missing)), *content]}
            break
    return messages


def with_default_tags(messages: Sequence[Any], images: int) -> list[Any]:
    """Messages that give their images no place at all get one for each. Some tags but too few stay an error."""
    return add_image_tags(messages, 0 if not images or count_image_tags(messages) else images)


def find_image(given: Any, beside: Path | None = None) -> Any:
    """The image as the engine takes it: bare base64 becomes a data URI, and a path that of a file which exists."""
    if isinstance(given, Mapping) and isinstance(given.get("bytes"), str):
        return f"data:;base64,{given['bytes']}"
    origin, place = locate(given.strip() if isinstance(given, str) else given)
    if origin != "path":
        return place
    text = next((given[key] for key in ("path", "url") if given.get(key)), "") if isinstance(given, Mapping) else given
    text = os.fsdecode(text).strip()
    if len(text) <= _LONGEST_PATH and (found := _file(place, beside)):
        return found
    if _BASE64.fullmatch(text) and (len(text) > _LONGEST_PATH or text.startswith(_FILE_STARTS)):
        return f"data:;base64,{text}"
    folders = "" if place.is_absolute() else f" in {' or '.join(str(folder) for folder in _folders(beside))}"
    raise InvalidRequestError(f"there is no image file {text[:200]!r}{folders}")


def _file(path: Path, beside: Path | None) -> Path | None:
    for name in _spellings(str(path)):
        # Not pathlib's own tests, which raise for a name that is too long.
        paths = [folder / name for folder in _folders(beside)]
        if found := [path for path in paths if os.path.isfile(path)]:  # noqa: PTH113
            if other := next((path for path in found if not path.samefile(found[0])), None):
                raise InvalidRequestError(f"the image {name} may be {found[0]} or {other}: give its whole path")
            return found[0]
    return None


def _spellings(name: str) -> list[str]:
    """Windows writes other slashes, and macOS may write an accent apart from its letter."""
    name = f"{Path.home()}{name[1:]}" if name.startswith("~/") else name
    slashed = name.replace("\\", "/")
    return list(dict.fromkeys([name, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]))


def _folders(beside: Path | None) -> list[Path]:
    named = [beside, Path(), os.environ.get("ROOT_IMAGE_DIR") or None]
    return list(dict.fromkeys(Path(folder).absolute() for folder in named if folder is not None))

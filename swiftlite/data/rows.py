"""A dataset's row as a reader finds it, and the limits that hold in every format."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from infer_engines.errors import InvalidRequestError

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_DEPTH = 64

TOO_LONG = f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters a row"
TOO_DEEP = f"it is nested past the limit of {MAX_DEPTH} levels"


@dataclass(frozen=True)
class Row:
    place: str  # such as "line 7"
    cells: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it has no cells
    is_all_text: bool = False  # as in a table, which can only spell an object

    @classmethod
    def of(cls, place: str, cells: object) -> "Row":
        if not isinstance(cells, Mapping):
            return cls(place, problem=f"it is a {type(cells).__name__}, not an object with named columns")
        try:
            return cls(place, jsonable(cells))
        except InvalidRequestError as error:
            return cls(place, problem=str(error))


Reader = Callable[[], Iterator[Row]]  # each call starts at the first row


def jsonable(value: Any, depth: int = 0) -> Any:
    """The value in JSON's own types, so that a record can hold it."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # NaN is how pandas writes an empty cell
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if depth == MAX_DEPTH:
        raise InvalidRequestError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(name): jsonable(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item, depth + 1) for item in value]
    if hasattr(value, "getbands"):
        return {"bytes": jsonable(_as_png(value))}
    return jsonable(value.tolist(), depth) if hasattr(value, "tolist") else str(value)


def _as_png(image: Any) -> bytes:
    """The pixels that the engine would take from a PIL image."""
    from infer_engines.images.decoding import read_image

    try:
        read_image(image).save(file := io.BytesIO(), "PNG", compress_level=1)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"an image in it cannot be read: {error}") from None
    return file.getvalue()

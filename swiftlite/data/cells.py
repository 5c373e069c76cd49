"""The value in a cell, which a table can only spell as text."""

import ast
import contextlib
import json
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from swiftlite.data.rows import jsonable


def is_blank(cell: Any) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def has_object(cell: Any) -> bool:
    return any(isinstance(item, dict) for item in (cell if isinstance(cell, list) else [cell]))


def collection_in(cell: Any) -> Any:
    """The list or object that a cell spells, or else the cell."""
    with contextlib.suppress(InvalidRequestError):
        return structured("a cell", cell) if isinstance(cell, str) and cell.startswith(("[", "{")) else cell
    return cell


def structured(name: str, cell: Any) -> Any:
    """In a table, a list or an object is text: JSON, or Python's spelling if pandas wrote it."""
    if not isinstance(cell, str):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return jsonable(parse(cell))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise checks.refusal(name, "JSON", cell)


def as_text(cell: Any) -> Any:
    """A number in a text column is a JSON writer's guess."""
    return json.dumps(cell) if isinstance(cell, int | float) else cell


def written_out(cell: Any) -> str:
    """As it stands in a prompt."""
    return "" if is_blank(cell) else cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

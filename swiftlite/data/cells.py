"""The value in a cell, which a table can only spell as text."""

import json
from typing import Any

from infer_engines import checks
from swiftlite.data.literals import parse_literal


def is_blank(cell: Any) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def has_object(cell: Any) -> bool:
    return any(isinstance(item, dict) for item in (cell if isinstance(cell, list) else [cell]))


def collection_in(cell: Any) -> Any:
    """The list or object that a cell spells, or else the cell."""
    return parse_literal(cell) if isinstance(cell, str) and cell.startswith(("[", "{")) else cell


def objects_in(cell: Any) -> Any:
    """In the CSV that `datasets` writes, each object in a list of `Json()` is text once more."""
    if isinstance(cell, list) and all(isinstance(item, str) and item.startswith("{") for item in cell):
        return list(map(collection_in, cell))
    return cell


def structured(name: str, cell: Any) -> Any:
    """In a table, a list or an object is text."""
    if not isinstance(cell, str):
        return cell
    if (value := parse_literal(cell)) is cell:
        raise checks.refusal(name, "JSON", cell)
    return objects_in(value)


def as_text(cell: Any) -> Any:
    """A number in a text column is a JSON writer's guess."""
    return json.dumps(cell) if isinstance(cell, int | float) else cell


def written_out(cell: Any) -> str:
    """As it stands in a prompt."""
    return "" if is_blank(cell) else cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

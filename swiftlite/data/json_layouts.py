"""The rows of a JSON file that is one object: a list under some key, or one of the layouts that pandas writes."""

from collections.abc import Iterable
from typing import Any

from infer_engines.errors import InvalidRequestError
from swiftlite.data.columns import Columns
from swiftlite.data.reading import choose_part


def rows_in(name: str, whole: dict[str, Any], key: str | None, columns: Columns) -> Iterable[Any] | None:
    """None if the object is itself a row."""
    if key is None:
        if (rows := _from_pandas(whole, columns)) is not None:
            return rows
        if any(map(columns.is_prompt, whole)):
            return None
    lists = [under for under, cell in whole.items() if isinstance(cell, list) and cell and isinstance(cell[0], dict)]
    if not lists and key is None:
        return None
    key = choose_part(name, "list", lists, key)
    if beside := [other for other in whole if other not in lists and columns.is_known(other)]:
        raise InvalidRequestError(f"{name} has {beside[0]} beside its rows in {key}: put it in each row, or delete it")
    listed: list[Any] = whole[key]
    return listed


def _from_pandas(whole: dict[str, Any], columns: Columns) -> Iterable[Any] | None:
    if whole.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        names, table = whole["columns"], whole["data"]
        is_table = isinstance(names, list) and isinstance(table, list)
        if is_table and all(isinstance(cells, list) and len(cells) == len(names) for cells in table):
            if len(set(map(str, names))) < len(names):
                raise InvalidRequestError(f"two columns have the same name among {', '.join(map(str, names))[:200]}")
            return (dict(zip(map(str, names), cells, strict=True)) for cells in table)
    if not (whole and all(isinstance(inner, dict) for inner in whole.values())):
        return None
    first = next(iter(whole.values()))
    if not any(map(columns.is_prompt, whole)) and any(map(columns.is_prompt, first)):
        # orient="index", unless it is one row whose only column is an object
        return whole.values() if len(whole) > 1 or all(map(str.isdigit, whole)) else None
    is_indexed = len(whole) > 1 or all(map(str.isdigit, first))
    if is_indexed and all(inner.keys() == first.keys() for inner in whole.values()):  # the default, orient="columns"
        return ({column: inner[index] for column, inner in whole.items()} for index in first)
    return None

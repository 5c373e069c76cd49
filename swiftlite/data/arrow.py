"""Parquet files, and what the `datasets` library opens: hub ids and folders."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError
from swiftlite.data.reading import Reading, library_errors
from swiftlite.data.rows import Row

_BATCH_ROWS = 256
_BATCH_ROWS_WITH_FILES = 4
_BATCH_BYTES = 2**22


def read_parquet(path: Path) -> Iterator[Row]:
    from pyarrow import parquet

    # With a buffer, a row group is read a page at a time.
    with library_errors(str(path)), parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        has_files = any((leaf.physical_type, leaf.logical_type.type) == ("BYTE_ARRAY", "NONE") for leaf in file.schema)
        most = _BATCH_ROWS_WITH_FILES if has_files else _BATCH_ROWS
        batches = (
            batch
            for group in range(file.num_row_groups)
            for batch in file.iter_batches(
                _batch_rows(file.metadata.row_group(group), most), [group], use_threads=False
            )
        )
        yield from _typed_rows(file.schema_arrow, (cells for batch in batches for cells in batch.to_pylist()))


def read_dataset(name: str, table: Any) -> Iterator[Row]:
    """A `datasets.Dataset`."""
    with library_errors(name):
        if (shown := table.format)["type"] == "custom":  # the user's transform, which may need pixels
            yield from (Row.of(f"row {index}", cells) for index, cells in enumerate(table))
            return
        table = table.with_format(None, shown["columns"], shown["output_all_columns"])  # a copy that shares the rows
        _leave_encoded(table.info.features)
        yield from _typed_rows(table.data.schema, table)


def is_dataset(rows: object) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(rows, datasets.Dataset)


def files_of(folder: str, subset: str | None, split: str | None, reading: Reading) -> tuple[str | None, list[Path]]:
    """The split, and its data files for our own readers, since `datasets` would guess types. None if it saved them."""
    import datasets

    with library_errors(folder):
        if _is_saved(folder):
            return split, []
        found = datasets.load_dataset_builder(folder, subset).config.data_files
    files = {str(name): list(map(Path, paths)) for name, paths in found.items()}
    root = Path(folder).resolve()
    # `datasets` calls it train when the files name no split.
    if list(files) == ["train"] and not any("train" in os.path.relpath(file, root) for file in files["train"]):
        split = split or "train"
    split = reading.choose_split(folder, files, split)
    return split, files[split]


def open_dataset(name: str, subset: str | None, split: str | None, reading: Reading) -> tuple[str | None, Any]:
    """The split, if it has any, and a `datasets.Dataset`, whose rows are mapped from disk."""
    import datasets

    with library_errors(name):
        if not _is_saved(name):
            found = datasets.load_dataset(name, subset)
        elif isinstance(found := datasets.load_from_disk(name), dict):
            if reading.strict and subset and split not in (None, subset):
                raise InvalidRequestError(f"{name}:{subset} names a split, and --split names another")
            split = subset or split  # a saved folder has splits, and no subsets
        elif subset:
            raise InvalidRequestError(f"{name} is a single table, with no part {subset!r}")
    split = reading.choose_split(name, found, split) if isinstance(found, dict) else None
    return split, found[split] if split else found


def _leave_encoded(feature: Any) -> None:
    """`datasets` would open the file or the URL that a cell names, and stop at the first that is corrupt or missing."""
    if hasattr(feature, "decode"):
        feature.decode = False
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _leave_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_encoded(feature.feature)


def _is_saved(name: str) -> bool:
    return any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json"))


def _batch_rows(group: Any, most: int) -> int:
    """A list's items are counted too, since they can be stored in far less than they take in Python."""
    size = group.total_byte_size + 8 * sum(group.column(at).num_values for at in range(group.num_columns))
    return max(1, min(most, int(_BATCH_BYTES * group.num_rows / max(size, 1))))


def _typed_rows(schema: Any, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    kinds = {column.name: column.type for column in schema}
    for index, cells in enumerate(rows):
        try:
            row = Row.of(f"row {index}", {name: _as_written(cell, kinds[name]) for name, cell in cells.items()})
        except (ValueError, RecursionError) as error:
            row = Row(f"row {index}", problem=f"a cell of a JSON column is not JSON: {error}")
        yield row


def _as_written(cell: Any, kind: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls, and a template would print them.

    A JSON column has no such padding, so its nulls are the user's own.
    """
    if isinstance(cell, str):
        return json.loads(cell) if getattr(kind, "extension_name", None) == "arrow.json" else cell
    if isinstance(cell, dict) and hasattr(kind, "field"):
        return {key: _as_written(item, kind.field(key).type) for key, item in cell.items() if item is not None}
    if isinstance(cell, list) and (inner := getattr(kind, "value_type", None)) is not None:
        return [_as_written(item, inner) for item in cell]
    return cell

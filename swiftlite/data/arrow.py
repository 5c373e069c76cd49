"""Parquet files, and what the `datasets` library opens: hub ids and folders."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError, SwiftliteError
from swiftlite.data.reading import Reading
from swiftlite.data.rows import Row

_BATCH_ROWS = 256
_BATCH_ROWS_WITH_FILES = 4


def read_parquet(path: Path) -> Iterator[Row]:
    from pyarrow import parquet

    # With a buffer, a row group is read a page at a time.
    with _reading(str(path)), parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        has_files = any((leaf.physical_type, leaf.logical_type.type) == ("BYTE_ARRAY", "NONE") for leaf in file.schema)
        batches = file.iter_batches(_BATCH_ROWS_WITH_FILES if has_files else _BATCH_ROWS, use_threads=False)
        yield from read_arrow(str(path), (cells for batch in batches for cells in batch.to_pylist()))


def read_arrow(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    with _reading(name):
        for index, cells in enumerate(rows):
            yield Row.of(f"row {index}", {column: _without_padding(cell) for column, cell in cells.items()})


def files_of(folder: str, subset: str | None, split: str | None, reading: Reading) -> tuple[str | None, list[Path]]:
    """The split, and its data files for our own readers, since `datasets` would guess types. None if it saved them."""
    import datasets

    with _reading(folder):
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

    with _reading(name):
        if not _is_saved(name):
            found = datasets.load_dataset(name, subset)
        elif isinstance(found := datasets.load_from_disk(name), dict):
            if reading.strict and subset and split not in (None, subset):
                raise InvalidRequestError(f"{name}:{subset} names a split, and --split names another")
            split = subset or split  # a saved folder has splits, and no subsets
        elif subset:
            raise InvalidRequestError(f"{name} is a single table, with no part {subset!r}")
    split = reading.choose_split(name, found, split) if isinstance(found, dict) else None
    return split, with_images_encoded(found[split] if split else found)


def with_images_encoded(rows: Any) -> Iterable[Any]:
    """`datasets` would decode each as its row is read, and stop at the first that is corrupt or missing."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":  # which may need pixels
        rows = copy.deepcopy(rows)  # it shares the table
        _leave_images_encoded(rows.info.features)
    encoded: Iterable[Any] = rows
    return encoded


def _leave_images_encoded(feature: Any) -> None:
    if hasattr(feature, "decode"):  # other media too, or reading a row would open the file or the URL that it names
        feature.decode = False
    elif isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)


def _is_saved(name: str) -> bool:
    return any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json"))


def _without_padding(cell: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls, and a template would print them."""
    if isinstance(cell, dict):
        return {key: _without_padding(item) for key, item in cell.items() if item is not None}
    return [_without_padding(item) for item in cell] if isinstance(cell, list) else cell


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (SwiftliteError, MemoryError):
        raise
    except Exception as error:  # Arrow, the hub and `datasets` each have errors of their own
        raise InvalidRequestError(f"cannot read the dataset {name}: {str(error)[:500]}") from error

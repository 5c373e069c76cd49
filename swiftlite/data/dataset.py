"""The examples of a job. They are read once to check them, and again as the job goes, so none is held."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import xxhash

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.logs import logger
from swiftlite.data.arrow import with_images_encoded
from swiftlite.data.columns import Columns
from swiftlite.data.examples import Example, to_example
from swiftlite.data.rows import Row
from swiftlite.data.sources import Source, open_source

_STRETCH_BYTES = 128 * 2**20


class Dataset:
    def __init__(
        self,
        sources: list[Source],
        columns: Columns,
        *,
        sample: int | None = None,
        seed: int = 42,
        limit: int | None = None,
    ) -> None:
        self._sources = sources
        self._columns = columns
        self._limit = limit
        self._copies = None if sample is None else _draw(sum(1 for _ in self._rows()), sample, seed)
        self.size = self.labelled = 0
        self.has_images = False
        self.has_text_rows = False  # any that can be asked and has no image
        self.pauses: list[int] = []  # a job finishes the rows before each, so that it holds few of their images
        self.digest = self._check()

    @classmethod
    def open(
        cls,
        specs: Iterable[str | os.PathLike[str]],
        renames: Mapping[str, str] | None = None,
        split: str | None = None,
        **selection: Any,
    ) -> Self:
        columns = Columns(renames)
        return cls([open_source(os.fspath(spec), columns, split) for spec in specs], columns, **selection)

    @classmethod
    def of_rows(cls, rows: Iterable[Mapping[str, Any]], renames: Mapping[str, str] | None = None) -> Self:
        rows = with_images_encoded(rows)
        held = [Row.of(f"row {index}", cells) for index, cells in enumerate(checks.many("dataset", rows))]
        return cls([Source(None, [held.__iter__])], Columns(renames))

    def __iter__(self) -> Iterator[Example]:
        return self.starting_at(0)

    def starting_at(self, start: int) -> Iterator[Example]:
        rows = self._rows()
        if self._copies is not None:
            rows = (row for row, copies in zip(rows, self._copies, strict=True) for _ in range(copies))
        for source, row in itertools.islice(rows, start, self._limit):
            yield to_example(source.name, row, self._columns, source.folder)

    def _rows(self) -> Iterator[tuple[Source, Row]]:
        return ((source, row) for source in self._sources for row in source)

    def _check(self) -> str:
        """Counts the rows, and digests what they say, so that saving the file another way is no change."""
        digest, bad, first_fault, held = xxhash.xxh3_64(), 0, "", 0
        for example in self:
            content = [example.messages, example.label, example.columns, example.problem is None]
            digest.update(json.dumps(content).encode())
            if example.images:
                self.has_images = True
                digest.update(example.images.digest_of_files())
                if (held := held + example.images.inline_bytes) > _STRETCH_BYTES:
                    self.pauses.append(self.size)
                    held = example.images.inline_bytes
            self.has_text_rows |= not (example.images or example.problem)
            self.size += 1
            self.labelled += example.label is not None
            if example.problem:
                bad += 1
                first_fault = first_fault or f"{example.dataset or 'the dataset'}, {example.place}: {example.problem}"
        if bad == self.size:
            raise InvalidRequestError(f"no row can be read. In {first_fault}")
        if unseen := self._columns.unseen:
            raise InvalidRequestError(f"--columns renames {', '.join(sorted(unseen))}, which no row has")
        if bad:
            logger.warning(f"{bad} of {self.size} rows cannot be read, and will fail. The first is in {first_fault}")
        return digest.hexdigest()


def _draw(rows: int, sample: int, seed: int) -> Iterable[int]:
    """How often each row is taken. These are the rows that ms-swift draws."""
    import numpy as np

    whole, rest = divmod(sample, rows)
    copies = np.full(rows, whole, np.uint32)
    copies[np.random.RandomState(seed).permutation(rows)[:rest]] += 1
    return copies

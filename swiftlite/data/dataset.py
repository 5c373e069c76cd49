"""The examples of a job. They are read once to check them, and again as the job goes, so none is held."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import xxhash

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.access import AllowedMedia, file_under
from infer_engines.logs import logger
from swiftlite.data import arrow
from swiftlite.data.archives import read_member, zipped_place
from swiftlite.data.cells import has_object
from swiftlite.data.columns import Columns, reference_columns
from swiftlite.data.examples import Example, to_example
from swiftlite.data.hub_images import HubImages
from swiftlite.data.json_files import read_json
from swiftlite.data.modelscope_hub import download_dataset
from swiftlite.data.reading import Reading
from swiftlite.data.rows import Reader, Row
from swiftlite.data.tables import open_table, open_txt
from swiftlite.data.text import expanded
from swiftlite.data.workbooks import open_workbook
from swiftlite.templates.images import find_image

_JSON = (".jsonl", ".ndjson", ".json")
_TEXT = (*_JSON, ".csv", ".tsv", ".txt")  # which may also be gzipped
_SUFFIXES = (*_TEXT, ".parquet", ".xlsx")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")

ONLY_FOR_THE_HUB = (
    "--allowed_media_domains and --allowed_local_media_path are for a hub dataset: your own rows may name any image"
)
ONLY_FOR_TEXT = "--encoding is for your own text files, such as .csv, and this dataset has none"

_CHUNK_BYTES = 128 * 2**20
_AS_NAMED = Reading()


@dataclass(frozen=True)
class Part:
    """A file or a split."""

    place: Hashable  # the same, however the user spelt its name
    read: Reader
    is_text: bool = False


@dataclass(frozen=True)
class Source:
    name: str | None
    parts: list[Part]
    wanted: int | None = None  # the first so many rows
    folder: Path | None = None  # that it is, or is in
    hub_images: HubImages | None = None
    splits: tuple[str, ...] = ()  # that its parts are of

    def rows(self, *, start_over: bool) -> Iterator[tuple[Part, int, Row]]:
        """Each with its number in its part. With `start_over`, there are as many as are wanted."""
        passes = iter(self._once, None) if start_over and self.wanted else [self._once()]
        return itertools.islice(itertools.chain.from_iterable(passes), self.wanted)

    def find_image(self, given: Any) -> Any:
        if self.hub_images:
            return self.hub_images.find(given)
        return read_member(*place) if (place := zipped_place(given)) else find_image(given, self.folder)

    def _once(self) -> Iterator[tuple[Part, int, Row]]:
        rows = ((part, number, row) for part in self.parts for number, row in enumerate(part.read()))
        if (first := next(rows, None)) is None:
            raise InvalidRequestError(f"{self.name or 'the dataset'} has no rows")
        return itertools.chain([first], rows)


def open_source(spec: str, columns: Columns, split: str | None, reading: Reading) -> Source:
    """From `[hf::|ms::]name[:subset/subset][#N]` to rows that can be read more than once."""
    name, subsets, wanted = _parse(spec)
    path = expanded(name)
    if path.is_file():
        return Source(name, [_file_part(path, columns, reading, subset) for subset in subsets], wanted, path.parent)
    if path.exists() and not path.is_dir():
        raise InvalidRequestError(f"{name} is a pipe or a device, and a job reads its dataset twice: save it as a file")
    if not path.exists() and (_kind_of(path) or not _HUB_ID.fullmatch(name)):
        raise InvalidRequestError(f"there is no dataset file {name}")

    is_on_modelscope = spec.lower().startswith("ms::") or not (reading.use_hf or spec.lower().startswith("hf::"))
    downloaded = download_dataset(name) if is_on_modelscope and not path.exists() else None
    path = downloaded or path

    parts, splits = [], []
    for subset in subsets:
        chosen, files = arrow.files_of(str(path), subset, split, reading) if path.is_dir() else (split, [])
        if downloaded and (foreign := [file for file in files if not file_under(downloaded, file)]):
            raise InvalidRequestError(f"{name} takes rows from {foreign[0]}, which is not among its own files")
        # The first release left gzipped files to `datasets`.
        if files and all(_kind_of(file) and (reading.strict or file.suffix != ".gz") for file in files):
            parts += [_file_part(file, columns, reading) for file in files]
        else:
            chosen, table = arrow.open_dataset(str(path), subset, chosen, reading)
            place = tuple(Path(file["filename"]).resolve() for file in table.cache_files) or (name, subset)
            parts.append(Part(place, partial(arrow.read_dataset, name, table)))
        splits += [chosen] if chosen else []
    if path.is_dir() and not downloaded:
        return Source(name, parts, wanted, path, splits=tuple(splits))
    return Source(name, parts, wanted, hub_images=HubImages(name, reading.allowed, downloaded), splits=tuple(splits))


def _parse(spec: str) -> tuple[str, Sequence[str | None], int | None]:
    """A name that exists is taken whole, whatever marks it has."""

    def cut(text: str, mark: str) -> tuple[str, str]:
        head, found, tail = text.rpartition(mark)
        return (head, tail) if found and not expanded(text).exists() else (text, "")

    rest, wanted = cut(re.sub("^(hf|ms)::", "", spec, flags=re.IGNORECASE), "#")
    name, subsets = cut(rest, ":")
    if not name or (wanted and not re.fullmatch("0*[1-9][0-9]{0,11}", wanted)):
        raise InvalidRequestError(f"there is no dataset {spec!r}: the form is name:subset#N, with N above 0")
    return name, subsets.split("/") if subsets else [None], int(wanted) if wanted else None


def _file_part(path: Path, columns: Columns, reading: Reading, subset: str | None = None) -> Part:
    def state() -> tuple[int, int]:
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns

    def read_unchanged() -> Iterator[Row]:
        for row in itertools.chain(read(), [None]):
            if state() != at_first:
                raise InvalidRequestError(f"{path} changed while it was being read")
            if row is not None:
                yield row

    at_first = state()
    read = _reader_of(path, subset, columns, reading)
    return Part((path.resolve(), subset), read_unchanged, is_text=_kind_of(path) in _TEXT)


def _kind_of(path: Path) -> str | None:
    is_gzipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if is_gzipped else path).suffix.lower()
    return suffix if suffix in (_TEXT if is_gzipped else _SUFFIXES) else None


def _reader_of(path: Path, subset: str | None, columns: Columns, reading: Reading) -> Reader:
    if (kind := _kind_of(path)) is None:
        raise UnsupportedError(f"{path} is not a kind of dataset that can be read: use {', '.join(_SUFFIXES)}")
    if kind in _JSON:
        return partial(read_json, path, subset, columns, reading)
    if kind == ".xlsx":
        return open_workbook(path, subset, columns, reading)
    if subset:
        raise InvalidRequestError(f"{path} is a single table, with no subsets")
    if kind == ".parquet":
        return partial(arrow.read_parquet, path)
    return (open_txt if kind == ".txt" else open_table)(path, columns, reading)


class Dataset:
    def __init__(
        self,
        sources: list[Source],
        columns: Columns,
        reading: Reading = _AS_NAMED,
        *,
        sample: int | None = None,
        seed: int = 42,
        limit: int | None = None,
    ) -> None:
        self._sources = sources
        self._columns = columns
        self._reading = reading
        self._limit = limit
        self.splits = list(dict.fromkeys(split for source in sources for split in source.splits))
        self.has_repeats = False  # a row may be taken more than once
        self._copies = None
        if sample is not None:
            rows = sum(1 for _ in self._rows())
            self._copies = _sample_counts(rows, sample if reading.repeats else min(sample, rows), seed)
        self.size = self.labelled = 0
        self.with_unclear_reference: Example | None = None  # the first such
        self.with_object_reference: Example | None = None
        self.has_images = False
        self.has_text_rows = False  # any that can be asked and has no image
        self.chunk_ends: list[int] = []  # a job finishes the rows before each, so that it holds few of their images
        self.digest = self._check()

    @classmethod
    def open(
        cls,
        specs: Iterable[str | os.PathLike[str]],
        renames: Mapping[str, str] | None = None,
        split: str | None = None,
        reading: Reading = _AS_NAMED,
        **selection: Any,
    ) -> Self:
        columns = _columns(renames, reading)
        sources = [open_source(os.fspath(spec), columns, split, reading) for spec in specs]
        if split and not any(source.splits for source in sources):
            names = ", ".join(str(source.name) for source in sources)
            raise InvalidRequestError(f"a single file or a single table has no splits: drop --split for {names}")
        if reading.encoding is not None and not any(part.is_text for source in sources for part in source.parts):
            raise InvalidRequestError(ONLY_FOR_TEXT)
        if reading.allowed != AllowedMedia() and not any(source.hub_images for source in sources):
            raise InvalidRequestError(ONLY_FOR_THE_HUB)
        return cls(sources, columns, reading, **selection)

    @classmethod
    def of_rows(
        cls, rows: Iterable[Mapping[str, Any]], renames: Mapping[str, str] | None = None, reading: Reading = _AS_NAMED
    ) -> Self:
        if arrow.is_dataset(rows):
            held = list(arrow.read_dataset("that was passed", rows))
        else:
            held = [Row.of(f"row {index}", cells) for index, cells in enumerate(checks.many("dataset", rows))]
        return cls([Source(None, [Part(None, held.__iter__)])], _columns(renames, reading), reading)

    def __iter__(self) -> Iterator[Example]:
        return self.starting_at(0)

    def starting_at(self, start: int) -> Iterator[Example]:
        for source, row in itertools.islice(self._sampled_rows(), start, self._limit):
            yield to_example(source.name, row, self._columns, self._reading, source.find_image)

    def _sampled_rows(self) -> Iterator[tuple[Source, Row]]:
        if self._copies is None:
            yield from self._rows()
            return
        for row, copies in zip(self._rows(), self._copies, strict=True):
            self.has_repeats |= bool(copies > 1)
            yield from itertools.repeat(row, copies)

    def _rows(self) -> Iterator[tuple[Source, Row]]:
        taken: Counter[Hashable] = Counter()  # every source starts at the first row of a part
        for source in self._sources:
            for part, number, row in source.rows(start_over=self._reading.repeats):
                if number == taken[part.place]:
                    taken[part.place] += 1
                elif self._reading.repeats:
                    self.has_repeats = True
                else:
                    continue
                yield source, row

    def _check(self) -> str:
        """Counts the rows, and digests what they say, so that saving the file another way is no change."""
        digest, bad, first_fault, held = xxhash.xxh3_64(), 0, "", 0
        for example in self:
            digest.update(example.content())
            if example.images:
                self.has_images = True
                if (held := held + example.images.inline_bytes) > _CHUNK_BYTES:
                    self.chunk_ends.append(self.size)
                    held = example.images.inline_bytes
            self.has_text_rows |= not (example.images or example.problem)
            self.size += 1
            self.labelled += example.label is not None
            has_rivals = example.label is None and len(reference_columns(example.columns)) > 1
            if not example.problem and (has_rivals or example.label_problem):
                self.with_unclear_reference = self.with_unclear_reference or example
            if has_object(example.label):
                self.with_object_reference = self.with_object_reference or example
            if example.problem:
                bad += 1
                first_fault = first_fault or f"{example.where}: {example.problem}"
        if bad == self.size:
            raise InvalidRequestError(f"no row can be read. In {first_fault}")
        if unseen := self._columns.unseen:
            raise InvalidRequestError(f"--columns renames {', '.join(sorted(unseen))}, which no row has")
        if bad:
            logger.warning(f"{bad} of {self.size} rows cannot be read, and will fail. The first is in {first_fault}")
        return digest.hexdigest()


def _columns(renames: Mapping[str, str] | None, reading: Reading) -> Columns:
    return Columns(renames, reading.template.columns if reading.template else ())


def _sample_counts(rows: int, sample: int, seed: int) -> Iterable[int]:
    """How often each row is taken. These are the rows that ms-swift draws."""
    import numpy as np

    whole, rest = divmod(sample, rows)
    copies = np.full(rows, whole, np.uint32)
    copies[np.random.RandomState(seed).permutation(rows)[:rest]] += 1
    return copies

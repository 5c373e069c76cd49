"""How a dataset is read where its name and the user's flags leave a choice."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from infer_engines.errors import InvalidRequestError, SwiftliteError, name_choices
from infer_engines.images.access import AllowedMedia
from swiftlite.data.questions import PromptTemplate


@dataclass(frozen=True)
class Reading:
    splits: tuple[str, ...] = ("test", "validation", "valid", "val", "dev")  # the first that it has is the default
    takes_train: bool = True  # where that is its only split
    repeats: bool = True  # a row may be taken more than once, as in ms-swift
    settles_references: bool = True  # among several columns that may hold one
    knows_layouts: bool = True  # Dolly's, MMLU's, verl's and their like, and an empty cell is a missing one
    template: PromptTemplate | None = None  # which writes each row's question
    img_tags: bool = True  # `<img>PATH</img>` is an image
    strict: bool = True  # refuses to leave out what may be a row, a split that was named, or a plugin's work
    encoding: str | None = None  # of its text files, if they are not in Unicode
    use_hf: bool = True  # or else an id with no prefix is ModelScope's
    allowed: AllowedMedia = field(default_factory=AllowedMedia)  # to a hub dataset's rows

    def choose_split(self, name: str, found: Collection[object], wanted: str | None) -> str:
        splits = list(map(str, found))
        if wanted is not None:
            if wanted not in splits:
                raise InvalidRequestError(f"{name} has no split {wanted!r}: {name_choices(wanted, splits)}")
            return wanted
        if len(splits) == 1:
            if splits[0].startswith("train") and not self.takes_train:
                raise InvalidRequestError(
                    f"{name} has only the split {splits[0]}: if the model was not trained on it, "
                    f"pass --split {splits[0]}"
                )
            return splits[0]
        if (split := next((split for split in self.splits if split in splits), None)) is None:
            raise InvalidRequestError(f"{name} has the splits {', '.join(splits)}: choose one with --split")
        return split


def choose_part(name: str, kind: str, found: list[str], wanted: str | None) -> str:
    """A sheet of a workbook, or a list in a JSON object."""
    if not found:
        raise InvalidRequestError(f"{name} has no {kind} with rows")
    if wanted is None and len(found) > 1:
        raise InvalidRequestError(f"{name} has the {kind}s {', '.join(found)}: choose one, as in '{name}:{found[0]}'")
    if wanted is not None and wanted not in found:
        raise InvalidRequestError(f"{name} has no {kind} {wanted!r} with rows: {name_choices(wanted, found)}")
    return wanted or found[0]


@contextlib.contextmanager
def library_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (SwiftliteError, MemoryError):
        raise
    except Exception as error:  # Arrow, openpyxl, the hub and `datasets` each have errors of their own
        raise InvalidRequestError(f"cannot read the dataset {name}: {str(error)[:500]}") from error

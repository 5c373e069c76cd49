"""The names that datasets give their columns, which are ms-swift's."""

import contextlib
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from swiftlite.data.cells import collection_in, is_blank

# The first of each is the standard name, which wins over the others.
CHAT_NAMES = ("messages", "conversation", "conversations")
QUERY_NAMES = ("query", "prompt", "input", "instruction", "question", "problem")
LABEL_NAMES = (
    *("response", "answer", "output", "targets", "target", "answer_key", "answers", "solution"),
    *("text", "completion", "content"),
)
SYSTEM_NAMES = ("system", "system_prompt")
IMAGE_NAMES = ("images", "image")

PROMPT_NAMES = (*CHAT_NAMES, *QUERY_NAMES)
_FINAL_ANSWER_NAMES = ("answer", "answers", "answer_key", "target", "targets")
_KNOWN = {*PROMPT_NAMES, *LABEL_NAMES, *SYSTEM_NAMES, *IMAGE_NAMES, "history", "tools"}


@lru_cache(maxsize=1024)
def canonical(name: str) -> str:
    """`System Prompt`, `systemPrompt` and `system_prompt` are one name."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", name.strip()).lower()


def label_columns(cells: Mapping[str, Any]) -> list[str]:
    return [name for name, cell in cells.items() if canonical(name) in LABEL_NAMES and cell is not None]


def reference_columns(cells: Mapping[str, Any]) -> list[str]:
    """Those that may hold a row's reference answer. Several mean that the user must choose."""
    found = {name: cells[name] for name in label_columns(cells) if not is_blank(cells[name])}
    worked = [name for name in found if canonical(name) == "solution"]
    short = [name for name in found if canonical(name) in _FINAL_ANSWER_NAMES]
    if len(worked) == len(short) == 1:
        answer, solution = str(found[short[0]]).strip(), str(found[worked[0]]).strip()
        is_worked = len(solution) > len(answer) and not re.fullmatch(r"[-\w.,/]+", solution, re.ASCII)
        if is_worked or answer == solution:
            del found[worked[0]]
    names = list(found)
    return names[:1] if all(cell == found[names[0]] for cell in found.values()) else names


def cell_at(cells: Mapping[str, Any], path: str) -> Any:
    """A column, or a part of one, such as `reward_model.ground_truth` or `choices[0]`. Else it raises KeyError."""
    names = {canonical(name): name for name in cells}
    if path in cells or canonical(path) in names:
        return cells[path if path in cells else names[canonical(path)]]
    cell: Any = cells
    for step in _steps(path):
        cell = collection_in(cell)
        pairs = cell.items() if isinstance(cell, Mapping) else enumerate(cell if isinstance(cell, list) else ())
        if step not in (parts := {canonical(str(name)): part for name, part in pairs}):
            raise KeyError(path)
        cell = parts[step]
    return cell


def root_of(path: str) -> str:
    return _steps(path)[0]


def _steps(path: str) -> list[str]:
    return re.split(r"[.\[]", canonical(path).replace("]", ""))


class Columns:
    """A user's new names for columns or for their parts, and the columns that the user's template names."""

    def __init__(self, renames: Mapping[str, str] | None = None, templated: Collection[str] = ()) -> None:
        renames = {} if renames is None else renames
        if not isinstance(renames, Mapping) or not all(isinstance(n, str) for pair in renames.items() for n in pair):
            raise checks.refusal("columns", 'old and new names, such as {"title": "query"}', renames)
        self._renames = {canonical(old): new for old, new in renames.items()}
        self.unseen = set(self._renames)
        self.chooses_label = LABEL_NAMES[0] in map(canonical, renames.values())
        self.chooses_query = QUERY_NAMES[0] in map(canonical, renames.values())
        self._paths = {old: new for old, new in self._renames.items() if root_of(old) != old}
        self._prompt_names = {*PROMPT_NAMES, *templated, "custom_id"}  # the last marks OpenAI's batch lines

    def name_of(self, column: str) -> str:
        return canonical(self._renames.get(canonical(column), column))

    def is_prompt(self, column: str) -> bool:
        parts = [canonical(new) for old, new in self._paths.items() if root_of(old) == canonical(column)]
        return not self._prompt_names.isdisjoint([self.name_of(column), *parts])

    def is_known(self, column: str) -> bool:
        return self.name_of(column) in _KNOWN or self.is_prompt(column)

    def rename(self, cells: dict[str, Any], *, blank_is_missing: bool) -> dict[str, Any]:
        if not self._renames:
            return cells
        cells = dict(cells)
        for path in (path for path in self._paths if path not in map(canonical, cells)):
            with contextlib.suppress(KeyError):
                cells[path] = cell_at(cells, path)
        self.unseen -= set(map(canonical, cells))
        renamed: dict[str, Any] = {}
        for old, value in cells.items():
            new = self._renames.get(canonical(old), old)
            if new not in renamed or (blank_is_missing and is_blank(renamed[new])):
                renamed[new] = value
            elif not (blank_is_missing and is_blank(value)):
                raise InvalidRequestError(f"--columns gives two columns the name {new}: rename the other one too")
        return renamed

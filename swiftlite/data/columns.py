"""The names that datasets give their columns, which are ms-swift's."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError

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


def is_blank(cell: Any) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


class Columns:
    """A user's new names for columns."""

    def __init__(self, renames: Mapping[str, str] | None = None) -> None:
        renames = {} if renames is None else renames
        if not isinstance(renames, Mapping) or not all(isinstance(n, str) for pair in renames.items() for n in pair):
            raise checks.refusal("columns", 'old and new names, such as {"title": "query"}', renames)
        self._renames = {canonical(old): new for old, new in renames.items()}
        self.unseen = set(self._renames)
        self.chooses_label = LABEL_NAMES[0] in map(canonical, renames.values())

    def name_of(self, column: str) -> str:
        return canonical(self._renames.get(canonical(column), column))

    def is_prompt(self, column: str) -> bool:
        return self.name_of(column) in PROMPT_NAMES

    def is_known(self, column: str) -> bool:
        return self.name_of(column) in _KNOWN

    def rename(self, cells: dict[str, Any]) -> dict[str, Any]:
        if not self._renames:
            return cells
        self.unseen -= set(map(canonical, cells))
        renamed = {}
        for old, value in cells.items():
            if (new := self._renames.get(canonical(old), old)) in renamed:
                raise InvalidRequestError(f"--columns gives two columns the name {new}: rename the other one too")
            renamed[new] = value
        return renamed

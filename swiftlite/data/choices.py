"""The choices of a multiple-choice question, and which of them a reference answer means."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from string import ascii_uppercase as LETTERS
from typing import Any, Self

from infer_engines.errors import InvalidRequestError
from swiftlite.data.cells import collection_in, is_blank, written_out
from swiftlite.data.columns import canonical

CHOICE_NAMES = ("choices", "options", "answer_choices", "answer_options")
FIRST_NUMBERS = {"answer_index": 0, "answer_number": 1}  # columns that give the right choice's position

_ONE_CHOICE = re.compile(r"(?:(?:choice|option|mc_answer)_?|op(?=[a-e]$))([a-j]|\d)")
_KEY = re.compile(r"\(?([A-Za-z]|\d+)[.)]?")


class UnclearReferenceError(InvalidRequestError):
    pass


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    keys: list[str]  # what the dataset calls each, if it names them
    were_listed: bool = False  # by the row's own prompt, which may ask for a choice's text

    @classmethod
    def in_cell(cls, cell: Any) -> Self | None:
        """MMLU's list, ARC's two lists, or MedQA's object. None for anything else."""
        cell = collection_in(cell)
        keys: Any = []
        if isinstance(cell, list) and all(isinstance(item, dict) and "text" in item for item in cell):
            cell = {name: [item.get(name) for item in cell] for name in ("text", "label")}
        if isinstance(cell, dict):
            keys, cell = (cell.get("label"), cell["text"]) if "text" in cell else (list(cell), list(cell.values()))
        if not (isinstance(cell, list) and isinstance(keys, list) and len(keys) in (0, len(cell))):
            return None
        if any(isinstance(item, list | dict) for item in cell) or not all(keys := list(map(_key_in, keys))):
            return None
        texts = list(map(written_out, cell))
        if keys:  # Arrow gives each row the keys of all the others
            keys, texts = [key for key, text in zip(keys, texts, strict=True) if text], list(filter(None, texts))
        return cls(_without_letters(texts), keys) if 1 < len(texts) <= len(LETTERS) else None

    @classmethod
    def in_columns(cls, cells: Mapping[str, Any], names: list[str]) -> Self | None:
        if len(names) == 1:
            return cls.in_cell(cells[names[0]])
        keyed = {_key_of_column(name): cells[name] for name in names}
        return cls.in_cell(dict(sorted(keyed.items()))) if "" not in keyed and len(keyed) == len(names) else None

    @property
    def lines(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def listed_in(self, prompt: str) -> Self | None:
        pairs = zip(LETTERS, self.texts, strict=False)
        has_all = all(re.search(rf"\b{letter}[.):]\s*{re.escape(text.strip())}", prompt) for letter, text in pairs)
        return replace(self, were_listed=True) if has_all else None

    def letter_for(self, column: str, label: Any, first: int | None) -> Any:
        """A reference that names no choice, such as a worked answer, stays as it is. `first` starts the count."""
        if isinstance(label, list):
            return [self.letter_for(column, each, first) for each in label]
        text = written_out(int(label) if isinstance(label, float) and label.is_integer() else label).strip()
        key = _key_in(text)
        by_text = [at for at, choice in enumerate(self.texts) if choice.strip() == text]
        if by_text and self.were_listed and first is None:
            return label
        if not key.isdecimal():
            keys = self.keys if key in self.keys else list(LETTERS[: len(self.texts)])
            found = [keys.index(key)] if key in keys and (text.isupper() or not by_text) else by_text
            return LETTERS[found[0]] if found else label
        if first is not None:
            found = [int(key) - first]
        elif key in self.keys:
            found = [self.keys.index(key), *by_text]
        else:
            found = by_text if int(key) > len(self.texts) else []
        if len(set(found)) != 1 or found[0] not in range(len(self.texts)):
            raise UnclearReferenceError(
                f"its {column} is {text}, which does not say for certain which choice is right. If it is a position, "
                f'pass --columns \'{{"{column}": "answer_index"}}\' to count from 0, or "answer_number" to count '
                "from 1. To score it as it is, list the choices yourself with --prompt_template"
            )
        return LETTERS[found[0]]


def choice_columns(cells: Mapping[str, Any]) -> list[str]:
    """One that has them all, or one for each. Bare letters must be capitals, since `a` and `b` are often operands."""
    names = [name for name, cell in cells.items() if not is_blank(cell)]
    whole = [name for name in names if canonical(name) in CHOICE_NAMES and collection_in(cells[name]) != []]
    each = [name for name in names if _key_of_column(name) and (len(name) > 1 or {"A", "B"} <= cells.keys())]
    return whole or (each if len(each) > 1 else [])


def _key_of_column(name: str) -> str:
    if match := _ONE_CHOICE.fullmatch(canonical(name)):
        return match[1].upper()
    return name if re.fullmatch("[A-J]", name) else ""


def _key_in(text: object) -> str:
    return match[1].upper() if len(text := str(text)) < 20 and (match := _KEY.fullmatch(text)) else ""


def _without_letters(texts: list[str]) -> list[str]:
    """AQuA's choices carry their own."""
    marks = [re.match(rf"\(?{letter}[.):]\s*(?=\S)", text) for letter, text in zip(LETTERS, texts, strict=False)]
    return [mark.string[mark.end() :] for mark in marks if mark] if all(marks) else texts

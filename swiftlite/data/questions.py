"""Writes a question from several columns: by a user's template, or else from the well-known ones."""

import re
from collections.abc import Mapping
from string import Formatter
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from swiftlite.data.cells import collection_in, is_blank, written_out
from swiftlite.data.choices import CHOICE_NAMES, Choices, choice_columns
from swiftlite.data.columns import canonical, cell_at, root_of

_CONTEXT_NAMES = ("context", "passage", "article", "paragraph", "story")
_PART_NAMES = ("instruction", "input", "question")
# In some datasets the question needs these, and in others they give the answer away or only say where it came from.
_DOUBTFUL = re.compile(
    r"contexts|passages|paragraphs|documents?|\w+_(context|passage)|background|evidence|hint|support|table|schema"
    r"|starter_code|endings|(distractor|incorrect_answer)_?1"
)
_ASK_FOR_A_LETTER = "Answer with the letter of the right choice, and nothing else."
_BRACES = "write a brace of its text twice, as in \\boxed{{}}"


class UnclearPromptError(Exception):
    """It refuses the whole job, since answers without these columns would pass for answers with them."""

    def __init__(self, names: list[str], state: str) -> None:
        super().__init__(
            f"{' and '.join(names)} may be part of the question, and {state}. Say what the model is shown with "
            f"--prompt_template, in which {{{names[0]}}} stands for that column. What it does not name is left out"
        )


class PromptTemplate:
    """Python's format string, with columns as its fields."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise checks.refusal("prompt_template", "text, such as '{context} {question}'", text)
        try:
            self._parts = list(Formatter().parse(text))
        except ValueError as error:
            raise InvalidRequestError(f"--prompt_template cannot be read ({error}): {_BRACES}") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in self._parts):
            raise InvalidRequestError(f"--prompt_template has braces around what is not a column's name: {_BRACES}")
        self.fields = [name for _, name, _, _ in self._parts if name]
        if not self.fields:
            raise InvalidRequestError("--prompt_template names no column, as {question} would")

    def cells_in(self, row: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {name: cell_at(row, name) for name in self.fields}
        except KeyError as error:
            raise InvalidRequestError(
                f"--prompt_template names {error.args[0]}, which it lacks: it has {', '.join(row)[:200]}"
            ) from None

    def fill(self, cells: Mapping[str, Any]) -> tuple[str, Choices | None]:
        """The question, and the choices that it lists by letter."""
        texts, listed = {}, None
        for name, cell in cells.items():
            choices = Choices.in_cell(cell) if canonical(name) in CHOICE_NAMES else None
            texts[name], listed = choices.lines if choices else written_out(cell), choices or listed
        if not any(texts.values()):
            raise InvalidRequestError("the columns that --prompt_template names are empty")
        return "".join(text + (texts[name] if name else "") for text, name, _, _ in self._parts), listed

    @property
    def columns(self) -> set[str]:
        return {*map(canonical, self.fields), *map(root_of, self.fields)}


def question_columns(cells: Mapping[str, Any]) -> list[str]:
    """The well-known ones that belong in the prompt beside the question."""
    return _context_columns(cells) + choice_columns(cells)


def whole_question(question: str, cells: Mapping[str, Any]) -> tuple[str, Choices | None]:
    """With its context before it and its choices after it, unless it has them already."""
    doubtful = [name for name in cells if _DOUBTFUL.fullmatch(canonical(name))]
    doubtful += [*"abcd"] if cells.keys() >= {*"abcd"} else []
    if doubtful := [name for name in doubtful if not _is_shown(cells[name], question)]:
        raise UnclearPromptError(doubtful, "not every dataset means it to be")
    contexts = [name for name in _context_columns(cells) if not _is_shown(cells[name], question)]
    paragraphs = [text for name in contexts for text in _paragraphs(name, cells[name])]
    if not (names := choice_columns(cells)):
        return "\n\n".join([*paragraphs, question]), None
    choices = Choices.in_columns(cells, names)
    listed = choices and choices.listed_in(question)
    if choices and not listed:
        return "\n\n".join([*paragraphs, question, choices.lines, _ASK_FOR_A_LETTER]), choices
    if not choices and not all(_is_shown(cells[name], question) for name in names):
        raise UnclearPromptError(names, "is not a plain list of 2 to 26 choices")
    return "\n\n".join([*paragraphs, question]), listed


def check_passed_over(question: str, cells: Mapping[str, Any]) -> None:
    """`cells` are those that are left once the question has been taken."""
    if names := [name for name in cells if canonical(name) in _PART_NAMES and not _is_shown(cells[name], question)]:
        raise UnclearPromptError(names, "the row has its question in another column")


def check_chat(text: str, cells: Mapping[str, Any]) -> Choices | None:
    """A chat is a finished prompt, so it must have its context and its choices. Gives those that it lists by letter."""
    names = choice_columns(cells)
    choices = Choices.in_columns(cells, names) if names else None
    parts = {name: cells[name] for name in question_columns(cells)}
    parts |= dict.fromkeys(names, choices.texts) if choices else {}
    if missing := [name for name, cell in parts.items() if not _is_shown(cell, text)]:
        raise UnclearPromptError(missing, "the row's chat does not have it")
    return choices and choices.listed_in(text)


def _context_columns(cells: Mapping[str, Any]) -> list[str]:
    return [name for name, cell in cells.items() if canonical(name) in _CONTEXT_NAMES and not is_blank(cell)]


def _is_shown(cell: Any, prompt: str) -> bool:
    items = found if isinstance(found := collection_in(cell), list) else [cell]
    return all(_has_text(prompt, written_out(item).strip()) for item in items)


def _has_text(prompt: str, text: str) -> bool:
    """A word or a number must stand alone, so that 12 does not pass for 1."""
    is_word = text.isascii() and text.isalnum()
    return text in prompt and (not is_word or bool(re.search(rf"\b{text}\b", prompt, re.ASCII)))


def _paragraphs(name: str, cell: Any) -> list[str]:
    items = found if isinstance(found := collection_in(cell), list) else [found]
    if not (isinstance(found, int | float) or all(isinstance(item, str) for item in items)):
        raise UnclearPromptError([name], "is not text")
    return list(filter(None, map(written_out, items)))

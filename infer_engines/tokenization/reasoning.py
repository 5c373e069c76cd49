"""The forms in which models think before they answer, and where in a text or in ids a thought starts and ends."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from infer_engines.errors import UnsupportedError
from infer_engines.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# At "start" a thought may yet open. "between" is after a thought, and before the next message's header is whole.
Phase = Literal["start", "thought", "between", "answer"]
Part = Literal["thought", "marker", "answer"]  # the white space around a thought counts as marker

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_ROLE_TAG = re.compile(r"<[^<>\s]*assistant[^<>\s]*>", re.IGNORECASE)  # some are not special tokens


@dataclass(frozen=True)
class ThoughtForm:
    open: str
    close: str
    # Where a thought is a message of its own: what starts the next one, and the headers that make it the answer.
    turn: str = ""
    headers: tuple[str, ...] = ()


THINK = ThoughtForm("<think>", "</think>")
FORMS = (
    ThoughtForm(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        (
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
        ),
    ),
    ThoughtForm("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtForm("<|content_thinking|>", "<|end_message|>", "<|message_model|>", ("<|content_text|>",)),  # Inkling
    ThoughtForm("to=self<|message|>", "<|eom|>", "<|start|>assistant", (" to=user<|message|>", "<|message|>")),  # Muse
    ThoughtForm("[THINK]", "[/THINK]"),  # Mistral
    THINK,
)


def form_in_template(tokenizer: PreTrainedTokenizerBase) -> ThoughtForm | None:
    template = str(tokenizer.chat_template)
    return next((form for form in FORMS if form.open in template or (not form.turn and form.close in template)), None)


def form_in_vocabulary(tokenizer: PreTrainedTokenizerBase) -> ThoughtForm | None:
    added = {str(token) for token in tokenizer.added_tokens_decoder.values()}
    return next((form for form in FORMS if added.issuperset(_TAG.findall(form.open + form.close))), None)


def split_text(text: str) -> tuple[str | None, str]:
    """A finished text's thought, if any, and its answer, which is empty after a thought that was cut off.

    It needs no prompt: a closing marker that nothing has opened ends a thought that the template opened.
    """
    for form in FORMS:
        opened_before = (form.close + form.turn) in text and form.open not in text.partition(form.close)[0]
        has_header = any(text.lstrip().startswith(header.lstrip()) for header in form.headers)
        parser = ThoughtParser(form, "thought" if opened_before and not has_header else "start")
        parts = parser.push(text) + parser.flush()
        if any(part != "answer" for part, _ in parts):
            thought, answer = ("".join(span for part, span in parts if part == kind) for kind in ("thought", "answer"))
            return thought or None, answer
    return None, text


class ThoughtParser:
    """Labels each character of a text that has its special tokens spelt out. How it arrives makes no difference.

    A thought opens only at the start, so an answer may quote the markers.
    """

    def __init__(self, form: ThoughtForm, phase: Phase = "start") -> None:
        self.phase: Phase = phase
        self._form = form
        self._held = ""
        self._after_marker = phase == "thought"

    @property
    def held(self) -> str:
        """The end of the text, which may yet become a marker."""
        return self._held

    def push(self, text: str) -> list[tuple[Part, str]]:
        self._held += text
        parts: list[tuple[Part, str]] = []
        while self._held and (found := self._next()):
            part, length = found
            if length:
                parts.append((part, self._held[:length]))
                self._held = self._held[length:]
        return parts

    def flush(self) -> list[tuple[Part, str]]:
        held, self._held = self._held, ""
        if self.phase == "start":
            return [("answer", held)] if held else []
        return [("thought" if self.phase == "thought" and held.strip() else "marker", held)] if held else []

    def _next(self) -> tuple[Part, int] | None:
        """What the held text starts with. None if only more text can tell."""
        if self.phase in ("start", "between"):
            return self._next_header()
        if self._after_marker:
            if spaces := len(self._held) - len(self._held.lstrip()):
                return "marker", spaces
            if self.phase == "thought" and self._held.startswith(self._form.open):  # the template's, once more
                return "marker", len(self._form.open)
            if self.phase == "thought" and self._form.open.startswith(self._held):
                return None
            self._after_marker = False
        return ("answer", len(self._held)) if self.phase == "answer" else self._next_of_thought()

    def _next_header(self) -> tuple[Part, int] | None:
        form, text = self._form, self._held.lstrip()
        spaces = len(self._held) - len(text)
        follows: dict[str, Phase] = {form.open: "thought", **{header.lstrip(): "answer" for header in form.headers}}
        if self.phase == "between":
            follows[form.turn] = "between"
        for marker, phase in follows.items():
            if text.startswith(marker):
                self.phase, self._after_marker = phase, phase == "thought"
                return "marker", spaces + len(marker)
        if any(marker.startswith(text) for marker in follows):
            return None
        self.phase, self._after_marker = "answer", False
        return "answer", len(self._held)

    def _next_of_thought(self) -> tuple[Part, int] | None:
        held, close = self._held, self._form.close
        end = held.find(close)
        is_closed = end >= 0
        if not is_closed:
            end = held.find(close[0], max(len(held) - len(close), 0))
            while end >= 0 and not close.startswith(held[end:]):
                end = held.find(close[0], end + 1)
        if length := len((held if end < 0 else held[:end]).rstrip()):
            return "thought", length
        if not is_closed:
            return None
        self.phase, self._after_marker = "between" if self._form.turn else "answer", True
        return "marker", end + len(close)


class Reasoning:
    """How one tokenizer's model thinks. One that names no form, such as a base model, is taken to use `<think>`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary) -> None:
        named = form_in_template(tokenizer)
        self.is_in_template = named is not None
        self.form = form = named or form_in_vocabulary(tokenizer) or THINK
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        markers = "".join([form.open, form.close, form.turn, *form.headers])
        self._turn_ids = {token_id for text, token_id in vocabulary.special_id_of.items() if text not in markers}

    @cached_property
    def closings(self) -> list[tuple[int, ...]]:
        """The first leaves the model free to call a tool. The second is for one that starts another thought instead."""
        tokenizer, form = copy.deepcopy(self._tokenizer), self.form  # `encode` resets a truncation that others may use
        texts = form.close + form.turn, "".join([form.close, form.turn, *form.headers[:1]])
        closings = [tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
        if texts[1] not in "".join(map(self.text_of, closings[1])):
            raise UnsupportedError(f"max_reasoning_tokens needs a tokenizer that can write {texts[1]!r}")
        return closings

    def text_of(self, token_id: int) -> str:
        return self._vocabulary.piece(token_id).decode(errors="replace")

    def begun(self, prompt: Sequence[int]) -> list[str]:
        """The texts of the prompt's last tokens, if they open a thought, or close one and add no answer."""
        start = next((at + 1 for at in reversed(range(len(prompt))) if prompt[at] in self._turn_ids), 0)
        texts = [*map(self.text_of, prompt[start:])]
        tail, form = "".join(texts), self.form
        before, marker, after = tail.rpartition(form.open)
        # In raw text, a sentence may merely name the marker.
        is_named = not start and not form.turn and after.strip() and before.rstrip(" ")[-1:] not in "\n:>"
        answers = any(part == "answer" for part, _ in ThoughtParser(form).push(marker + after))
        if not marker or is_named or answers or _ROLE_TAG.search(after):
            return [form.open + form.close] if not form.turn and tail.rstrip().endswith(form.close) else []
        first, skipped = 0, len(before)
        while skipped >= len(texts[first]):
            first, skipped = first + 1, skipped - len(texts[first])
        return [texts[first][skipped:], *texts[first + 1 :]]

    def follow(self, prompt: Sequence[int], budget: int | None = None) -> Thought:
        thought, texts = Thought(self.form, budget, [] if budget is None else self.closings), self.begun(prompt)
        for token_id, text in zip(prompt[len(prompt) - len(texts) :], texts, strict=True):
            thought.advance(token_id, text)
        return thought


class Thought:
    """Follows one sample's ids. The budget counts the prompt's part of a thought too."""

    def __init__(self, form: ThoughtForm, budget: int | None, closings: Sequence[tuple[int, ...]]) -> None:
        self._budget, self._closings = budget, closings
        self._parser = ThoughtParser(form)
        self._tokens = 0
        self._has_just_opened = self._was_closed = False
        self._closing: tuple[int, ...] = ()  # the ids still to be forced

    @property
    def phase(self) -> Phase:
        return self._parser.phase

    @property
    def held(self) -> str:
        return self._parser.held

    @property
    def forced_id(self) -> int | None:
        """What the next token must be, once the budget is spent."""
        return self._closing[0] if self._closing else None

    def copy(self) -> Thought:
        twin = copy.copy(self)
        twin._parser = copy.copy(self._parser)  # noqa: SLF001
        return twin

    def push(self, token_id: int, vocabulary: Vocabulary) -> None:
        """It keeps no vocabulary, since it travels with a job to other processes."""
        if self._closing or self.phase != "answer":
            self.advance(token_id, vocabulary.piece(token_id).decode(errors="replace"))

    def advance(self, token_id: int, text: str) -> None:
        was_open = self.phase == "thought"
        self._parser.push(text)
        # The line break after the marker is the template's with some models, and their own with others.
        self._tokens += was_open and not (self._has_just_opened and text.isspace())
        self._has_just_opened = not was_open
        self._was_closed |= self._closing == (token_id,)
        self._closing = self._closing[1:] if token_id == self.forced_id else ()
        if self._budget is not None and self._tokens >= self._budget and self.phase == "thought" and not self._closing:
            self._closing = self._closings[self._was_closed]

"""Divides one sample's text, as it is written, into the fields of a message: its thought, its calls and the rest."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby

from infer_engines.responses import FinishReason, Message
from infer_engines.tokenization.reasoning import Part, ThoughtForm, ThoughtParser
from infer_engines.tokenization.tool_calls import CallReader, Pieces, ToolCall
from infer_engines.tokenization.vocabulary import Detokenizer, Vocabulary


class SpecialTokens:
    """Puts the hidden tokens back into an answer's text, since markers and delimiters are often among them."""

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], *, continues_text: bool) -> None:
        self._vocabulary, self._hidden = vocabulary, hidden
        self._detokenizer = Detokenizer(vocabulary, continues_text=continues_text)
        self._waiting: deque[tuple[int, str]] = deque()  # a token's place in the text, and its spelling
        self._written = self._released = 0  # they differ by the text that may yet become a stop string

    def pieces(self, token_id: int | None, text: str) -> Pieces:
        if token_id in self._hidden:  # it comes after a character that was left unfinished
            place = self._written + len(self._detokenizer.held())
            self._waiting.append((place, self._vocabulary.decode([token_id])))
        elif token_id is not None:
            self._written += len(self._detokenizer.push(token_id))
        pieces = []
        while self._waiting and self._waiting[0][0] <= self._released + len(text):
            place, spelling = self._waiting.popleft()
            cut = max(place - self._released, 0)
            pieces += [(text[:cut], False), (spelling, True)]
            text, self._released = text[cut:], self._released + cut
        self._released += len(text)
        return [*pieces, (text, False)]


class MessageReader:
    """`begun` is the prompt's part of a thought. Unless it `splits`, the thought stays in the content."""

    def __init__(
        self, specials: SpecialTokens, form: ThoughtForm, begun: str, calls: CallReader | None, *, splits: bool
    ) -> None:
        self._specials, self._calls, self._splits = specials, calls, splits
        self._parser = ThoughtParser(form)
        self._old = len(begun) - sum(len(span) for _, span in self._parser.push(begun))  # the parser holds these back
        self._hidden = [True] * self._old  # for each character that it holds

    def push(self, token_id: int | None, text: str, finish_reason: FinishReason | None, *, is_cut: bool) -> Message:
        """Takes a token and the text that came out with it. `is_cut` is whether a stop string has ended the text."""
        thought = content = ""
        for_calls: Pieces = []
        for part, piece, hidden in self._labelled(self._specials.pieces(token_id, text), finish_reason is not None):
            if self._calls and part != "thought":  # a model's `response_template` may wait for the markers
                for_calls.append((piece, hidden or part == "marker"))
            if hidden or (self._calls and part == "answer"):
                continue
            if part == "answer" or not self._splits:
                content += piece
            elif part == "thought":
                thought += piece
        calls: list[ToolCall] = []
        if self._calls:
            prose, calls = self._calls.push(for_calls, finish_reason, is_cut=is_cut)
            content += prose
        return Message("assistant", content, calls or None, thought or None)

    def _labelled(self, pieces: Pieces, ends: bool) -> Sequence[tuple[Part, str, bool]]:
        parts: list[tuple[Part, str]] = []
        for piece, hidden in pieces:
            self._hidden += [hidden] * len(piece)
            parts += self._parser.push(piece)
        labelled = []
        for part, span in [*parts, *self._parser.flush()] if ends else parts:
            flags, self._hidden = self._hidden[: len(span)], self._hidden[len(span) :]
            start = min(self._old, len(span))
            self._old -= start
            for hidden, run in groupby(flags[start:]):
                end = start + len([*run])
                labelled.append((part, span[start:end], hidden))
                start = end
        return labelled

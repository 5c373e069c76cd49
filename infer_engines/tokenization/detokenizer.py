"""Turns ids into text one at a time, at a cost that does not grow with the answer."""

from collections.abc import Sequence

from infer_engines.tokenization.vocabulary import REPLACEMENT, Vocabulary

_CHARACTER_TOKENS = 4  # a UTF-8 character spans at most this many tokens
_MAX_PENDING = 4 * _CHARACTER_TOKENS


class Detokenizer:
    """Decodes a short window: the tokens that gave the last text, as context, and those that are still pending."""

    def __init__(self, vocabulary: Vocabulary, *, continues_text: bool) -> None:
        self._decode = vocabulary.decode
        self._set_context(vocabulary.some_word if continues_text else ())

    def push(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._pending_text()
        whole = text.rstrip(REPLACEMENT)  # the next token may complete a character
        if text and whole == text:
            fresh = text[self._released :]
            self._set_context(self._pending)
            return fresh
        if len(self._pending) >= _MAX_PENDING:
            return self._shorten(text)
        fresh = whole[self._released :]
        self._released += len(fresh)
        return fresh

    def flush(self) -> str:
        """The text still held back, which is a character that the answer ended inside."""
        fresh = self._pending_text()[self._released :] if self._pending else ""
        self._released += len(fresh)
        return fresh

    def _set_context(self, token_ids: Sequence[int]) -> None:
        self._context = token_ids
        self._context_text = self._decode(token_ids)
        self._pending: list[int] = []
        self._released = 0  # characters of the pending text

    def _pending_text(self) -> str:
        text = self._decode([*self._context, *self._pending])
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # A byte-fallback decoder replaces a whole run of bytes when one is invalid, the context's too.
        return self._decode(self._pending)

    def _shorten(self, text: str) -> str:
        """No token has ended on a character's edge for long. All but the last character is settled by now."""
        fresh = text[self._released : -1]
        tail = self._pending[-_CHARACTER_TOKENS:]
        self._set_context(())
        self._pending = tail
        self._released = max(len(self._pending_text()) - 1, 0)
        return fresh

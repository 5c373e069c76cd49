"""What a tokenizer's ids mean as text and as bytes, also one at a time as an answer grows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REPLACEMENT = "\ufffd"  # what a decoder prints for bytes that are not, or not yet, a character

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CHARACTER_TOKENS = 4  # a UTF-8 character spans at most this many tokens
_MAX_PENDING = 4 * _CHARACTER_TOKENS


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        candidates = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        skipped = [token_id for token_id in candidates if not tokenizer.decode([token_id], skip_special_tokens=True)]
        self.special_ids = frozenset(token_id for token_id in skipped if self.decode([token_id]))
        self.special_id_of = {self.decode([token_id]): token_id for token_id in self.special_ids}
        # Decoding after some word keeps the leading space that a SentencePiece decoder strips at the start.
        self.some_word: tuple[int, ...] = tuple(tokenizer.encode("a", add_special_tokens=False))
        self._pieces: dict[int, bytes] = {}

    def decode(self, token_ids: Sequence[int]) -> str:
        # The clean-up rewrites earlier text (" ." becomes "."), so that no stream could add up to it.
        return str(
            self._tokenizer.decode(list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )

    def piece(self, token_id: int) -> bytes:
        """The bytes that one token adds in mid-text. They may be part of a character."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self._read_piece(token_id)
        return self._pieces[token_id]

    def _read_piece(self, token_id: int) -> bytes:
        spelling = self._tokenizer.convert_ids_to_tokens(token_id) if token_id < len(self._tokenizer) else None
        if not isinstance(spelling, str):
            return spelling or b""
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        text = self.decode([*self.some_word, token_id]).removeprefix(self.decode(self.some_word))
        if REPLACEMENT in text and all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()


class Detokenizer:
    """Decodes a short window, at a steady cost: the tokens that gave the last text, and those still pending."""

    def __init__(self, vocabulary: Vocabulary, *, continues_text: bool) -> None:
        self._decode, self._piece = vocabulary.decode, vocabulary.piece
        self._set_context(vocabulary.some_word if continues_text else ())

    def push(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._pending_text()
        whole = text.rstrip(REPLACEMENT)  # the next token may complete a character
        # The text may also have a U+FFFD of its own.
        if text and (whole == text or b"".join(map(self._piece, self._pending)).endswith(REPLACEMENT.encode())):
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

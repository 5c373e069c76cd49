"""What a tokenizer's ids mean as text and as bytes, also one at a time as an answer grows."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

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


def _rust_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Any:
    """The one behind `tokenizer`, if `decode` only passes the call on. Calling it directly is several times as fast."""
    from transformers import PreTrainedTokenizerFast

    methods = {name: getattr(getattr(tokenizer, name, None), "__func__", None) for name in ("decode", "_decode")}
    is_plain = all(method is getattr(PreTrainedTokenizerFast, name) for name, method in methods.items())
    return tokenizer.backend_tokenizer if is_plain else None


def _concatenates(decoder: Any) -> bool:
    """Whether a token that is whole characters adds the same text after any other."""
    if decoder is None:
        return True  # tokens are joined by spaces
    try:
        state = json.loads(decoder.__getstate__())
    except Exception:  # tokenizers raises no narrower kind for a decoder written in Python
        return False
    steps = state.get("decoders", [state])
    kinds = [step["type"] for step in steps]
    if kinds[-1:] == ["Strip"] and steps[-1]["start"] <= 1 and not steps[-1]["stop"]:  # the text's first space
        kinds.pop()
    return kinds in (["ByteLevel"], ["Metaspace"], ["Replace", "ByteFallback", "Fuse"])


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._rust = tokenizer, _rust_tokenizer(tokenizer)
        candidates = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        skipped = [token_id for token_id in candidates if not tokenizer.decode([token_id], skip_special_tokens=True)]
        self.special_ids = frozenset(token_id for token_id in skipped if self.decode([token_id]))
        self.special_id_of = {self.decode([token_id]): token_id for token_id in self.special_ids}
        # Decoding after some word keeps the leading space that a SentencePiece decoder strips at the start.
        self.some_word: tuple[int, ...] = tuple(tokenizer.encode("a", add_special_tokens=False))
        self._pieces: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}
        self._concatenates = bool(self.some_word) and self._rust is not None and _concatenates(self._rust.decoder)

    def decode(self, token_ids: Sequence[int]) -> str:
        if self._rust is not None:
            return str(self._rust.decode(list(token_ids), skip_special_tokens=False))
        # The clean-up rewrites earlier text (" ." becomes "."), so that no stream could add up to it.
        return str(
            self._tokenizer.decode(list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )

    def piece(self, token_id: int) -> bytes:
        """The bytes that one token adds in mid-text. They may be part of a character."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self._read_piece(token_id)
        return self._pieces[token_id]

    def pieces(self, token_ids: Iterable[int]) -> dict[int, bytes]:
        return {token_id: self.piece(token_id) for token_id in set(token_ids)}

    def fixed_text(self, token_id: int) -> str:
        """What a token adds after any whole character. Empty if that can depend on its neighbours."""
        if (text := self._texts.get(token_id)) is None:
            text = self._texts[token_id] = self._read_fixed_text(token_id) if self._concatenates else ""
        return text

    def _read_fixed_text(self, token_id: int) -> str:
        text = self._text_after_word(token_id)
        return "" if REPLACEMENT in text or _BYTE_TOKEN.fullmatch(self._rust.id_to_token(token_id) or "") else text

    def _text_after_word(self, token_id: int) -> str:
        return self.decode([*self.some_word, token_id]).removeprefix(self.decode(self.some_word))

    def _read_piece(self, token_id: int) -> bytes:
        spelling = self._tokenizer.convert_ids_to_tokens(token_id) if token_id < len(self._tokenizer) else None
        if not isinstance(spelling, str):
            return spelling or b""
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        text = self._text_after_word(token_id)
        if REPLACEMENT in text and all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()


class Detokenizer:
    """Decodes a short window, at a steady cost: the tokens that gave the last text, and those still pending.

    Most tokens of most tokenizers have a fixed text, and need no decoding.
    """

    _context: Sequence[int]
    _released: int  # characters of the pending text

    def __init__(self, vocabulary: Vocabulary, *, continues_text: bool) -> None:
        self._decode, self._piece, self._fixed_text = vocabulary.decode, vocabulary.piece, vocabulary.fixed_text
        self._set_context(vocabulary.some_word if continues_text else ())

    def push(self, token_id: int) -> str:
        if self._context and not self._pending and (text := self._fixed_text(token_id)):
            self._context = (token_id,)
            return text
        if not self._pending:
            self._context_text = self._decode(self._context)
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

    def push_all(self, token_ids: Sequence[int]) -> str:
        """The same as a `push` of each, but it joins a run of tokens with fixed texts without a call for each."""
        fixed = {token_id: self._fixed_text(token_id) for token_id in set(token_ids)}
        texts = [fixed[token_id] for token_id in token_ids] + [""]
        at = 0
        while at < len(token_ids):
            if texts[at] and self._context and not self._pending:
                at = texts.index("", at)
                self._context = (token_ids[at - 1],)
            else:
                texts[at] = self.push(token_ids[at])
                at += 1
        return "".join(texts)

    def held(self) -> str:
        """The text still held back, which is an unfinished character."""
        return self._pending_text()[self._released :] if self._pending else ""

    def flush(self) -> str:
        fresh = self.held()
        self._released += len(fresh)
        return fresh

    def _set_context(self, token_ids: Sequence[int]) -> None:
        self._context = token_ids
        self._context_text = ""  # decoded once a token is pending
        self._pending: list[int] = []
        self._released = 0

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

"""Compiles grammars for one tokenizer, within limits, and keeps the latest."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from infer_engines.errors import InvalidRequestError, UnsupportedError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from transformers import PreTrainedTokenizerBase

_KEPT_GRAMMARS = 64
_MAX_ERROR_CHARACTERS = 600  # llguidance quotes the grammar


@dataclass(frozen=True)
class Constraint:
    """A job's grammar, and what may come before it: a thought, and the markers around that."""

    lark: str
    end_id: int  # llguidance's EOS. It ends an answer that cannot go on, even with `ignore_eos`
    phase: str = "answer"  # at the end of the prompt, as in `tokenization.reasoning`
    markers: Mapping[str, Mapping[tuple[int, ...], str]] = field(default_factory=dict)  # from a phase to the next
    close: bytes = b""  # what ends a thought
    tail: bytes = b""  # the end of the prompt, in which `close` may have begun
    compiled: Grammar | None = field(default=None, compare=False)  # another process compiles its own

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"compiled": None}


class Grammar:
    def __init__(self, lark: str, tokens: Tokens) -> None:
        self._lark, self.tokens = lark, tokens
        self.compilations = 0
        self.compile()

    def compile(self) -> None:
        """Its parsers share one lexer, which grows with use, and which stays broken once it has passed a limit."""
        from llguidance import LLMatcher, LLParserLimits

        parser = LLMatcher(self.tokens.tokenizer, self._lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        parser.compute_bitmask()
        if fault := error_of(parser) or "\n".join(parser.get_grammar_warnings())[:_MAX_ERROR_CHARACTERS]:
            raise InvalidRequestError(fault)
        self._unused = parser
        self.compilations += 1

    def parser(self) -> LLMatcher:
        return self._unused.deep_copy()

    @cached_property
    def needs_tokenizer(self) -> bool:
        """Whether it names special tokens."""
        from llguidance import LLMatcher

        return bool(LLMatcher.validate_grammar(self._lark))


def error_of(parser: LLMatcher) -> str:
    return parser.get_error()[:_MAX_ERROR_CHARACTERS].strip()


class Tokens:
    """A vocabulary as llguidance reads it."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self.overshooting = cache(self._overshooting)
        self._with_text_after = cache(self._find_with_text_after)

    def _overshooting(self, close: bytes, begun: int) -> list[int]:
        """The ids that would finish `close`, of which `begun` bytes are written, and go on with more than spaces."""
        pieces = self._with_text_after(close[-1:]).items()
        return [token_id for token_id, piece in pieces if (close[:begun] + piece).partition(close)[2].strip()]

    def _find_with_text_after(self, byte: bytes) -> dict[int, bytes]:
        pieces = (self.tokenizer.decode_bytes([token_id]) for token_id in range(self.tokenizer.vocab_size))
        return {token_id: piece for token_id, piece in enumerate(pieces) if byte in piece[:-1]}


class Grammars:
    """For any thread. llguidance compiles without the GIL, so one thread's grammar holds up no other."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.Lock()
        self._tokens: Tokens | None = None
        self._kept = lru_cache(_KEPT_GRAMMARS)(Grammar)

    def compile(self, lark: str) -> Grammar:
        with self._lock:
            if self._tokens is None:
                self._tokens = Tokens(self._read_tokenizer())
        return self._kept(lark, self._tokens)

    def _read_tokenizer(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self._tokenizer, max(self._vocab_size, len(self._tokenizer)))
        except (TypeError, ValueError) as error:
            raise UnsupportedError(
                f"a constraint needs a fast tokenizer that can spell any byte: {str(error)[:_MAX_ERROR_CHARACTERS]}"
            ) from None

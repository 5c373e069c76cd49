"""Follows one sample through its thought and its grammar, and says which ids may come next."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from infer_engines.errors import SwiftliteError
from infer_engines.sampling.constraints.grammars import Constraint, Grammar, error_of

Bitmask = NDArray[np.uint8]  # a bit for each id, the lowest first. Ids past its end are not allowed

NOTHING: Bitmask = np.zeros(0, np.uint8)


class Matcher:
    """In the phases before and after a thought, a marker and the grammar compete until the ids fit only one."""

    _read: int  # tokens of the answer

    def __init__(self, constraint: Constraint, grammar: Grammar, stop_ids: Sequence[int]) -> None:
        self._constraint, self.grammar, self._stop_ids = constraint, grammar, stop_ids
        self._tokenizer = tokenizer = grammar.tokens.tokenizer
        self._ending_ids = [*stop_ids, constraint.end_id]
        # The grammar could take these for text, and the answer would end unfinished.
        self.text_stop_ids = [token_id for token_id in self._ending_ids if not tokenizer.is_special_token(token_id)]
        self.error = ""
        self._restart()

    @property
    def is_fresh(self) -> bool:
        """Whether the grammar has read nothing, and no marker is begun."""
        return not self._taken

    def copy(self) -> Matcher:
        other = copy.copy(self)
        other._parser = self._parser.deep_copy()  # noqa: SLF001
        return other

    def allowed(self, token_ids: Sequence[int], answered: int, *, may_stop: bool) -> Bitmask | int:
        """`token_ids` ends in the `answered` ids of the answer."""
        self.read(token_ids, answered)
        allowed = self._allowed(may_stop)
        if self._parser.is_error() and not self.error:  # other samples may have filled the lexer
            self._recompile()
            self.read(token_ids, answered)
            allowed = self._allowed(may_stop)
            self.error = error_of(self._parser)
        return NOTHING if self.error else allowed

    def read(self, token_ids: Sequence[int], answered: int) -> None:
        if answered < self._read:
            self._restart()
        for token_id in token_ids[len(token_ids) - answered + self._read :]:
            self._push(token_id)
        self._read = answered

    def _recompile(self) -> None:
        try:
            if self._compilation == self.grammar.compilations:  # or another sample has just seen to it
                self.grammar.compile()
        except SwiftliteError:  # it has compiled before, so this is a lack of resources, and the old error stands
            return
        self._restart()

    def _restart(self) -> None:
        self._read = 0
        self._enter(self._constraint.phase, self._constraint.tail)

    def _enter(self, phase: str, tail: bytes = b"") -> None:
        self.phase, self._compilation, self._parser = phase, self.grammar.compilations, self.grammar.parser()
        self._markers = self._constraint.markers.get(phase, {})  # what is left of those that still fit
        self._fits_grammar, self._taken, self._names_token = True, 0, False
        self._tail = tail

    def _push(self, token_id: int) -> None:
        if self.phase == "thought":
            close, text = self._constraint.close, self._tail + self._tokenizer.decode_bytes([token_id])
            self._tail = text[-len(close) :]
            if close in text:
                self._enter("between")
            return
        self._taken += 1
        self._markers = {ids[1:]: phase for ids, phase in self._markers.items() if ids[0] == token_id}
        if not self._markers:
            self.phase = "answer"
            self._parser.consume_token(token_id)
            return
        self._fits_grammar = self._fits_grammar and self._parser.try_consume_tokens([token_id]) == 1
        self._names_token |= self._tokenizer.is_special_token(token_id)
        if () in self._markers:
            if self._fits_grammar and self._names_token:  # the grammar spells the marker out itself
                self.phase, self._markers = "answer", {}
            else:
                self._enter(self._markers[()])

    def _allowed(self, may_stop: bool) -> Bitmask | int:
        if self.phase == "thought":
            return self._in_thought()
        mask = np.frombuffer(self._parser.compute_bitmask(), np.uint8).copy()
        if not self._fits_grammar:
            mask[:] = 0
        elif self._parser.is_accepting():
            _clear(mask, self._ending_ids)
            if not (mask.any() or self._markers or (may_stop and self._stop_ids)):
                return self._ending_ids[0]  # whatever would hold the end back
            _set(mask, self._stop_ids)
        else:
            _clear(mask, self.text_stop_ids)
        _set(mask, [ids[0] for ids in self._markers])
        return mask

    def _in_thought(self) -> Bitmask:
        """Anything but to end without an answer, or to start the answer inside the token that ends the thought."""
        close = self._constraint.close
        begun = next(length for length in reversed(range(len(close))) if self._tail.endswith(close[:length]))
        mask = np.full(-(-self._tokenizer.vocab_size // 8), 255, np.uint8)
        _clear(mask, [*self._ending_ids, *self.grammar.tokens.overshooting(close, begun)])
        return mask


def has(allowed: Bitmask | int | None, token_id: int) -> bool:
    if allowed is None or isinstance(allowed, int):
        return allowed in (None, token_id)
    return token_id < 8 * len(allowed) and bool(allowed[token_id >> 3] >> (token_id & 7) & 1)


def _set(mask: Bitmask, token_ids: Iterable[int]) -> None:
    for token_id in token_ids:
        mask[token_id >> 3] |= 1 << (token_id & 7)


def _clear(mask: Bitmask, token_ids: Iterable[int]) -> None:
    for token_id in token_ids:
        mask[token_id >> 3] &= 255 ^ 1 << (token_id & 7)

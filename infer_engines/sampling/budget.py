"""Closes a sample's thought once it has `max_reasoning_tokens` tokens."""

import copy
from collections.abc import Sequence

from infer_engines.tokenization.reasoning import Thought
from infer_engines.tokenization.vocabulary import Vocabulary


class Budget:
    def __init__(self, after_prompt: Thought, vocabulary: Vocabulary) -> None:
        self._after_prompt, self._vocabulary = after_prompt, vocabulary
        self._thought, self._read = after_prompt.copy(), 0

    def copy(self) -> "Budget":
        other = copy.copy(self)
        other._thought = self._thought.copy()  # noqa: SLF001
        return other

    def forced_id(self, token_ids: Sequence[int], answered: int) -> int | None:
        """`token_ids` ends in the `answered` ids of the answer."""
        if answered < self._read:  # the backend has taken tokens back
            self._thought, self._read = self._after_prompt.copy(), 0
        for token_id in token_ids[len(token_ids) - answered + self._read :]:
            self._thought.push(token_id, self._vocabulary)
        self._read = answered
        return self._thought.forced_id

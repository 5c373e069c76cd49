"""Where a response's reasoning ends and its final answer starts."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from infer_engines.responses import Choice
from infer_engines.tokenization.reasoning import THINK, Reasoning, ThoughtParser, split_text
from infer_engines.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# After a preamble or another thought. In the middle of a line, the marker is only being named.
_LATER_THOUGHT = re.compile(rf"^ *{THINK.open}.*?(?:{THINK.close}\s*|\Z)", re.MULTILINE | re.DOTALL)


def without_thoughts(text: str) -> str:
    return _LATER_THOUGHT.sub("", split_text(text)[1])


def starts_in_a_thought(text: str) -> bool:
    """It closes a thought that it did not open, so the template did."""
    thought, close, _ = text.partition(THINK.close)
    return bool(close) and THINK.open not in thought


class ThoughtFinder:
    """Reads the ids, since the text lacks a marker that is in the prompt or is a special token."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._reasoning = Reasoning(tokenizer, Vocabulary(tokenizer))

    def answer_length(self, prompt: Sequence[int], choice: Choice) -> int | None:
        """How many of the text's last characters are the final answer. None if there is no thought."""
        text, form = choice.text, self._reasoning.form
        count, has_answer = self._tokens_before_answer(prompt, choice.token_ids)
        if not count:
            return len(split_text(text)[1]) if starts_in_a_thought(text) else None
        if not has_answer:
            return 0
        if form.close in text:
            return len(split_text(text)[1] if form.turn else text.partition(form.close)[2].lstrip())
        ids = choice.token_ids[:count]
        thought = str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        return len(text.lstrip()[len(thought.lstrip()) :].lstrip())

    def _tokens_before_answer(self, prompt: Sequence[int], token_ids: Sequence[int]) -> tuple[int, bool]:
        parser, count = ThoughtParser(self._reasoning.form), 0
        parser.push("".join(self._reasoning.begun(prompt)))
        for number, token_id in enumerate(token_ids, 1):
            parts = parser.push(self._reasoning.text_of(token_id))
            if any(part == "answer" for part, _ in parts):
                return count, True
            if parts or parser.phase == "thought":
                count = number
        return count, False

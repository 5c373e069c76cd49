"""Whether two texts give the same mathematical answer, by math-verify."""

import re
import threading
from functools import lru_cache
from typing import Any

_SECONDS = 5
_FINAL_LINE = re.compile(r"^####(.+)\s*\Z", re.MULTILINE)  # GSM8K's solutions end so
_PROSE_OR_DELIMITED = re.compile(r"\$|\\boxed|\\[(\[]|\n|(?<![\\{a-zA-Z])[^\W\d_]{2}")


class MathJudge:
    def __init__(self, math_verify: Any) -> None:
        self._library = math_verify
        # Its time limit is an alarm, which only the main thread can set.
        self._seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
        self._answer_in = lru_cache(maxsize=4096)(self._extract)

    def is_right(self, label: str, response: str) -> bool:
        final = _FINAL_LINE.search(label)
        label = (final[1] if final else label).strip()
        return self._equal(self._answer_in(label) or self._answer_in(f"${label}$"), self._answer_in(response))

    def same(self, one: str, other: str) -> bool:
        return self._equal(self._answer_in(one), self._answer_in(other))

    def _extract(self, text: str) -> Any:
        text = text.strip()
        # LaTeX is found only between delimiters, which a bare answer such as 2\pi lacks.
        marked = text if _PROSE_OR_DELIMITED.search(text) else f"${text.removesuffix('.')}$"
        return self._library.parse(marked, parsing_timeout=self._seconds)

    def _equal(self, one: Any, other: Any) -> bool:
        return bool(self._library.verify(one, other, timeout_seconds=self._seconds))

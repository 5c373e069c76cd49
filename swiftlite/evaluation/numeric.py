"""Whether two texts give the same mathematical answer, by math-verify."""

import re
import threading
from functools import lru_cache, partial
from typing import Any

_SECONDS = 5
_FINAL_LINE = re.compile(r"^####(.+)\s*\Z", re.MULTILINE)  # GSM8K's solutions end so
_PROSE = re.compile(
    r"""
      \$ | \\boxed | \\[(\[] | \n           # its mathematics is marked, or it has several lines
    | (?<![\\{\w]) [a-z]{2,} [:,]? \s+ -?[\w\\]  # a word, then more
    | \d \s+ (?: \d | [a-z]{2} )            # a number, then another or a word
    | (?<!\{) [^\W\x00-\x7f]{2} (?![^{]*\})  # a word of another script
    """,
    re.VERBOSE | re.IGNORECASE,
)
_DECORATED = re.compile(r"\*\*|\A[-*] |: |!\Z")  # in a response, these are no operators


class MathJudge:
    def __init__(self, math_verify: Any) -> None:
        self._library = math_verify
        # Its time limit is an alarm, which only the main thread can set.
        self._seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
        self._parse = lru_cache(maxsize=4096)(partial(math_verify.parse, parsing_timeout=self._seconds))

    def is_right(self, label: str, response: str) -> bool:
        final = _FINAL_LINE.search(label)
        label = (final[1] if final else label).strip()
        reference = (_PROSE.search(label) and self._parse(label)) or self._parse(_delimited(label))
        return label == response.strip() or self._equal(reference, self._answer_in(response))

    def same(self, one: str, other: str) -> bool:
        return self._equal(self._answer_in(one), self._answer_in(other))

    def _answer_in(self, response: str) -> Any:
        text = response.strip()
        return self._parse(text if _PROSE.search(text) or _DECORATED.search(text) else _delimited(text))

    def _equal(self, one: Any, other: Any) -> bool:
        return bool(self._library.verify(one, other, timeout_seconds=self._seconds))


def _delimited(text: str) -> str:
    """LaTeX is found only between delimiters, which a bare answer lacks."""
    return f"${text.removesuffix('.')}$"

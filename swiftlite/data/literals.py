"""The lists and objects that a table's cells spell: in JSON, as Python prints them, or as NumPy does.

`ast.literal_eval` will not do. It joins the strings of NumPy's `['a' 'b']`, and takes 250 times a list's size.
"""

import ast
import contextlib
import json
import re
from typing import Any

from infer_engines.errors import InvalidRequestError
from swiftlite.data.rows import MAX_DEPTH, TOO_DEEP, jsonable

_TOKEN = re.compile(
    r"""(?P<gap>\s*)(?:
        (?P<text>[bu]?(?:'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"))
        | (?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
        | (?P<call>(?:array|np\.\w+)\()
        | (?P<other>\.\.\.|-?\w+|\S|\Z)
    )""",
    re.VERBOSE,
)
_ARRAY_END = re.compile(r"""(?:,\s*(?:shape=\([\d, ]*\)|dtype=[\w'<>|\[\]]+))*\)""")
_WORDS = {"None": None, "True": True, "False": False, "nan": None, "inf": None, "-inf": None, "...": ...}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def parse_literal(text: str) -> Any:
    """The value in JSON's own types, or the text itself if it spells none."""
    with contextlib.suppress(ValueError, RecursionError):
        return jsonable(json.loads(text))
    try:
        return jsonable(_Parser(text).whole())
    except _CutShortError:
        raise
    except (ValueError, SyntaxError):
        return text


class _CutShortError(InvalidRequestError):
    """It is a list, so it must not be taken for text."""


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._has_arrays = False
        self._move_to(0)

    def whole(self) -> Any:
        value = self._value(0)
        self._expect("")
        return value

    def _value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        kind, token = self._kind, self._token
        self._move_to(self._end)
        if kind == "text":
            return _unquoted(token)
        if kind == "number":
            return int(token) if token.lstrip("+-").isdigit() else float(token)
        if kind == "call":
            self._has_arrays = True
            value = self._value(depth + 1)
            if not (end := _ARRAY_END.match(self._text, self._start)):
                raise ValueError("a call is not closed")
            self._move_to(end.end())
            return value
        if token in _CLOSERS:
            return self._collection(_CLOSERS[token], depth + 1)
        if token in _WORDS and (depth or token != "..."):
            return _WORDS[token]
        raise ValueError(f"{token!r} starts no value")

    def _collection(self, closer: str, depth: int) -> Any:
        items, keys, separators = [], [], set()
        while self._token != closer:
            if closer == "}":
                keys.append(str(self._value(depth)))
                self._expect(":")
            items.append(self._value(depth))
            if self._token == closer:
                break
            if closer == "]" and self._token != "," and self._follows_a_space:
                separators.add(" ")
            else:
                self._expect(",")
                separators.add(",")
        self._move_to(self._end)
        if len(items) == 7 and items[3] is ... and (self._has_arrays or "," not in separators):
            raise _CutShortError("a list in it has ... where NumPy left items out: save the rows as JSON or Parquet")
        if len(separators) > 1 or ... in items:
            raise ValueError("neither Python nor NumPy prints such a list")
        return dict(zip(keys, items, strict=True)) if closer == "}" else items

    def _expect(self, token: str) -> None:
        if self._token != token:
            raise ValueError(f"{token!r} is missing")
        self._move_to(self._end)

    def _move_to(self, at: int) -> None:
        match = _TOKEN.match(self._text, at)
        assert match  # the end of the text is a token too
        self._kind, self._follows_a_space = match.lastgroup, bool(match["gap"])
        self._start, self._end = match.end("gap"), match.end()
        self._token = self._text[self._start : self._end]


def _unquoted(token: str) -> Any:
    return token[1:-1] if token[0] in "'\"" and "\\" not in token else ast.literal_eval(token)

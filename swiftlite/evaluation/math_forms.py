"""Finds a final answer in the forms that prompts ask for. The last one counts."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]", re.DOTALL)
_SPACING = r"(?:[\s$]|\\[()\[\] ,]|\\q?quad|\\text\{|\})*+"
_LISTED = re.compile(rf"{_SPACING}(?:(?:[,;]|and|or){_SPACING})+(?:\w+ ?= ?{_SPACING})?")  # between a list's boxes
_PERCENT = re.compile(r"\$? ?(?:\\?%|percent)")

_TAG = r"(?:(?:final[-_ ]?)?answer|final|ans)"
_SOLUTION = re.compile(
    r"<(?:solution|\|begin_of_solution\|)>(?! tag)((?:(?!</?solution>|<\|\w+_of_solution).)*+)",
    re.DOTALL | re.IGNORECASE,
)
_ENCLOSED = (
    re.compile(rf"<{_TAG}>(?! tag)((?:(?!</?{_TAG}>).)*+)(?:</|\Z)", re.DOTALL | re.IGNORECASE),
    re.compile(r"\[answer\]((?:(?!\[/?answer\]).)*+)\[/", re.DOTALL | re.IGNORECASE),
    re.compile(r"<\|begin_of_box\|>([^<]*+)<\|end_of_box\|>"),
    re.compile(r'"(?:final[_ ])?answer"\s*:\s*(?:"([^"\n]*)"|(-?[\d.]+(?:e[-+]?\d+)?))', re.IGNORECASE),
)
# GSM8K's, and not a heading of Markdown such as "#### 2. Check".
_HASHES = re.compile(r"####(?!#) *+(?!\d+[.)] +\S)([-$\\(]*+\d.*|[$\\].+)")
_NUMBERED_HEADING = re.compile(r"^#### *+(\d++)(?=.*+\s++\S)", re.MULTILINE)
_ANNOUNCED = re.compile(
    r"(?P<phrase>(?<!if the )(?<!whether the )(?<!this )"
    r"\b(?:answer(?: to [\w ]{1,40}?)?|(?:correct|right|best) (?:option|choice)|final result) (?:is|would be|will be)"
    r"(?: (?:therefore|thus|then|indeed|exactly|approximately|about))?\b[* ]*+:?)"
    r"|(?:\banswer|\bfinal result|\u7b54\u6848)[* ]*+[:\uff1a=]|\u7b54\u6848[\u662f\u4e3a][:\uff1a]?"
    r"|^[#* ]*+(?:final )?answer[* ]*+$"
    r"|(?:^|(?<=\. ))[#* ]*+(?P<short>(?-i:A)|ans|solution)\**+:",
    re.IGNORECASE | re.MULTILINE,
)
# Remarks on an answer that was given before.
_REMARK = re.compile(
    r"\banswer is [*$\\(]*+(?:[\d.]++ ?(?:\\?%|percent)[*$\\)]*+ )?+"
    r"(?:(?:in)?correct|right|wrong|accurate|certain|sure|valid|verified|confirmed|guaranteed|consistent|reasonable"
    r"|(?<=[%t*$)] )(?:true|likely|reliable))"
    r"(?![-\w]| (?!(?:and|as|because|since|so|to|with|now|here|this|given|based)\b)[a-z])"
    r"|\b(?:check(?:ing)?|verify(?:ing)?|test(?:ing)?|confidence (?:in|of)) (?:the|my|our|this) (?:final )?answer"
    r"[* ]*+:[* ]*+(?=[$\d])(?:[-+*/=$%()\d., \u00d7]|\\times|\\cdot)*+",
    re.IGNORECASE,
)
_DESCRIPTION = re.compile(
    r"\S+ (?:times (?:the|as|that|\w+er)\b|(?:more|less|\w+er) than\b|digits long|of the (?:options|choices))"
    r"|(?:even|odd)\b"
)
_LETTER_B = re.compile(r"\bB\**:")  # beside which "A:" is an item of a list
_MORE_WORKING = re.compile(r"(?:(?!\bQ:)\D)*+\d")
_OPTION = re.compile(
    r"(?:(?i:option|choice) )?"
    r"(?:\(?(?P<bracketed>[A-Ja-j])\)[.:]?(?: +|\Z)"
    r"|(?P<letter>[A-J]|[a-j]\Z)(?:\.?\Z|\. +|: (?=\d|\w{3})| [-\u2013\u2014] (?=[A-Z][a-z])| (?=\(\w{2}.*\)\.?\Z)))"
    r"(?! *[-+*/=<>^] )(?P<text>.*)"  # and not the formula (a) + 3
)
_ANOTHER_OPTION = re.compile(r"(?:\A|\s)(?:\(?[A-Ja-j]\)|[A-J]\.)(?:\s|\Z)")
_STYLED = re.compile(r"\\(?:text(?:bf)?|math(?:rm|bf))\s*\{([^{}]*)\}(?:\\? |~)*")
_MAX_ANNOUNCED = 100
_NEXT_LINE = re.compile(r"(?:\s|\*\*)*+(\$\$.{1,999}?\$\$|\\\[.{1,999}?\\\]|[^\n]{0,999})", re.DOTALL)
_MATHEMATICS = re.compile(r"[-+\u2212\u00b1\u221a\u03c0\u20ac\u00a3(\[{.]*+[\d$\\]|[A-Za-z](?:\(\w\))? ?[=^<>+/]")
_PARAGRAPH_END = re.compile(r"\n\s*\n|\s*\Z")
_FIRST_STEP = re.compile(r"1[.)] +\w.*\n+2[.)] ")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_NUMBERS = re.compile(r"-?[\d.]+(?:,? (?:and|or) -?[\d.]+|, -?[\d.]+)+")
_WORD = re.compile(r"\(?\w+\)?\.?")
_VERDICT = re.compile(r"\(?(?:\w|yes|no|true|false|even|odd|none|undefined|infinity)\)?\.?", re.IGNORECASE)
_CLAUSE_END = re.compile(
    r"(?<!\b[ap]\.m)\.\s|\u3002|</|,? (?:because|since|which|not|where|when|but|so)\b| \((?=[A-Za-z]{2,}[ .,:])"
)


class Final(NamedTuple):
    start: int
    text: str
    is_formula: bool = False


class Option(NamedTuple):
    letter: str
    text: str


def as_option(answer: str) -> Option | None:
    """The answer to a multiple-choice question, such as `B` or `(B) Paris`."""
    option = _leading_option(answer)
    return None if option and _is_working(option.text) else option


def _leading_option(answer: str) -> Option | None:
    match = _OPTION.fullmatch(_STYLED.sub(r"\1 ", answer).strip())
    if not match or _ANOTHER_OPTION.search(match["text"]):
        return None
    text = match["text"].removesuffix(".")
    is_bracketed = re.fullmatch(r"\([^(),]+\)", text)
    return Option((match["bracketed"] or match["letter"]).upper(), text[1:-1] if is_bracketed else text)


def without_remarks(text: str) -> str:
    """A remark such as "the answer is 100% correct" stays only if nothing else could be the answer."""
    rest = _REMARK.sub("", text)
    return rest if rest != text and (_NUMBER.search(rest) or _last_stated(rest)) else text


def starts_as_mathematics(text: str) -> bool:
    return bool(_MATHEMATICS.match(text))


def stated_answer(text: str) -> Final | None:
    return _last_stated(without_remarks(text))


def _last_stated(text: str) -> Final | None:
    boxes = list(_boxes(text))
    last = _last_boxes(text, boxes) if boxes else None
    unboxed = list(_unboxed(text, is_number_boxed=bool(last and _NUMBER.search(last.text))))
    for solution in _SOLUTION.finditer(text):
        if (content := solution[1].strip()) and not (_is_working(content) and (last or unboxed)):
            unboxed.append(Final(solution.start(), content))
    return max((each for each in unboxed if not boxes or each.start >= boxes[-1][1]), default=last)


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, end and content of each that is closed and not empty."""
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (start := opened.pop())["box"]:
            content = text[start.end() : brace.start()].strip()
            if content:
                yield start.start(), brace.end(), content


def _last_boxes(text: str, boxes: list[tuple[int, int, str]]) -> Final:
    first = len(boxes) - 1
    while first and _LISTED.fullmatch(text, boxes[first - 1][1], boxes[first][0]):
        first -= 1
    formula = ", ".join(dict.fromkeys(content for _, _, content in boxes[first:]))
    return Final(boxes[-1][0], formula + r"\%" * bool(_PERCENT.match(text, boxes[-1][1])), is_formula=True)


def _unboxed(text: str, *, is_number_boxed: bool) -> Iterator[Final]:
    headings = _numbered_headings(text)
    for pattern in (*_ENCLOSED, _HASHES):
        for match in pattern.finditer(text):
            if match.start() not in headings and (content := match[match.lastindex or 0].strip()):
                is_json = match[0].startswith('"')
                yield Final(match.start(), content.replace("\\\\", "\\") if is_json else content)
    yield from itertools.islice(_announced(text, is_number_boxed=is_number_boxed), 1)


def _numbered_headings(text: str) -> set[int]:
    """Where "#### 1", "#### 2" and so on start, each with text under it. One alone may be GSM8K's answer."""
    starts: set[int] = set()
    for heading in _NUMBERED_HEADING.finditer(text):
        if heading[1] == str(len(starts) + 1):
            starts.add(heading.start())
    return starts if len(starts) > 1 else set()


def _announced(text: str, *, is_number_boxed: bool) -> Iterator[Final]:
    """From the last to the first, since a model that loops announces thousands."""
    has_numbers = bool(_NUMBER.search(text))
    for match in reversed(list(_ANNOUNCED.finditer(text))[-_MAX_ANNOUNCED:]):
        line = _NEXT_LINE.match(text, match.end())
        assert line
        content = re.sub(r"\*\*(?!\w)|(?<![\w)])\*\*|`|\A\*|\*(?=\.?\Z)", "", line[1]).strip()  # Markdown's
        clause = _CLAUSE_END.split(content)[0].strip()
        if match["phrase"] and is_number_boxed and _DESCRIPTION.match(content):
            continue
        if match["short"] and not _is_whole_answer(content, text, line.end()):
            continue
        if option := _leading_option(content) or (as_option(clause) if clause[-1:].isupper() else None):
            said = re.split(r", [a-z]{2}", _CLAUSE_END.split(option.text)[0])[0]
            yield Final(match.start(), f"({option.letter}) {said}" if said else clause)
        elif starts_as_mathematics(content):
            if not _FIRST_STEP.match(text, line.start(1)):
                yield Final(match.start(), clause, is_formula=bool(_NUMBERS.fullmatch(clause)))
        elif _WORD.fullmatch(content):
            if not (match["phrase"] and has_numbers) or _VERDICT.fullmatch(content):  # not "the answer is correct"
                yield Final(match.start(), content)
        elif not match["phrase"] and len(_NUMBER.findall(content)) == 1 and _PARAGRAPH_END.match(text, line.end()):
            yield Final(match.start(), content)


def _is_whole_answer(content: str, text: str, end: int) -> bool:
    """`A:` and `Solution:` may also open the working."""
    return not (_is_working(content) or _MORE_WORKING.match(text, end) or _LETTER_B.search(text))


def _is_working(text: str) -> bool:
    return len(_NUMBER.findall(text)) > 1 and bool(re.search("[a-z]{2} [a-z]{2}", text))

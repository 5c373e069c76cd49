"""Prepares an answer for math-verify, which would take a variable for a unit, or miss LaTeX without delimiters.

In a formula, units are taken out. In a sentence, math-verify finds a plain number whatever follows it, so each
expression that is more than a number is marked as a formula.
"""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from swiftlite.evaluation.math_forms import starts_as_mathematics, stated_answer, without_remarks
from swiftlite.evaluation.math_words import CHANGE_THE_NUMBER, FUNCTIONS, GREEK_LETTERS, NOT_UNITS, is_unit


def _any_of(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def _word_in(words: Iterable[str]) -> str:
    return _any_of(*sorted(words)) + "(?![A-Za-z])"


_FINAL_LINE = re.compile(r"^####(.+)\s*\Z", re.MULTILINE)  # GSM8K's solutions end so
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|</s>")
# Around a formula: "about", punctuation, degrees, and emoji.
_TRIMMINGS = re.compile(r"\A(?:\\approx|[~\u2248`])|(?:[.,;?` \u2600-\u27bf\ufe0f\U0001f300-\U0001faff]|°[CF]?){1,9}\Z")
_THOUSANDS = re.compile(r"(?<=\d)\\,(?=\d{3}(?!\d))")
_CURRENCY = re.compile(r"\\\$|[€£¥₹]")
_CHINESE_UNIT = re.compile(r"(?<=\d) ?(?![\u5341\u767e\u5343\u4e07\u4ebf])[\u4e00-\u9fff]\Z")  # and no power of ten
_ONE_FORMULA = re.compile(r"\$\$?([^$]+)\$\$?\.?|\\[(\[]((?:(?!\\[(\[]).)+)\\[)\]]\.?", re.DOTALL)
_COUNTED_IN_DOZENS = re.compile(r"\bdozens? (?=[a-z]{3})")  # "7 dozen eggs" answers "how many dozen eggs?"
_HALF_OF_DAY = re.compile(r"\d(?:\W|text|mathrm|mbox)*([ap])\.?m\b", re.IGNORECASE)
_SCIENTIFIC = re.compile(r"(?<![\w.^])(?<!frac\{)\d++(?:\.\d++)?[eE][-+]?\d{1,3}(?![\w^]|\.\d)")
_LARGE = re.compile(r"(?<![\w.^/])(\d++\.\d++) ?\\(?:times|cdot) ?10\^\{(\d\d)\}")  # as a float it would be rounded
_EULERS_NUMBER = re.compile(r"(?<![A-Za-z.])e(?![A-Za-z]|\.[a-z])")
_LEAD_IN = re.compile(r"(?<=\A\\text\{)[A-Za-z' ]*(?:\bis|\bare|:) *+(?=[\d}])")  # as in \text{The total is } 18

_SIGNS_OF_PROSE = (
    r"\$|\\boxed|\\[(\[]",  # its mathematics is marked
    r"\n",
    r"(?<![\\{\w])[a-z]{2,}[:,]?\s+-?[\w\\]",  # a word, then more
    r"\d\s+(?:\d|[a-z]{4})",  # a number, then another or a word
    r"\d%\s+[a-z]{2}",  # a percentage, then a word
    r"(?<!\{)[^\W\x00-\x7f]{2}(?![^{]*\})",  # a word of another script
)
_PROSE = re.compile(_any_of(*_SIGNS_OF_PROSE), re.IGNORECASE)
_DECORATED = re.compile(r"\*\*|\A[-*] |: |!\Z")  # in a response, these are no operators

# In a formula: a quantity, and the letters that end it.
_QUANTITY_END = r"[\d})]|\\(?:pi|circ)(?![a-z])"
_SPACE = r"(?:\s|~|\\[ ,;:!]|\\quad)"
_UPRIGHT = r"\\(?:text(?:rm|normal)?|mbox|mathrm)\s*\{[^{}]*\}|\\text(?:bf|it)\{[^{}]{3,}\}"
_POWER = r"(?:\^\d|\^\{-?\d\}|[²³])"
_FACTOR = rf"(?:{_UPRIGHT}|[a-z]++){_POWER}?"
_TIMES_UPRIGHT = rf"{_SPACE}*+(?:\\cdot|·){_SPACE}*+(?=\\)"
_JOINT = _any_of(_TIMES_UPRIGHT, f"{_SPACE}++", "/", r"(?=\\)")
_FORMULA_END = r"\.?\s*(?:[}$,)]|\\[)\]]|\Z)"
_SUFFIX = re.compile(
    rf"(?P<quantity>{_QUANTITY_END})(?P<space>{_SPACE}*+)"
    rf"(?P<letters>{_FACTOR}(?:{_JOINT}{_FACTOR}){{0,5}})(?={_FORMULA_END})",
    re.IGNORECASE,
)
_UPRIGHT_CONSTANT = re.compile(r"\\mathrm\s*\{\s*(?:[eij]|\\pi)\s*\}")
_ORDINAL_OR_3D = re.compile(r"(?:1st|2nd|3rd|\dth|[23]D)\Z")

# In a sentence: formulas that are marked, and expressions that are not.
_MARKED = _any_of(
    *(r"\$\$.+?\$\$", r"\\\[.+?\\\]", r"\\\([^\n]+?\\\)", r"\\boxed\{[^\n]*\}"),
    r"\$[^\n$]+\$(?!\d)",  # and not two prices
)
_NUMBER = r"\d++(?:,\d{3})*+(?:\.\d+)?+(?:e-?\d+)?+"
_LETTER = r"[A-Za-z](?![\w']|-[a-z]{2}|\.[a-z])"  # and not the start of "T-shirts" or "p.m."
_NO_WORD_NEXT = r"(?! +[A-Za-z]{2}| +[\d$])"  # as in "18 a day", "2 alpha particles" or "16 x 3"
_GREEK = r"[\u03b1-\u03bb\u03bd-\u03c1\u03c3-\u03c9]"  # without mu, which starts units
_BRACKETS = r"\((?:(?![A-Za-z]{3})[^()\n])+\)"
_ARGUMENT = _any_of(_NUMBER, _LETTER, _GREEK, _BRACKETS, r"\{[^{}]+\}", rf"\\?{_word_in(GREEK_LETTERS)}")
_SYMBOL = _any_of(
    _GREEK,
    rf"\\{_word_in(GREEK_LETTERS)}",
    _word_in(GREEK_LETTERS) + _NO_WORD_NEXT,
    rf"(?:√|\\?{_word_in(FUNCTIONS)}) ?{_ARGUMENT}",
)
_TERM = _any_of(rf"{_NUMBER}[A-Za-z]{{0,4}}+(?!\w)", _SYMBOL, rf"(?<! ){_LETTER}", _LETTER + _NO_WORD_NEXT)
_CONTINUATION = _any_of(
    rf" *[-+*/^] *{_TERM}",  # 3/t
    rf"[*/^]?{_BRACKETS}",  # 3(t+1)
    rf" ?{_SYMBOL}",  # 2 sin x
    rf" (?![mgshlA-Z]){_LETTER}{_NO_WORD_NEXT}",  # 3 t, whereas a sentence's "5 m" or "2 L" is a measure
    rf" {_word_in(CHANGE_THE_NUMBER)}",  # 3 dozen
)
_PIECE = re.compile(rf"(?P<marked>{_MARKED})|(?<![\w\\{{^.$])-?{_TERM}{_CONTINUATION}*", re.DOTALL | re.ASCII)
_NUMBER_AND_LETTERS = re.compile(rf"{_NUMBER}([A-Za-z]*)(?:(?<=[a-z])/[a-z]+)?")  # 3t, 3km, 3km/h


class Prepared(NamedTuple):
    text: str
    is_formula: bool  # which is read whole or not at all, since any number in it is only a part


def reference_texts(label: str) -> list[Prepared]:
    """The first of them that has an answer counts."""
    if stated_answer(label := final[1] if (final := _FINAL_LINE.search(label)) else label):
        return [response_text(label)]
    bare = _without_units(label := label.strip())
    return [Prepared(_in_prose(label), False), _delimited(bare)] if _is_prose(bare) else [_delimited(bare)]


def response_text(response: str) -> Prepared:
    final = stated_answer(response)
    bare = _without_units(text := _SPECIAL_TOKEN.sub("", final.text if final else without_remarks(response)).strip())
    if (final and final.is_formula) or not (_is_prose(bare) or _DECORATED.search(bare)):
        return _delimited(bare)
    leads = final and starts_as_mathematics(text) and "\n" not in text
    return Prepared("Answer: " * bool(leads) + _in_prose(text), False)  # so that math-verify takes the first number


def final_answer(text: str) -> str:
    if final := stated_answer(text):
        return final.text
    return (line[1] if (line := _FINAL_LINE.search(text)) else text).strip()


def with_decimals(one: str, other: str) -> tuple[str, str]:
    """With 2e-1 as 0.2, unless either answer has an e elsewhere, which shows that it is Euler's number."""
    if not _SCIENTIFIC.search(f"{one} {other}"):
        return one, other
    if any(_EULERS_NUMBER.search(_SCIENTIFIC.sub("", final_answer(text))) for text in (one, other)):
        return one, other
    one, other = (_SCIENTIFIC.sub(lambda number: _written_out(number[0]), text) for text in (one, other))
    return one, other


def differ_in_half_of_day(one: str, other: str) -> bool:
    """One ends in a.m. and the other in p.m., both of which are dropped like units."""
    return len({half for text in (one, other) for half in _HALF_OF_DAY.findall(text.lower())[-1:]}) > 1


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(text)) and not _ONE_FORMULA.fullmatch(text)


def _plain(text: str) -> str:
    return _COUNTED_IN_DOZENS.sub("", _CHINESE_UNIT.sub("", _CURRENCY.sub("", text)))


def _delimited(text: str) -> Prepared:
    if marked := _ONE_FORMULA.fullmatch(text):
        text = marked[1] or marked[2]
    formula = _TRIMMINGS.sub("", _THOUSANDS.sub("", " ".join(text.replace("$", "").split())))
    formula = _LEAD_IN.sub("", formula).removeprefix(r"\text{}")
    formula = _LARGE.sub(lambda number: _written_out(f"{number[1]}e{number[2]}"), formula)
    return Prepared(f"${_in_latex(formula)}$", True)


def _written_out(number: str) -> str:
    return format(Decimal(number), "f")


def _in_prose(text: str) -> str:
    def prepared(piece: re.Match[str]) -> str:
        if piece["marked"]:
            return _in_latex(_without_units(piece[0]))
        return rf"\({_in_latex(piece[0])}\)" if _is_more_than_a_number(piece[0]) else piece[0]

    return _PIECE.sub(prepared, _plain(text))


def _is_more_than_a_number(expression: str) -> bool:
    """math-verify reads plain arithmetic by itself."""
    rest, numbers = _NUMBER_AND_LETTERS.subn(lambda term: "" if _has_only_a_unit(term) else term[1], expression)
    return bool(numbers and rest.strip("+-*/^ "))


def _has_only_a_unit(term: re.Match[str]) -> bool:
    return is_unit(term[1], after_space=False) or _ORDINAL_OR_3D.search(term[0]) is not None


def _in_latex(formula: str) -> str:
    """With commands for the characters that math-verify cannot parse."""
    formula = re.sub(r"\\?sqrt ?\(([^()]*)\)", r"\\sqrt{\1}", formula.replace("\u2212", "-"))
    formula = re.sub(rf"√ ?({_ARGUMENT})", r"\\sqrt{\1}", formula)
    return re.sub(_GREEK, lambda letter: _command_for(letter[0]), formula)


def _command_for(greek_letter: str) -> str:
    name = unicodedata.name(greek_letter).split()[-1].lower()
    return rf"\{name.replace('lamda', 'lambda')} "  # as Unicode spells it


def _without_units(latex: str) -> str:
    return _SUFFIX.sub(lambda end: end["quantity"] if _is_a_unit(end) else end[0], _plain(latex))


def _is_a_unit(suffix: re.Match[str]) -> bool:
    """Its first word decides."""
    letters = suffix["letters"]
    word, *more = re.findall(r"(?<![\\a-z])(?:m/s\b|[a-z]+)", letters.lower()) or [""]
    if letters.startswith("\\"):
        return word not in NOT_UNITS and not _UPRIGHT_CONSTANT.match(letters)
    if word in FUNCTIONS and more:  # "sec x", unlike "sec"
        return False
    if suffix["space"]:
        return is_unit(word, after_space=True)
    term = _NUMBER_AND_LETTERS.match(suffix[0])
    return term is not None and _has_only_a_unit(term)

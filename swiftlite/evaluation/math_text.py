"""Prepares an answer for math-verify, which would take a variable for a unit, or miss LaTeX without delimiters."""

import re
import string

_FINAL_LINE = re.compile(r"^####(.+)\s*\Z", re.MULTILINE)  # GSM8K's solutions end so
_PROSE = re.compile(
    r"""
      \$ | \\boxed | \\[(\[] | \n           # its mathematics is marked, or it has several lines
    | (?<![\\{\w]) [a-z]{2,} [:,]? \s+ -?[\w\\]  # a word, then more
    | \d \s+ (?: \d | [a-z]{4} )            # a number, then another or a word
    | (?<!\{) [^\W\x00-\x7f]{2} (?![^{]*\})  # a word of another script
    """,
    re.VERBOSE | re.IGNORECASE,
)
_DECORATED = re.compile(r"\*\*|\A[-*] |: |!\Z")  # in a response, these are no operators

_SYMBOLS = {  # of units. A single letter is a variable, unless it is set upright
    *("mm", "cm", "km", "in", "ft", "yd", "mi", "mg", "kg", "lb", "lbs", "oz", "ml", "gal", "sq", "cc"),
    *("ms", "sec", "min", "hr", "hrs", "yr", "yrs", "am", "pm", "mph", "kph", "kmh", "kmph", "rpm", "deg", "rad"),
    *("hz", "khz", "kw", "kwh", "kj", "kb", "mb", "gb"),
}
_NOT_UNITS = {"hundred", "thousand", "million", "billion", "trillion", "factorial", "infinity", "and", "or"}
_NO_PRODUCT = re.compile(r"\d*(?:1st|2nd|3rd|[04-9]th|1[1-3]th)|[23]D")

_GAP = r"(?:\s|~|\\[ ,;:!]|\\quad)"
_POWER = r"(?:\^\d|\^\{-?\d\}|[²³])"
_UPRIGHT = r"\\(?:text(?:rm|normal)?|mbox|mathrm)\s*\{[^{}]*\}|\\text(?:bf|it)\{[^{}]{3,}\}"
_FACTOR = rf"(?:{_UPRIGHT}|[a-z]++){_POWER}?"
_SUFFIX = re.compile(
    rf"""
    (?P<quantity> [\d}})] | \\pi(?![a-z]) | \\circ(?![a-z]) )
    (?P<gap> {_GAP}*+ )
    (?P<unit> {_FACTOR} (?: (?: {_GAP}++ | / | (?=\\) ) {_FACTOR} ){{0,5}} )
    (?= \.? \s* (?: [}}$,)] | \\[)\]] | \Z ) )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TERM = r"(?:\d+(?:\.\d+)?[a-z]{0,3}|[a-z])(?:\^\d+)?(?!\w)"
_PIECE = re.compile(
    rf"""
      (?P<latex> \$\$.+?\$\$ | \\\[.+?\\\] | \\\([^\n]+?\\\) | \\boxed\{{[^\n]*\}}
        | \$[^\n$]+\$(?!\d) )  # and not two prices
    | (?<![\w\\{{^.$]) -?{_TERM} (?: \ *[-+*/]\ *{_TERM} )*
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL | re.ASCII,
)
_COEFFICIENT = re.compile(r"\d+([a-z]+)", re.IGNORECASE)


def reference_texts(label: str) -> list[str]:
    """The first of them that has an answer counts."""
    bare = _without_units(label := final_answer(label))
    return [_in_prose(label), _delimited(bare)] if _PROSE.search(bare) else [_delimited(bare)]


def response_text(response: str) -> str:
    bare = _without_units(text := response.strip())
    return _in_prose(text) if _PROSE.search(bare) or _DECORATED.search(bare) else _delimited(bare)


def final_answer(label: str) -> str:
    final = _FINAL_LINE.search(label)
    return (final[1] if final else label).strip()


def _delimited(text: str) -> str:
    return f"${text.removesuffix('.')}$"


def _in_prose(text: str) -> str:
    """math-verify finds a plain number whatever follows it, so `3t` must be marked as mathematics."""

    def prepared(piece: re.Match[str]) -> str:
        if piece["latex"]:
            return _without_units(piece[0])
        terms = _COEFFICIENT.finditer(piece[0])
        has_variable = any(not _is_glued_unit(term[0], term[1]) for term in terms)
        return rf"\({piece[0]}\)" if has_variable else piece[0]

    return _PIECE.sub(prepared, text.replace(r"\$", ""))


def _without_units(latex: str) -> str:
    return _SUFFIX.sub(lambda match: match["quantity"] if _is_unit(match) else match[0], latex.replace(r"\$", ""))


def _is_unit(match: re.Match[str]) -> bool:
    unit = match["unit"]
    word = next(iter(re.findall(r"(?<![\\a-z])[a-z]+", unit.lower())), "")
    if word in _NOT_UNITS:
        return False
    if unit.startswith("\\"):
        return re.fullmatch(r"\\mathrm\s*\{\s*(?:[eij]|\\pi)\s*\}.*", unit) is None  # constants are set upright too
    if not match["gap"]:
        before = match.string[max(match.start() - 1, 0) : match.start("gap")]
        return before[-1].isdigit() and _is_glued_unit(before.lstrip(string.punctuation + " ") + word, word)
    if word == "percent":  # which math-verify reads
        return False
    is_word = len(word) > 2 and re.search("[aeiou]|s$", word) and word not in string.ascii_lowercase  # unlike abc
    return word in _SYMBOLS or bool(is_word) or unit.lower().startswith("m/s")


def _is_glued_unit(term: str, letters: str) -> bool:
    return letters.lower() in _SYMBOLS or _NO_PRODUCT.fullmatch(term) is not None

"""How one answer is scored against its row."""

import importlib
import inspect
import json
import math
import re
import runpy
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache, partial
from numbers import Real
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError, name_choices
from swiftlite.batch.results import Record
from swiftlite.data.text import expanded

MetricLike = str | Callable[..., Any]

# Scripts written without spaces count a character a word. The library's own tokenizer drops all but a-z and 0-9.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"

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


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[str, Record], dict[str, float]]
    same_answer: Callable[[str, str], bool] | None = None  # for voting. A text with no answer differs from itself
    needs_label: bool = True
    can_pass: bool = True  # values that are all 0 or 1 mean wrong and right


def find_metrics(given: MetricLike | Iterable[MetricLike]) -> list[Metric]:
    items = [given] if isinstance(given, str) or callable(given) else list(checks.many("metrics", given))
    metrics = [_find(item) for item in items]
    names = [metric.name for metric in metrics]
    if not names or len(set(names)) < len(names):
        raise checks.refusal("metrics", "one or more with different names", names)
    return metrics


def _find(given: object) -> Metric:
    if callable(given):
        return _of_function(getattr(given, "__name__", type(given).__name__), given)
    name = checks.label("a metric", given)
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    place, _, function = name.rpartition(":")
    if not place:
        raise InvalidRequestError(
            f"there is no metric {name!r}: {name_choices(name, [*_BUILT_IN, 'FILE.py:FUNCTION'])}"
        )
    try:
        file = expanded(f"{place.removesuffix('.py')}.py")
        is_file = place.endswith(".py") or file.is_file()
        names = runpy.run_path(str(file)) if is_file else vars(importlib.import_module(place))
    except Exception as error:  # it is the user's code
        raise InvalidRequestError(f"cannot load {place}: {type(error).__name__}: {error}") from error
    if not callable(names.get(function)):
        raise InvalidRequestError(f"{place} has no function {function!r}")
    return _of_function(function, names[function])


def _of_function(name: str, function: Callable[..., Any]) -> Metric:
    try:
        signature = inspect.signature(function)
        takes_row = "row" in signature.parameters
        signature.bind("", "", **{"row": {}} if takes_row else {})
    except (TypeError, ValueError):
        raise InvalidRequestError(f"the metric {name} must take (response, label) or (response, label, row)") from None

    def score(response: str, record: Record) -> dict[str, float]:
        try:
            result = function(response, record.get("labels"), **{"row": record} if takes_row else {})
        except Exception as error:
            raise InvalidRequestError(f"the metric {name} raised {type(error).__name__}: {error}") from error
        named = result if isinstance(result, Mapping) else {name: result}
        values = {str(key): value.tolist() if hasattr(value, "tolist") else value for key, value in named.items()}
        if not (values and all(isinstance(value, Real) and math.isfinite(value) for value in values.values())):
            raise checks.refusal(f"what the metric {name} returns", "a finite number or a dict of them", result)
        return {key: float(value) for key, value in values.items()}

    return Metric(name, score, needs_label=not takes_row)


def _references(record: Record) -> list[str]:
    """A list of labels is several right answers."""
    labels = record["labels"] if isinstance(record["labels"], list) else [record["labels"]]
    return list(map(_spelled, labels))


def _spelled(label: object) -> str:
    if isinstance(label, float):
        return format(Decimal(repr(label)), "f")  # not 1e-05, in which e would be Euler's number
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def _matching(name: str, tidy: Callable[[str], str]) -> Metric:
    return Metric(
        name,
        lambda response, record: {name: float(tidy(response) in map(tidy, _references(record)))},
        lambda one, other: tidy(one) == tidy(other),
    )


def _math() -> Metric:
    judge = MathJudge(_import("math_verify", "math"))

    def score(response: str, record: Record) -> dict[str, float]:
        return {"math": float(any(judge.is_right(label, response) for label in _references(record)))}

    return Metric("math", score, judge.same)


class _WordTokenizer:
    def __init__(self) -> None:
        import regex  # unlike `re`, it counts a vowel sign as part of its word

        self._word = regex.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")

    def tokenize(self, text: str) -> list[str]:
        return list(self._word.findall(text.casefold()))


def _rouge() -> Metric:
    names = {"rouge1": "rouge-1", "rouge2": "rouge-2", "rougeL": "rouge-l"}
    scorer = _import("rouge_score.rouge_scorer", "rouge").RougeScorer(list(names), tokenizer=_WordTokenizer())

    def score(response: str, record: Record) -> dict[str, float]:
        best = scorer.score_multi(_references(record), response)
        return {ours: float(best[theirs].fmeasure) for theirs, ours in names.items()}

    return Metric("rouge", score, can_pass=False)


def _import(module: str, metric: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"the metric {metric} needs the eval extra, pip install 'swiftlite[eval]': {error}"
        ) from None


_BUILT_IN: dict[str, Callable[[], Metric]] = {
    "acc": lambda: _matching("acc", str),
    "exact_match": lambda: _matching("exact_match", lambda text: " ".join(text.casefold().split())),
    "math": _math,
    "rouge": _rouge,
}


class MathJudge:
    """Whether two texts give the same mathematical answer, by math-verify."""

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

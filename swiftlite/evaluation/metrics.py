"""How one answer is scored against its row."""

import importlib.util
import inspect
import json
import math
import runpy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError, name_choices
from swiftlite.batch.results import Record
from swiftlite.data.text import expanded
from swiftlite.evaluation import math_judge

MetricLike = str | Callable[..., Any]

# Scripts written without spaces count a character a word. The library's own tokenizer drops all but a-z and 0-9.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"


class OutOfTimeError(Exception):
    """A metric gave up on an answer, which then scores 0."""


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
    if importlib.util.find_spec("math_verify") is None:  # only the judge's own process imports it
        raise _needs_extra("math", "math-verify is not installed")

    def score(response: str, record: Record) -> dict[str, float]:
        verdicts = [math_judge.is_right(label, response) for label in _references(record)]
        if None in verdicts and not any(verdicts):
            raise OutOfTimeError
        return {"math": float(any(verdicts))}

    return Metric("math", score, math_judge.same)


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
        raise _needs_extra(metric, error) from None


def _needs_extra(metric: str, cause: object) -> UnsupportedError:
    return UnsupportedError(f"the metric {metric} needs the eval extra, pip install 'swiftlite[eval]': {cause}")


_BUILT_IN: dict[str, Callable[[], Metric]] = {
    "acc": lambda: _matching("acc", str),
    "exact_match": lambda: _matching("exact_match", lambda text: " ".join(text.casefold().split())),
    "math": _math,
    "rouge": _rouge,
}

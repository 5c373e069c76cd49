"""The built-in metrics, which grade a response's final answer, and finding a metric by its name."""

import importlib.util
import runpy
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError, name_choices
from swiftlite.batch.results import Record, final_answer_of, samples_of
from swiftlite.batch.thoughts import without_thoughts
from swiftlite.data.text import expanded
from swiftlite.evaluation import math_judge
from swiftlite.evaluation.functions import metric_of
from swiftlite.evaluation.scoring import Metric, SampleScores, TimedOut, spelled

MetricLike = str | Callable[..., Any]

# Scripts written without spaces count a character a word. The library's own tokenizer drops all but a-z and 0-9.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"


def find_metrics(given: MetricLike | Iterable[MetricLike]) -> list[Metric]:
    items = [given] if isinstance(given, str) or callable(given) else list(checks.many("metrics", given))
    metrics = [_find(item) for item in items]
    names = [metric.name for metric in metrics]
    if not names or len(set(names)) < len(names):
        raise checks.refusal("metrics", "one or more with different names", names)
    return metrics


def _find(given: object) -> Metric:
    if callable(given):
        named = getattr(given, "func", given)  # of a partial
        return metric_of(getattr(given, "__name__", getattr(named, "__name__", type(named).__name__)), given)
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
        module = SimpleNamespace(**runpy.run_path(str(file))) if is_file else importlib.import_module(place)
        found = getattr(module, function, None)  # which a lazy module, such as TRL's, imports only now
    except Exception as error:  # it is the user's code
        raise InvalidRequestError(f"cannot load {place}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise InvalidRequestError(f"{place} has no function {function!r}")
    return metric_of(function, found)


def _of_answers(score: Callable[[str, list[str]], SampleScores]) -> Callable[[Record], list[SampleScores]]:
    """A list of labels is several right answers. A reference may have a thought too."""

    def score_samples(record: Record) -> list[SampleScores]:
        labels = record["labels"] if isinstance(record["labels"], list) else [record["labels"]]
        references = [without_thoughts(label) or label for label in map(spelled, labels)]
        return [score(final_answer_of(sample), references) for sample in samples_of(record)]

    return score_samples


def _matching(name: str, tidy: Callable[[str], str]) -> Metric:
    return Metric(
        name,
        _of_answers(lambda answer, references: {name: float(tidy(answer) in map(tidy, references))}),
        lambda one, other: bool(one) and tidy(one) == tidy(other),
        needs_text=True,
    )


def _math() -> Metric:
    if importlib.util.find_spec("math_verify") is None:  # only the judge's own process imports it
        raise _needs_extra("math", "math-verify is not installed")

    def score(answer: str, references: list[str]) -> SampleScores:
        verdicts = [math_judge.is_right(label, answer) for label in references]
        return TimedOut(math=0.0) if None in verdicts and not any(verdicts) else {"math": float(any(verdicts))}

    return Metric("math", _of_answers(score), math_judge.same, needs_text=True)


class _WordTokenizer:
    def __init__(self) -> None:
        import regex  # unlike `re`, it counts a vowel sign as part of its word

        self._word = regex.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")

    def tokenize(self, text: str) -> list[str]:
        return list(self._word.findall(text.casefold()))


def _rouge() -> Metric:
    names = {"rouge1": "rouge-1", "rouge2": "rouge-2", "rougeL": "rouge-l"}
    scorer = _import("rouge_score.rouge_scorer", "rouge").RougeScorer(list(names), tokenizer=_WordTokenizer())

    def score(answer: str, references: list[str]) -> SampleScores:
        best = scorer.score_multi(references, answer)
        return {ours: float(best[theirs].fmeasure) for theirs, ours in names.items()}

    return Metric("rouge", _of_answers(score), needs_text=True, can_pass=False)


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

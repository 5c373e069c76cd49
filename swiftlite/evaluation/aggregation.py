"""From records to scores: means over rows with their 95% confidence intervals, pass@k and majority votes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean

from infer_engines.errors import InvalidRequestError, SwiftliteError
from swiftlite.batch.results import Record, is_truncated, samples_of
from swiftlite.data.dataset import Dataset
from swiftlite.evaluation.metrics import Metric

# The fields of an `Evaluation` that count rows, and what a table calls them.
COUNTS = {
    "total": "rows",
    "failed": "failed (score 0)",
    "truncated": "cut at the token limit",
    "unlabelled": "no reference answer",
}

_NO_LABELS = (
    "no row has a reference answer to score against. If there are two, such as answer and solution, or it has "
    'another name, choose it with --columns \'{"NAME": "response"}\''
)

Z_95 = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000


@dataclass(frozen=True)
class Score:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Score]
    total: int
    failed: int  # they score 0
    truncated: int  # an answer was cut at its token limit. They are scored as they are
    unlabelled: int  # left out by the metrics that need a reference answer
    rows: list[Record] = field(default_factory=list, repr=False)


def check_labelled(dataset: Dataset, metrics: Sequence[Metric]) -> None:
    if not dataset.labelled and any(metric.needs_label for metric in metrics):
        raise InvalidRequestError(_NO_LABELS)


def score_records(records: Iterable[Record], metrics: Sequence[Metric], *, keep_rows: bool = False) -> Evaluation:
    by_metric = [_MetricScores(metric) for metric in metrics]
    rows = []
    total = failed = truncated = unlabelled = 0
    for record in records:
        scores: dict[str, list[float]] = {}
        has_label = record.get("labels") not in (None, "", [])
        if samples_of(record)[0].get("response") is None:
            failed += 1
            for each in by_metric:  # a row that could not be read may well have had a reference
                each.failures += has_label or not (each.metric.needs_label and record.get("messages"))
        else:
            truncated += is_truncated(record)
            unlabelled += not has_label
            try:
                for each in by_metric:
                    scores |= each.add(record) if has_label or not each.metric.needs_label else {}
            except SwiftliteError as error:
                raise type(error)(f"row {record.get('row', total)}: {error}") from error
        total += 1
        if keep_rows:
            rows.append(record | {"scores": scores})

    if failed == total:
        raise InvalidRequestError(f"all {total} rows failed, so there is nothing to score: {record.get('error')}")
    if not all(each.values for each in by_metric):
        raise InvalidRequestError(_NO_LABELS)
    columns = [(name, values + [0.0] * each.failures) for each in by_metric for name, values in each.columns()]
    means = {name: mean_score(values) for name, values in columns}
    for name, uses in Counter([*COUNTS, *(name for name, _ in columns)]).items():
        if uses > 1:
            raise InvalidRequestError(f"the name {name!r} is taken: give that score another")
    return Evaluation(means, total, failed, truncated, unlabelled, rows)


class _MetricScores:
    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.values: dict[str, list[list[float]]] = defaultdict(list)  # by name, row and sample
        self.failures = 0
        self._votes: list[float] = []

    def add(self, record: Record) -> dict[str, list[float]]:
        answers = [sample["response"] for sample in samples_of(record)]
        scores = [self.metric.score(answer, record) for answer in answers]
        names = self.values.keys() or scores[0].keys()
        if any(score.keys() != names for score in scores):
            raise InvalidRequestError(f"the metric {self.metric.name} must give the same names for every answer")
        by_name = {name: [score[name] for score in scores] for name in names}
        for name, values in by_name.items():
            self.values[name].append(values)
        if self.metric.same_answer and len(answers) > 1:
            self._votes.append(_majority(answers, by_name[self.metric.name], self.metric.same_answer))
        return by_name

    def columns(self) -> Iterator[tuple[str, list[float]]]:
        """Each score's name, and its value for each row."""
        for name, rows in self.values.items():
            yield name, [fmean(row) for row in rows]
            if len(counts := {len(row) for row in rows}) > 1:
                raise InvalidRequestError("the rows have different numbers of samples, so they are not of one job")
            if (n := counts.pop()) > 1 and self.metric.can_pass and all(map(is_binary, rows)):
                for k in [*(2**power for power in range(1, (n - 1).bit_length())), n]:
                    yield f"{name} pass@{k}", [pass_at(k, int(sum(row)), n) for row in rows]
            if self._votes:
                yield f"{name} maj@{n}", self._votes


def _majority(answers: list[str], scores: list[float], same: Callable[[str, str], bool]) -> float:
    """The score of the commonest answer. A tie gives the mean, which is what breaking it at random would."""
    groups: list[list[int]] = []
    for index, answer in enumerate(answers):
        if group := next((group for group in groups if same(answers[group[0]], answer)), None):
            group.append(index)
        elif same(answer, answer):
            groups.append([index])
    most = max(map(len, groups), default=0)
    return fmean(scores[group[0]] for group in groups if len(group) == most) if groups else 0.0


def mean_score(values: Sequence[float]) -> Score:
    """One value a row, since a row's samples are not independent of each other."""
    mean = fmean(values)
    return Score(mean, *(_wilson(mean, len(values)) if is_binary(values) else _bootstrap(values)))


def is_binary(values: Sequence[float]) -> bool:
    return all(value in (0, 1) for value in values)


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of these samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _wilson(share: float, rows: int) -> tuple[float, float]:
    pull = Z_95**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    reach = Z_95 * math.sqrt((share * (1 - share) + pull / 4) / rows) / (1 + pull)
    return 0.0 if share == 0 else centre - reach, 1.0 if share == 1 else centre + reach


def _bootstrap(values: Sequence[float]) -> tuple[float, float]:
    import numpy as np

    if len(values) == 1:
        return math.nan, math.nan
    rows, random = np.asarray(values), np.random.default_rng(0)
    low, high = np.quantile([random.choice(rows, len(rows)).mean() for _ in range(_RESAMPLES)], [0.025, 0.975])
    return float(low), float(high)

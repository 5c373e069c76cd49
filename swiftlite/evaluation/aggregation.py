"""From records to scores: means over rows with their 95% confidence intervals, pass@k and majority votes."""

import contextlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import xxhash

from infer_engines.errors import InvalidRequestError, SwiftliteError
from swiftlite.batch.results import Record, dataset_row_of, final_answer_of, is_truncated, prompt_of, samples_of
from swiftlite.data.columns import reference_columns
from swiftlite.data.dataset import Dataset
from swiftlite.evaluation.intervals import interval_of, interval_of_difference, is_binary
from swiftlite.evaluation.scoring import (
    Grades,
    Metric,
    SampleScores,
    TimedOut,
    has_label,
    is_answered,
    not_text,
    other_names,
    rivals,
    scored,
)

# The fields of an `Evaluation` that count rows, and what a table calls them.
COUNTS = {
    "total": "rows",
    "failed": "failed (score 0)",
    "truncated": "cut at the token limit",
    "unlabelled": "no reference answer",
    "timed_out": "too slow to compare (score 0)",
    "skipped": "skipped by a reward function",
}

_NO_LABELS = (
    "no row has a reference answer to score against. If its column has another name, "
    'choose it with --columns \'{"NAME": "response"}\''
)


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
    timed_out: int = 0  # `math` gave up on an answer, which scores 0
    skipped: int = 0  # a reward function gave None for an answer, which is left out of its score
    by_row: dict[str, dict[Hashable, float]] = field(default_factory=dict, repr=False)  # under each name
    row_keys: frozenset[Hashable] = field(default=frozenset(), repr=False)

    def difference_from(self, baseline: "Evaluation") -> dict[str, Score]:
        """Each score minus the baseline's, row by row. One evaluation must have all of the other's rows."""
        if not (self.row_keys <= baseline.row_keys or self.row_keys >= baseline.row_keys):
            raise InvalidRequestError("their rows differ, so they cannot be paired")
        differences = {}
        for name, ours in self.by_row.items():
            theirs = baseline.by_row.get(name, {})
            if pairs := [(value, theirs[row]) for row, value in ours.items() if row in theirs]:
                differences[name] = Score(fmean(new - old for new, old in pairs), *interval_of_difference(pairs))
        return differences


def check_labelled(dataset: Dataset, metrics: Sequence[Metric]) -> None:
    if any(metric.needs_label for metric in metrics):
        if example := dataset.with_unclear_reference:
            problem = example.label_problem or rivals(reference_columns(example.columns))
            raise InvalidRequestError(f"{example.where}: {problem}")
        if (example := dataset.with_object_reference) and any(metric.needs_text for metric in metrics):
            raise InvalidRequestError(f"{example.where}: {not_text(example.label)}")
        if not dataset.labelled:
            raise InvalidRequestError(_NO_LABELS)


def score_records(
    records: Iterable[Record],
    metrics: Sequence[Metric],
    *,
    keep_rows: bool = False,
    distinct: bool = False,
    known: dict[int, Grades] | None = None,
) -> Evaluation:
    """Unless the records are known to be of `distinct` rows, those of one row are averaged, and count once."""
    by_metric = [_MetricScores(metric) for metric in metrics]
    kept = []
    counted: dict[str, set[Hashable]] = {name: set() for name in (*COUNTS, "answered")}
    with contextlib.closing(scored(records, metrics, known)) as outcomes:
        for number, outcome in enumerate(outcomes):
            record = outcome.record
            row = (not distinct and dataset_row_of(record)) or _key_by_position(number, record)
            try:
                if outcome.error:
                    raise outcome.error
                for each in by_metric:
                    each.add(row, record, outcome.grades.get(each.metric.name))
            except SwiftliteError as error:
                raise type(error)(f"row {record.get('row', number)}: {error}") from error
            for name in _counts_of(record, outcome.grades):
                counted[name].add(row)
            if keep_rows:
                kept.append(record | {"scores": outcome.scores})

    counts = {name: len(counted[name]) for name in COUNTS}
    if not counted["answered"]:
        raise InvalidRequestError(
            f"all {counts['total']} rows failed, so there is nothing to score: {record.get('error')}"
        )
    for each in by_metric:
        if not each.values:
            skips = f"the metric {each.metric.name} gave None for every answer"
            raise InvalidRequestError(skips if each.has_skipped else _NO_LABELS)
    columns = [(name, each.by_row(values)) for each in by_metric for name, values in each.columns()]
    means = {name: Score(fmean(rows.values()), *interval_of([*rows.values()])) for name, rows in columns}
    for name, uses in Counter([*COUNTS, *(name for name, _ in columns)]).items():
        if uses > 1:
            raise InvalidRequestError(f"the name {name!r} is taken: give that score another")
    return Evaluation(means, **counts, rows=kept, by_row=dict(columns), row_keys=frozenset(counted["total"]))


def _key_by_position(number: int, record: Record) -> Hashable:
    """With the question and the reference, so that another dataset's row is not paired with it."""
    content = json.dumps([number, prompt_of(record), record.get("labels")], sort_keys=True, default=str)
    return xxhash.xxh3_128_digest(content.encode())


def _counts_of(record: Record, grades: Grades) -> list[str]:
    if not is_answered(record):
        return ["total", "failed"]
    samples = [sample for each in grades.values() for sample in each]
    applies = {
        "truncated": is_truncated(record),
        "unlabelled": not has_label(record),
        "timed_out": any(isinstance(sample, TimedOut) for sample in samples),
        "skipped": any(None in sample.values() for sample in samples),
    }
    return ["total", "answered", *(name for name in applies if applies[name])]


class _MetricScores:
    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.values: dict[str, list[list[float]]] = defaultdict(list)  # by name, record and sample
        self.has_skipped = False
        self._failures: list[Hashable] = []
        self._rows: list[Hashable] = []  # of each record that was scored
        self._sizes: set[int] = set()
        self._votes: list[float] = []

    def add(self, row: Hashable, record: Record, scores: list[SampleScores] | None) -> None:
        if scores is None:
            applies = has_label(record) or not self.metric.needs_label
            if not is_answered(record) and (applies or not record.get("messages")):  # unread, it may have a reference
                self._failures.append(row)
            return
        if self.values and self.values.keys() != scores[0].keys():
            raise other_names(self.metric.name)
        self._sizes.add(len(scores))
        by_name = {name: [value for score in scores if (value := score[name]) is not None] for name in scores[0]}
        if not all(by_name.values()):
            self.has_skipped = True
            return
        self._rows.append(row)
        for name, values in by_name.items():
            self.values[name].append(values)
        if self.metric.same_answer and len(scores) > 1:
            answers = list(map(final_answer_of, samples_of(record)))
            self._votes.append(_majority(answers, by_name[self.metric.name], self.metric.same_answer))

    def by_row(self, column: list[float]) -> dict[Hashable, float]:
        groups = defaultdict(list)
        for row, value in [*zip(self._rows, column, strict=True), *((row, 0.0) for row in self._failures)]:
            groups[row].append(value)
        return {row: fmean(values) for row, values in groups.items()}

    def columns(self) -> Iterator[tuple[str, list[float]]]:
        """Each score's name, and its value for each record."""
        if len(self._sizes) > 1:
            raise InvalidRequestError("the rows have different numbers of samples, so they are not of one job")
        [n] = self._sizes
        for name, rows in self.values.items():
            yield name, [fmean(row) for row in rows]
            if n > 1 and self.metric.can_pass and all(len(row) == n and is_binary(row) for row in rows):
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


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of these samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)

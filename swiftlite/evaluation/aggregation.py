"""From records to scores: means over rows with their 95% confidence intervals, pass@k and majority votes."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from infer_engines.errors import InvalidRequestError, SwiftliteError
from swiftlite.batch.results import Record, dataset_row_of, is_truncated, samples_of
from swiftlite.data.columns import label_columns, reference_columns
from swiftlite.data.dataset import Dataset
from swiftlite.data.examples import label_in
from swiftlite.evaluation.intervals import interval_of, is_binary
from swiftlite.evaluation.metrics import Metric, OutOfTimeError

# The fields of an `Evaluation` that count rows, and what a table calls them.
COUNTS = {
    "total": "rows",
    "failed": "failed (score 0)",
    "truncated": "cut at the token limit",
    "unlabelled": "no reference answer",
    "timed_out": "too slow to compare (score 0)",
}

_NO_LABEL: tuple[object, ...] = (None, "", [])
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


def check_labelled(dataset: Dataset, metrics: Sequence[Metric]) -> None:
    if any(metric.needs_label for metric in metrics):
        if example := dataset.with_rival_references:
            raise _rivals(f"{example.dataset or 'the dataset'}, {example.place}", reference_columns(example.columns))
        if not dataset.labelled:
            raise InvalidRequestError(_NO_LABELS)


def _rivals(place: str, columns: list[str]) -> InvalidRequestError:
    return InvalidRequestError(
        f"{place}: the reference answer may be {' or '.join(columns)}. "
        f'Run the job with --columns \'{{"{columns[0]}": "response"}}\' or the like to choose'
    )


def _with_label(record: Record, place: str) -> Record:
    """A job that had no use for a reference answer has copied the columns that may be one."""
    cells = {name: cell for name, cell in record.items() if name != "response"}
    if record.get("labels") not in _NO_LABEL or not record.get("messages") or len(label_columns(cells)) < 2:
        return record
    if len(columns := reference_columns(cells)) > 1:
        raise _rivals(place, columns)
    return record | {"labels": label_in(columns[0], cells[columns[0]])} if columns else record


def score_records(
    records: Iterable[Record], metrics: Sequence[Metric], *, keep_rows: bool = False, distinct: bool = False
) -> Evaluation:
    """Unless the records are known to be of `distinct` rows, those of one row are averaged, and count once."""
    by_metric = [_MetricScores(metric) for metric in metrics]
    needs_labels = any(metric.needs_label for metric in metrics)
    kept = []
    counted: dict[str, set[Hashable]] = {name: set() for name in (*COUNTS, "answered")}
    for number, record in enumerate(records):
        row = (not distinct and dataset_row_of(record)) or number
        place = f"row {record.get('row', number)}"
        record = _with_label(record, place) if needs_labels else record
        has_label = record.get("labels") not in _NO_LABEL
        answered = samples_of(record)[0].get("response") is not None
        scores: dict[str, list[float]] = {}
        for each in by_metric:
            applies = has_label or not each.metric.needs_label
            if answered and applies:
                try:
                    scores |= each.add(row, record)
                except SwiftliteError as error:
                    raise type(error)(f"{place}: {error}") from error
            elif not answered and (applies or not record.get("messages")):  # an unread row may have had a reference
                each.failures.append(row)
        counted["total"].add(row)
        counted["answered" if answered else "failed"].add(row)
        if answered and is_truncated(record):
            counted["truncated"].add(row)
        if answered and not has_label:
            counted["unlabelled"].add(row)
        if keep_rows:
            kept.append(record | {"scores": scores})

    counted["timed_out"].update(*(each.timed_out for each in by_metric))
    counts = {name: len(counted[name]) for name in COUNTS}
    if not counted["answered"]:
        raise InvalidRequestError(
            f"all {counts['total']} rows failed, so there is nothing to score: {record.get('error')}"
        )
    if not all(each.values for each in by_metric):
        raise InvalidRequestError(_NO_LABELS)
    columns = [(name, each.by_row(values)) for each in by_metric for name, values in each.columns()]
    means = {name: Score(fmean(values), *interval_of(values)) for name, values in columns}
    for name, uses in Counter([*COUNTS, *(name for name, _ in columns)]).items():
        if uses > 1:
            raise InvalidRequestError(f"the name {name!r} is taken: give that score another")
    return Evaluation(means, **counts, rows=kept)


class _MetricScores:
    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.values: dict[str, list[list[float]]] = defaultdict(list)  # by name, record and sample
        self.failures: list[Hashable] = []
        self.timed_out: set[Hashable] = set()
        self._rows: list[Hashable] = []  # of each record that was scored
        self._votes: list[float] = []

    def add(self, row: Hashable, record: Record) -> dict[str, list[float]]:
        answers = [sample["response"] for sample in samples_of(record)]
        scores = [self._score(row, answer, record) for answer in answers]
        names = self.values.keys() or scores[0].keys()
        if any(score.keys() != names for score in scores):
            raise InvalidRequestError(f"the metric {self.metric.name} must give the same names for every answer")
        self._rows.append(row)
        by_name = {name: [score[name] for score in scores] for name in names}
        for name, values in by_name.items():
            self.values[name].append(values)
        if self.metric.same_answer and len(answers) > 1:
            self._votes.append(_majority(answers, by_name[self.metric.name], self.metric.same_answer))
        return by_name

    def _score(self, row: Hashable, answer: str, record: Record) -> dict[str, float]:
        try:
            return self.metric.score(answer, record)
        except OutOfTimeError:
            self.timed_out.add(row)
            return {self.metric.name: 0.0}

    def by_row(self, column: list[float]) -> list[float]:
        groups = defaultdict(list)
        for row, value in [*zip(self._rows, column, strict=True), *((row, 0.0) for row in self.failures)]:
            groups[row].append(value)
        return list(map(fmean, groups.values()))

    def columns(self) -> Iterator[tuple[str, list[float]]]:
        """Each score's name, and its value for each record."""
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


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of these samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)

"""Applies metrics to a stream of records, in order, with the calls of async metrics overlapping."""

import inspect
import json
import os
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache

from infer_engines.engine.background import BackgroundLoop
from infer_engines.engine.futures import SafeFuture
from infer_engines.errors import InvalidRequestError, SwiftliteError
from swiftlite.batch.results import Record, samples_of
from swiftlite.data.cells import has_object
from swiftlite.data.columns import label_columns, reference_columns
from swiftlite.data.examples import label_in

SampleScores = dict[str, float | None]  # None where a reward function skips the sample

MAX_PENDING_SAMPLES = 64

_NO_LABEL: tuple[object, ...] = (None, "", [])


class TimedOut(SampleScores):
    """The scores of an answer that a metric gave up on."""


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[Record], list[SampleScores] | Awaitable[list[SampleScores]]]  # of each sample
    same_answer: Callable[[str, str], bool] | None = None  # for voting. A text with no answer differs from itself
    needs_label: bool = True
    needs_text: bool = False  # as its label, or a number
    needs_ids: bool = False
    can_pass: bool = True  # values that are all 0 or 1 mean wrong and right


Grades = dict[str, list[SampleScores]]  # by metric, of those that apply to the record


@dataclass
class Scored:
    record: Record
    grades: Grades = field(default_factory=dict)
    error: SwiftliteError | None = None

    @property
    def scores(self) -> dict[str, list[float | None]]:
        """As a record has them: under each name, a value for each sample."""
        return {name: [sample[name] for sample in samples] for samples in self.grades.values() for name in samples[0]}


def scored(
    records: Iterable[Record], metrics: Sequence[Metric], known: dict[int, Grades] | None = None
) -> Generator[Scored, None, None]:
    """`known` has the grades that need no second call, by the record's position."""
    pending: deque[_Scoring] = deque()
    try:
        for number, record in enumerate(records):
            pending.append(_Scoring(record, metrics, (known or {}).get(number)))
            while pending and (pending[0].is_done or sum(each.size for each in pending) >= MAX_PENDING_SAMPLES):
                yield pending[0].result()
                pending.popleft()
        while pending:
            yield pending[0].result()
            pending.popleft()
    finally:
        for each in pending:
            each.cancel()


class _Scoring:
    def __init__(self, record: Record, metrics: Sequence[Metric], known: Grades | None) -> None:
        self.size = len(samples_of(record))
        self._scored = Scored(record, known or {})
        self._futures: dict[str, SafeFuture[list[SampleScores]]] = {}
        try:
            if any(metric.needs_label for metric in metrics):
                self._scored.record = record = _with_label(record)
            if known is None and is_answered(record):
                for metric in metrics:
                    if metric.needs_text and has_object(record.get("labels")):
                        raise InvalidRequestError(not_text(record["labels"]))
                    if has_label(record) or not metric.needs_label:
                        self._start(metric, record)
        except SwiftliteError as error:
            self._scored.error = error

    def _start(self, metric: Metric, record: Record) -> None:
        if inspect.iscoroutine(scores := metric.score(record)):
            self._futures[metric.name] = _event_loop(os.getpid()).submit(scores)
        self._scored.grades[metric.name] = scores if isinstance(scores, list) else []

    @property
    def is_done(self) -> bool:
        return all(future.done() for future in self._futures.values())

    def result(self) -> Scored:
        try:
            self._scored.grades |= {name: future.result() for name, future in self._futures.items()}
            for name, samples in self._scored.grades.items():
                if any(sample.keys() != samples[0].keys() for sample in samples):
                    raise other_names(name)
        except SwiftliteError as error:
            self._scored.error = self._scored.error or error
        return self._scored

    def cancel(self) -> None:
        for future in self._futures.values():
            _event_loop(os.getpid()).cancel(future)


@cache
def _event_loop(process_id: int) -> BackgroundLoop:
    """One for the process's life, since a client's connections belong to a loop. The caller may be inside its own."""
    return BackgroundLoop("swiftlite-metrics")


def is_answered(record: Record) -> bool:
    return samples_of(record)[0].get("response") is not None


def has_label(record: Record) -> bool:
    return record.get("labels") not in _NO_LABEL


def spelled(label: object) -> str:
    if isinstance(label, float):
        return format(Decimal(repr(label)), "f")  # not 1e-05, in which e would be Euler's number
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def _with_label(record: Record) -> Record:
    """A job that had no use for a reference answer has copied the columns that may be one."""
    cells = {name: cell for name, cell in record.items() if name != "response"}
    if has_label(record) or not record.get("messages") or len(label_columns(cells)) < 2:
        return record
    if len(columns := reference_columns(cells)) > 1:
        raise InvalidRequestError(rivals(columns))
    return record | {"labels": label_in(columns[0], cells[columns[0]])} if columns else record


def rivals(columns: list[str]) -> str:
    return (
        f"the reference answer may be {' or '.join(columns)}. "
        f'Run the job with --columns \'{{"{columns[0]}": "response"}}\' or the like to choose'
    )


def not_text(label: object) -> str:
    return (
        f"the reference answer is an object, {spelled(label)[:80]}, and the built-in metrics compare text. "
        """Run the job with --columns '{"COLUMN.KEY": "response"}' to name its part, or pass a metric of your own. """
        "To compare it as text, save it as a string in JSON Lines"
    )


def other_names(metric: str) -> InvalidRequestError:
    return InvalidRequestError(f"the metric {metric} must give the same names for every answer")

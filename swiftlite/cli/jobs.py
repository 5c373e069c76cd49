"""A checkpoint's run over a dataset into a result file, which the same command resumes."""

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from infer_engines.errors import UnsupportedError
from infer_engines.protocol import InferEngine
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.batch.results import Record, ResultFile, read_records
from swiftlite.cli.checkpoints import Checkpoint
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.output import say
from swiftlite.data.dataset import Dataset
from swiftlite.evaluation.aggregation import Evaluation, score_records
from swiftlite.evaluation.scoring import Grades, Metric, scored

ROWS_FAILED = 3  # the exit status of a job that ran to its end, so that running it again would change nothing

_LOG_SECONDS = 60


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    dataset: Dataset
    stamp: dict[str, Any]
    path: Path
    loader: EngineLoader  # which a command's jobs share
    load_runner: Callable[[EngineLoader, Checkpoint], BatchRunner]


class JobScores:
    """Scores a job's records on their way to its file, and then the whole file, with no second call for those."""

    def __init__(self, job: Job, metrics: Sequence[Metric]) -> None:
        self._job, self._metrics = job, metrics
        self._known: dict[int, Grades] = {}
        self.needs_ids = any(metric.needs_ids for metric in metrics)

    def added_to(self, records: Iterable[Record]) -> Generator[Record, None, None]:
        """A metric that fails costs no answer: `evaluation` tries it again, and raises."""
        if not self._metrics or "defaults" not in self._job.stamp:  # the first release's records stay of one kind
            yield from records
            return
        has_failed = False
        with contextlib.closing(scored(records, self._metrics)) as outcomes:
            for outcome in outcomes:
                record = outcome.record
                if not outcome.error:
                    self._known[record["row"]] = outcome.grades
                    record = record | {"scores": outcome.scores}
                elif not has_failed:
                    has_failed = True
                    say(f"Row {record['row']}: {outcome.error}. The job goes on, and such records have no scores.")
                yield record

    def evaluation(self) -> Evaluation:
        records, distinct = read_records(self._job.path), not self._job.dataset.has_repeats
        return score_records(records, self._metrics, distinct=distinct, known=self._known)


def run_job(job: Job, results: ResultFile, scores: JobScores, show: Callable[[Record], None] | None = None) -> None:
    size, rows = job.dataset.size, results.rows
    if rows == size:
        say(f"{results.path} is already complete: {_counts(results)}.")
        return
    say(f"Resuming {results.path} after {rows} of {size} rows." if rows else f"Writing {results.path}.")
    if results.default_dtype:  # this device may have another
        with EngineLoader(job.loader.options | {"dtype": results.default_dtype}, [job.checkpoint]) as loader:
            _write(job.load_runner(loader, job.checkpoint), job.dataset, results, scores, show)
        return
    runner = job.load_runner(job.loader, job.checkpoint)
    if not rows and {"dtype", "server"}.isdisjoint(job.stamp):
        results.default_dtype = _dtype_of(runner.engine)
    _write(runner, job.dataset, results, scores, show)


def _dtype_of(engine: InferEngine) -> str | None:
    from infer_engines.weights.modules import main_dtype

    try:
        return str(main_dtype(cast("Any", engine).core.backend.layout().skeleton)).removeprefix("torch.")
    except UnsupportedError:  # another package's backend need not describe its tensors
        return None


def _write(
    runner: BatchRunner, dataset: Dataset, results: ResultFile, scores: JobScores, show: Callable[[Record], None] | None
) -> None:
    runner = replace(runner, records_ids=scores.needs_ids)
    size, rows_before, tokens_before = dataset.size, results.rows, results.totals["tokens"]
    started = logged = time.monotonic()

    def throughput() -> str:
        tokens, seconds = results.totals["tokens"] - tokens_before, time.monotonic() - started
        return f"{tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} tokens/s"

    try:
        with (
            contextlib.closing(runner.records(dataset, rows_before)) as answered,
            contextlib.closing(scores.added_to(answered)) as records,
        ):
            for record in records:
                results.append(record)
                if show:
                    show(record)
                # A terminal has the engine's progress bar. A log file gets a line now and then.
                if (now := time.monotonic()) > logged + _LOG_SECONDS and not sys.stderr.isatty():
                    logged, left = now, (now - started) * (size - results.rows) / (results.rows - rows_before)
                    say(f"{results.rows} of {size} rows: {throughput()}, about {timedelta(seconds=round(left))} left.")
    except (KeyboardInterrupt, SystemExit):
        say(f"\nStopped after {results.rows} of {size} rows. The same command resumes the job.")
        raise
    say(f"Wrote {results.path}: {_counts(results)}. {throughput()}.")


def _counts(results: ResultFile) -> str:
    totals = results.totals
    failed = f"{totals['failed']} failed" + (" (see `error` in their records)" if totals["failed"] else "")
    return f"{results.rows} rows, {failed}, {totals['truncated']} cut at the token limit"

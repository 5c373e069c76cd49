"""A checkpoint's run over a dataset into a result file, which the same command resumes."""

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from infer_engines.errors import UnsupportedError
from infer_engines.protocol import InferEngine
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.batch.results import Record, ResultFile
from swiftlite.cli.checkpoints import Checkpoint
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.output import say
from swiftlite.data.dataset import Dataset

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


def run_job(job: Job, results: ResultFile, show: Callable[[Record], None] | None = None) -> None:
    size, rows = job.dataset.size, results.rows
    if rows == size:
        say(f"{results.path} is already complete: {_counts(results)}.")
        return
    say(f"Resuming {results.path} after {rows} of {size} rows." if rows else f"Writing {results.path}.")
    if results.default_dtype:  # this device may have another
        with EngineLoader(job.loader.options | {"dtype": results.default_dtype}, [job.checkpoint]) as loader:
            _write(job.load_runner(loader, job.checkpoint), job.dataset, results, show)
        return
    runner = job.load_runner(job.loader, job.checkpoint)
    if not rows and {"dtype", "server"}.isdisjoint(job.stamp):
        results.default_dtype = _dtype_of(runner.engine)
    _write(runner, job.dataset, results, show)


def _dtype_of(engine: InferEngine) -> str | None:
    from infer_engines.weights.modules import main_dtype

    try:
        return str(main_dtype(cast("Any", engine).core.backend.layout().skeleton)).removeprefix("torch.")
    except UnsupportedError:  # another package's backend need not describe its tensors
        return None


def _write(runner: BatchRunner, dataset: Dataset, results: ResultFile, show: Callable[[Record], None] | None) -> None:
    size, rows_before, tokens_before = dataset.size, results.rows, results.totals["tokens"]
    started = logged = time.monotonic()

    def throughput() -> str:
        tokens, seconds = results.totals["tokens"] - tokens_before, time.monotonic() - started
        return f"{tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} tokens/s"

    try:
        with contextlib.closing(runner.records(dataset, rows_before)) as records:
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

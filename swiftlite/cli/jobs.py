"""A checkpoint's run over a dataset into a result file, which the same command resumes."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import timedelta
from pathlib import Path
from typing import Any

import xxhash

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.requests import RequestConfig
from swiftlite.batch.results import Record, ResultFile
from swiftlite.cli.checkpoints import Checkpoint
from swiftlite.cli.engines import Engines
from swiftlite.cli.flags import DataFlags, ModelFlags, SamplingFlags
from swiftlite.cli.output import say
from swiftlite.data.dataset import Dataset

ROWS_FAILED = 3  # the exit status of a job that ran to its end, so that running it again would change nothing

_LOG_SECONDS = 60
_MAX_STAMP_TEXT = 64
# They decide where a job runs and how fast. Changing them is how one gets past running out of memory.
_CAPACITY_OPTIONS = {
    "replicas",
    "ray_options",
    *("device", "devices", "device_ids", "trust_remote_code", "max_num_seqs", "max_batch_tokens", "kv_cache_bytes"),
    *("pack_weights", "gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_batched_tokens", "enforce_eager"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_prefix_caching", "disable_custom_all_reduce"),
    *("kernels", "graphs", "max_lora_rank", "tp", "cache_max_entry_count"),
    *("tp_size", "ep_size", "mem_fraction_static", "max_total_tokens", "chunked_prefill_size", "disable_cuda_graph"),
    *("api_key", "admin_key", "timeout"),
}


@dataclass(frozen=True, kw_only=True)
class JobFlags(DataFlags, SamplingFlags, ModelFlags):
    def open_dataset(self, checkpoint: Checkpoint, limit: int | None = None) -> Dataset | None:
        specs, columns = list(self.val_dataset), self.columns
        if self.load_data_args and not specs:
            if checkpoint.saved is None:
                raise InvalidRequestError(
                    f"--load_data_args needs ms-swift's args.json, and {checkpoint.name} has none"
                )
            specs, saved_columns = checkpoint.saved.validation_data()
            columns = columns or saved_columns
            if not specs:
                say(f"{checkpoint.saved.path} names no validation data.")
        if not specs:
            return None
        if (sample := self.val_dataset_sample) is not None:
            checks.integer("--val_dataset_sample", sample, low=1, high=2**31)
        seed = checks.integer("--data_seed", self.data_seed, low=0, high=2**32 - 1)
        return Dataset.open(specs, columns, self.split, sample=sample, seed=seed, limit=limit)

    def refuse(self, reason: str, *names: str) -> None:
        """For flags that would otherwise be ignored."""
        for name in names:
            if getattr(self, name) not in (getattr(type(self), name, {}), {}):
                raise InvalidRequestError(f"--{name} {reason}")


def stamp_of(flags: SamplingFlags, engines: Engines, checkpoint: Checkpoint, dataset: Dataset) -> dict[str, Any]:
    """All that decides the records. A setting at its default is left out, so a later release can add settings."""
    prompting = checkpoint.prompting
    settings = {
        **flags.sampling(),
        **{
            spec.name: value
            for spec in fields(prompting)
            if spec.compare and (value := getattr(prompting, spec.name)) != spec.default
        },
        **{name: value for name, value in engines.options.items() if name not in _CAPACITY_OPTIONS},
        **({"merge_lora": True} if checkpoint.merges else {}),
    }
    short = {name: value if len(str(value)) <= _MAX_STAMP_TEXT else _digest(value) for name, value in settings.items()}
    identity = engines.identity(checkpoint, with_images=dataset.has_images)
    return {"rows": dataset.size, **identity, "data": dataset.digest, **short}


def default_path(folder: Path, stamp: dict[str, Any]) -> Path:
    """Named for the job and not for the time, so that the same command finds it again."""
    return folder / f"{_digest(stamp)}.jsonl"


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    dataset: Dataset
    config: RequestConfig
    results: ResultFile

    def run(self, engines: Engines, show: Callable[[Record], None] | None = None) -> None:
        results, size = self.results, self.dataset.size
        if results.rows == size:
            say(f"{results.path} is already complete: {self._counts()}.")
            return
        say(
            f"Resuming {results.path} after {results.rows} of {size} rows."
            if results.rows
            else f"Writing {results.path}."
        )
        runner = engines.runner(self.checkpoint, self.config)
        pace = _Pace(results, size)
        try:
            with contextlib.closing(runner.records(self.dataset, results.rows)) as records:
                for record in records:
                    results.append(record)
                    if show:
                        show(record)
                    pace.log()
        except (KeyboardInterrupt, SystemExit):
            say(f"\nStopped after {results.rows} of {size} rows. The same command resumes the job.")
            raise
        say(f"Wrote {results.path}: {self._counts()}. {pace}.")

    def _counts(self) -> str:
        totals = self.results.totals
        failed = f"{totals['failed']} failed" + (" (see `error` in their records)" if totals["failed"] else "")
        return f"{self.results.rows} rows, {failed}, {totals['truncated']} cut at the token limit"


class _Pace:
    def __init__(self, results: ResultFile, size: int) -> None:
        self._results, self._size = results, size
        self._rows_before, self._tokens_before = results.rows, results.totals["tokens"]
        self._started = self._logged = time.monotonic()

    def __str__(self) -> str:
        tokens, seconds = self._results.totals["tokens"] - self._tokens_before, time.monotonic() - self._started
        return f"{tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} tokens/s"

    def log(self) -> None:
        """A terminal has the engine's progress bar. A log file gets a line now and then."""
        if (now := time.monotonic()) > self._logged + _LOG_SECONDS and not sys.stderr.isatty():
            self._logged, rows = now, self._results.rows
            left = (now - self._started) * (self._size - rows) / (rows - self._rows_before)
            say(f"{rows} of {self._size} rows: {self}, about {timedelta(seconds=round(left))} left.")

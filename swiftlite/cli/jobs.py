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
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.flags import ModelFlags, SamplingFlags
from swiftlite.cli.output import say
from swiftlite.cli.parsing import flag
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
class JobFlags(SamplingFlags, ModelFlags):
    val_dataset: tuple[str, ...] = flag("Files, folders or hub ids, each as name[:subset][#N].", ())
    split: str | None = flag("The split of a folder or a hub dataset.")
    columns: dict[str, str] | None = flag('New names for columns, such as {"title": "query"}.')
    val_dataset_sample: int | None = flag("Take a random sample of N rows.")
    data_seed: int = flag("Seeds that sample (default: 42).", 42)
    load_data_args: bool = flag("Use the validation data that an ms-swift checkpoint was trained with.", False)
    metric: tuple[str, ...] = flag("acc, exact_match, math, rouge, or FILE.py:FUNCTION.", ())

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


def stamp_of(flags: SamplingFlags, loader: EngineLoader, checkpoint: Checkpoint, dataset: Dataset) -> dict[str, Any]:
    """All that decides the records. A setting at its default is left out, so a later release can add settings."""
    prompting = checkpoint.prompting
    settings = {
        **flags.sampling(),
        **{
            spec.name: value
            for spec in fields(prompting)
            if spec.compare and (value := getattr(prompting, spec.name)) != spec.default
        },
        **{name: value for name, value in loader.options.items() if name not in _CAPACITY_OPTIONS},
        **({"merge_lora": True} if checkpoint.merges else {}),
    }
    short = {name: value if len(str(value)) <= _MAX_STAMP_TEXT else _digest(value) for name, value in settings.items()}
    identity = loader.identity(checkpoint, with_images=dataset.has_images)
    return {"rows": dataset.size, **identity, "data": dataset.digest, **short}


def default_path(folder: Path, stamp: dict[str, Any]) -> Path:
    """Named for the job and not for the time, so that the same command finds it again."""
    return folder / f"{_digest(stamp)}.jsonl"


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def run_job(
    loader: EngineLoader,
    checkpoint: Checkpoint,
    dataset: Dataset,
    config: RequestConfig,
    results: ResultFile,
    show: Callable[[Record], None] | None = None,
) -> None:
    size, rows_before, tokens_before = dataset.size, results.rows, results.totals["tokens"]
    if rows_before == size:
        say(f"{results.path} is already complete: {_counts(results)}.")
        return
    say(f"Resuming {results.path} after {rows_before} of {size} rows." if rows_before else f"Writing {results.path}.")
    runner = loader.runner(checkpoint, config)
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

"""From a command's flags to its jobs: what each reads, all that decides its records, and where it writes them."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import xxhash

from infer_engines.errors import InvalidRequestError
from infer_engines.images.access import AllowedMedia
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.cli.checkpoints import Checkpoint, find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.job_flags import JobFlags
from swiftlite.cli.jobs import Job
from swiftlite.data.dataset import Dataset
from swiftlite.data.reading import Reading
from swiftlite.evaluation.aggregation import check_labelled
from swiftlite.evaluation.scoring import Metric

DEFAULTS = 2  # it goes up in a release that gives the same command other records

_MAX_STAMP_TEXT = 64
# They decide where a job runs and how fast. Changing them is how one gets past running out of memory.
_CAPACITY_OPTIONS = {
    "replicas",
    "ray_options",
    *("device", "devices", "device_ids", "trust_remote_code", "max_num_seqs", "max_batch_tokens", "kv_cache_bytes"),
    *("pack_weights", "gpu_memory_utilization", "kv_cache_memory_bytes", "max_num_batched_tokens", "enforce_eager"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_prefix_caching", "disable_custom_all_reduce"),
    *("kernels", "graphs", "overlap", "max_lora_rank", "tp", "cache_max_entry_count"),
    *("tp_size", "ep_size", "mem_fraction_static", "max_total_tokens", "chunked_prefill_size", "disable_cuda_graph"),
    *("api_key", "admin_key", "timeout"),
}
# Those of them that choose other kernels, which a deterministic job's rows would show.
_KERNEL_OPTIONS = {"enforce_eager", "tensor_parallel_size", "tp_size", "ep_size"}
_DRAFT_OPTIONS = {"draft_model", "num_speculative_tokens"}


class Planner:
    """Its public members settle what the flags leave open, so an earlier release is a subclass."""

    def __init__(self, flags: JobFlags) -> None:
        self.flags = replace(flags, temperature=0.0) if self.makes_greedy(flags) else flags

    def makes_greedy(self, flags: JobFlags) -> bool:
        asks_for_samples = flags.n > (flags.num_beams or 1) or bool(flags.filters())
        return flags.evaluates and flags.temperature is None and not asks_for_samples

    def check_flags(self) -> None:
        self.flags.check_all_take_effect()

    def check_dataset(self, dataset: Dataset, metrics: Sequence[Metric]) -> None:
        check_labelled(dataset, metrics)

    def checkpoints(self) -> list[Checkpoint]:
        return distinct(find_checkpoints(self.flags))

    def reading(self) -> Reading:
        flags = self.flags
        allowed = AllowedMedia(flags.allowed_media_domains, flags.allowed_local_media_path)
        return Reading(
            takes_train=not flags.metric,
            repeats=not flags.evaluates,
            template=flags.question_template(),
            use_hf=flags.use_hf,
            allowed=allowed,
        )

    def marks(self, dataset: Dataset) -> dict[str, Any]:
        """The stamp's other entries. Of the allowances, the folder shows in the digest of the data."""
        hosts = sorted(self.flags.allowed_media_domains)
        allowed = {"allowed_media_domains": _digest(hosts)} if hosts else {}
        return {"defaults": DEFAULTS, "distinct": not dataset.has_repeats, **allowed}

    def load_runner(self, loader: EngineLoader, checkpoint: Checkpoint) -> BatchRunner:
        return loader.runner(checkpoint, self.flags.config())

    def jobs(self, checkpoints: list[Checkpoint], metrics: Sequence[Metric], stack: contextlib.ExitStack) -> list[Job]:
        self.flags.config()
        self.check_flags()
        options, paths = self.flags.engine_options(), self.flags.result_paths()
        if len(paths) not in (0, len(checkpoints)):
            raise InvalidRequestError(f"--result_path takes a file for each of the {len(checkpoints)} checkpoints")
        self.check_dataset(dataset := self._dataset(checkpoints), metrics)
        loader, jobs = stack.enter_context(EngineLoader(options, checkpoints)), []
        for number, checkpoint in enumerate(checkpoints):
            stamp = self._stamp(loader, checkpoint, dataset)
            # Named for the job and not for the time, so that the same command finds it again.
            path = paths[number] if paths else self.flags.result_folder(checkpoint) / f"{_digest(stamp)}.jsonl"
            jobs.append(Job(checkpoint, dataset, stamp, path, loader, self.load_runner))
        if len({job.path.resolve() for job in jobs}) < len(jobs):
            raise InvalidRequestError("two checkpoints would write the same file: give each its own --result_path")
        return jobs

    def _dataset(self, checkpoints: list[Checkpoint]) -> Dataset:
        first, *others = checkpoints
        dataset = self.flags.open_dataset(first, self.reading())
        for other in () if self.flags.val_dataset else others:
            if self.flags.open_dataset(other, self.reading()).digest != dataset.digest:
                raise InvalidRequestError(
                    f"{first.name} and {other.name} name different validation data: choose with --val_dataset"
                )
        return dataset

    def _stamp(self, loader: EngineLoader, checkpoint: Checkpoint, dataset: Dataset) -> dict[str, Any]:
        """All that decides the records. A setting at its default is left out, so a later release can add settings."""
        settings = {
            **self.flags.sampling(),
            **checkpoint.prompting.settings(),
            **_deciding(loader.options),
            **({"merge_lora": True} if checkpoint.merges else {}),
        }
        short = {
            name: value if len(str(value)) <= _MAX_STAMP_TEXT else _digest(value) for name, value in settings.items()
        }
        identity = loader.identity(checkpoint, with_images=dataset.has_images)
        return {"rows": dataset.size, **identity, "data": dataset.digest, **short, **self.marks(dataset)}


def distinct(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    if len({checkpoint.name for checkpoint in checkpoints}) < len(checkpoints):
        raise InvalidRequestError("a checkpoint is listed twice")
    return checkpoints


def _deciding(options: dict[str, Any]) -> dict[str, Any]:
    """The native backend gives the same answers with any draft, and a server's process stands for its own options."""
    free = _CAPACITY_OPTIONS | (_DRAFT_OPTIONS if options["backend"] in ("native", "remote") else set())
    if options.get("deterministic"):
        free -= _KERNEL_OPTIONS
    return {name: value for name, value in options.items() if name not in free}


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())

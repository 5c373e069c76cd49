"""A job that the first release began keeps that release's defaults, so that its file never mixes two kinds of rows."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from infer_engines.errors import SwiftliteError
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.batch.results import first_stamp
from swiftlite.cli.checkpoints import Checkpoint, find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.job_flags import JobFlags
from swiftlite.cli.jobs import Job
from swiftlite.cli.output import say
from swiftlite.cli.planning import Planner, distinct
from swiftlite.data.dataset import Dataset
from swiftlite.data.reading import Reading
from swiftlite.evaluation.metrics import Metric

_FILTERS = ("top_k", "top_p", "min_p")


def plan_jobs(flags: JobFlags, metrics: Sequence[Metric], stack: contextlib.ExitStack) -> list[Job]:
    """If one of a command's jobs is that old, all are planned so, and the columns of a table stay comparable."""
    with contextlib.suppress(SwiftliteError):  # then that release did not run this command
        checkpoints = (old := FirstRelease(flags)).checkpoints()
        files = flags.result_paths() or [
            path for checkpoint in checkpoints for path in flags.result_folder(checkpoint).glob("*.jsonl")
        ]
        jobs = old.jobs(checkpoints, metrics, stack) if any(map(_is_old, files)) else []
        if path := next((job.path for job in jobs if _is_old(job.path)), None):
            say(f"{path} is from the first release, and keeps its defaults. For today's, choose a new --result_path.")
            return jobs
    planner = Planner(flags)
    return planner.jobs(planner.checkpoints(), metrics, stack)


def _is_old(path: Path) -> bool:
    stamp = first_stamp(path) or {}
    return "data" in stamp and "defaults" not in stamp


class FirstRelease(Planner):
    def makes_greedy(self, flags: JobFlags) -> bool:
        return flags.evaluates and not flags.temperature

    def check_flags(self) -> None:
        """It passed over flags that have no effect."""

    def check_dataset(self, dataset: Dataset, metrics: Sequence[Metric]) -> None:
        """Its references are settled when the records are scored."""

    def checkpoints(self) -> list[Checkpoint]:
        """It loaded the base model as it is stored, whatever args.json said, and accepted any merge."""
        self.flags.refuse("did not exist", "max_pixels")
        found = find_checkpoints(self.flags, merge_needs_adapter=False, as_trained=False)
        return [replace(checkpoint, merge_lora=checkpoint.merges or None) for checkpoint in distinct(found)]

    def reading(self) -> Reading:
        allowed = super().reading().allowed  # a hub dataset gets no more than today
        return Reading(splits=("train",), settles_references=False, img_tags=False, strict=False, allowed=allowed)

    def marks(self, dataset: Dataset) -> dict[str, Any]:
        return {}

    def load_runner(self, loader: EngineLoader, checkpoint: Checkpoint) -> BatchRunner:
        """Only a temperature or the checkpoint's `do_sample` turned sampling on, with all of its filters."""
        runner = super().load_runner(loader, checkpoint)
        config, saved = runner.config, runner.engine.generation_config.to_diff_dict()
        temperature, beams = config.temperature, config.num_beams
        if temperature is None:
            temperature = saved.get("temperature", 1.0) if saved.get("do_sample") and (beams or 1) == 1 else 0.0
            beams = beams or saved.get("num_beams")
        filters: dict[str, Any] = {name: getattr(config, name) if temperature else None for name in _FILTERS}
        if (beams or 1) == 1:
            filters = {name: saved.get(name) if value is None else value for name, value in filters.items()}
        return replace(runner, config=replace(config, temperature=temperature, num_beams=beams, **filters))

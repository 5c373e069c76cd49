"""A job that the first release began keeps that release's defaults, so that its file never mixes two kinds of rows."""

import contextlib
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import xxhash

from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.generation_config import amounts_to_greedy
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.batch.results import first_stamp
from swiftlite.cli.checkpoints import Checkpoint, find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.job_flags import JobFlags
from swiftlite.cli.jobs import Job
from swiftlite.cli.output import say
from swiftlite.cli.planning import Planner, distinct
from swiftlite.data.dataset import Dataset
from swiftlite.data.examples import Example
from swiftlite.data.questions import question_columns
from swiftlite.data.reading import Reading
from swiftlite.evaluation.scoring import Metric

_FILTERS = ("top_k", "top_p", "min_p")
_ROWS_TO_LOOK_AT = 1000


def plan_jobs(flags: JobFlags, metrics: Sequence[Metric], stack: contextlib.ExitStack) -> list[Job]:
    """A new job always has today's defaults, and shares a table only with old ones that mean the same."""
    old = _old_jobs(flags, metrics, stack)
    if old and all(old):
        for job in filter(None, old):
            say(f"{_origin(job)}, and keeps its defaults. For today's, choose a new --result_path.")
        return list(filter(None, old))
    planner = Planner(flags)
    jobs = planner.jobs(planner.checkpoints(), metrics, stack)
    return [_continued(earlier, job) if earlier else job for earlier, job in zip_longest(old, jobs)]


def _old_jobs(flags: JobFlags, metrics: Sequence[Metric], stack: contextlib.ExitStack) -> list[Job | None]:
    """For each checkpoint, the job that the first release began for this command. Empty if it left no file at all."""
    checkpoints = FirstRelease(flags).checkpoints()
    named = flags.result_paths()
    files = named or [path for checkpoint in checkpoints for path in flags.result_folder(checkpoint).glob("*.jsonl")]
    if not (old := list(filter(_is_old, files))):
        return []
    planner = FirstRelease(flags, [(first_stamp(path) or {})["data"] for path in old])
    try:
        return [job if _is_old(job.path) else None for job in planner.jobs(checkpoints, metrics, stack)]
    except SwiftliteError as error:
        reason = f"{old[0]} is from the first release, under whose defaults this command does not run: {error}"
        if named:
            raise InvalidRequestError(f"{reason}. For today's, choose a new --result_path") from error
        say(f"{reason}. That file is left alone.")
        return []


def _continued(old: Job, new: Job) -> Job:
    """Today's job in the old one's file, if they mean the same."""
    names = sorted((old.stamp.keys() | new.stamp.keys()) - {"defaults", "distinct", "allowed_media_domains"})
    changes = [name for name in names if old.stamp.get(name) != new.stamp.get(name)]
    if old.stamp.get("temperature") and _is_greedy_by_its_filters(old.checkpoint):
        changes.append("sampling")
    if not changes:
        return replace(old, loader=new.loader)
    advice = "To score every checkpoint with today's, choose a new --eval_output_dir or new files as --result_path"
    if old.dataset.splits != new.dataset.splits and set(changes) <= {"data", "rows"}:
        advice += f". To score every checkpoint on that split, pass --split {old.dataset.splits[0]}"
    raise InvalidRequestError(
        f"{_origin(old)}, and a new job would differ from it in: {', '.join(changes)}. {advice}. "
        "To finish the old jobs, name only their checkpoints"
    )


def _is_greedy_by_its_filters(checkpoint: Checkpoint) -> bool:
    """Such filters then overrode a temperature, and today give way to it."""
    from transformers import GenerationConfig

    try:
        saved = GenerationConfig.from_pretrained(checkpoint.base.location)
    except OSError:
        return False
    return amounts_to_greedy(saved.temperature, saved.top_k)


def _origin(job: Job) -> str:
    splits = f", which read the split {' and '.join(job.dataset.splits)}" if job.dataset.splits else ""
    rows = islice(job.dataset, _ROWS_TO_LOOK_AT)
    names = dict.fromkeys(name for example in rows for name in question_columns(example.columns))
    left_out = f", which put no column such as {' or '.join(names)} in a prompt" if names else ""
    return f"{job.path} is from the first release{splits}{left_out}"


def _is_old(path: Path) -> bool:
    stamp = first_stamp(path) or {}
    return "data" in stamp and "defaults" not in stamp


def _digest_of_ascii_rows(dataset: Dataset) -> str:
    """That release failed the other rows of a file that was not in Unicode, unless it took them for other text."""
    digest, failed = xxhash.xxh3_64(), Example(None, "", problem="it is not UTF-8")
    for example in dataset:
        text = json.dumps([example.messages, example.label, example.columns], ensure_ascii=False)
        digest.update((example if text.isascii() else failed).content())
    return digest.hexdigest()


class FirstRelease(Planner):
    def __init__(self, flags: JobFlags, begun: Collection[str] = ()) -> None:
        super().__init__(flags)
        self._begun = begun  # the digests of the data in its files

    def makes_greedy(self, flags: JobFlags) -> bool:
        return flags.evaluates and not flags.temperature

    def check_flags(self) -> None:
        """It passed over flags that have no effect."""
        self.flags.refuse("did not exist", "max_pixels", "prompt_template")

    def check_dataset(self, dataset: Dataset, metrics: Sequence[Metric]) -> None:
        """Its references are settled when the records are scored."""

    def checkpoints(self) -> list[Checkpoint]:
        """It loaded the base model as it is stored, whatever args.json said, and accepted any merge."""
        found = find_checkpoints(self.flags, merge_needs_adapter=False, as_trained=False)
        return [replace(checkpoint, merge_lora=checkpoint.merges or None) for checkpoint in distinct(found)]

    def reading(self) -> Reading:
        allowed = super().reading().allowed  # a hub dataset gets no more than today
        return Reading(
            splits=("train",),
            settles_references=False,
            knows_layouts=False,
            img_tags=False,
            strict=False,
            allowed=allowed,
        )

    def marks(self, dataset: Dataset) -> dict[str, Any]:
        """A job on a file that was not in Unicode keeps the digest that it began with."""
        if dataset.digest in self._begun:
            return {}
        if (digest := _digest_of_ascii_rows(dataset)) in self._begun:
            return {"data": digest}
        if self.flags.encoding or self.flags.result_paths():
            raise InvalidRequestError(
                "the data differs, so the dataset has changed or that release misread it. It took some bytes that are "
                "not UTF-8 for other text, and misread NumPy's lists in a CSV, Json() columns and some headers"
            )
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

"""`swift eval`: score checkpoints on a dataset or on lm-evaluation-harness tasks, or score result files."""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TextIO

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from swiftlite.batch.results import ResultFile
from swiftlite.cli.checkpoints import Checkpoint, find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.jobs import ROWS_FAILED, JobFlags, default_path, run_job, stamp_of
from swiftlite.cli.output import Column, own_stdout, print_table, say, score_file
from swiftlite.cli.parsing import flag, parse
from swiftlite.data.rows import jsonable
from swiftlite.data.text import expanded
from swiftlite.evaluation.aggregation import Score, check_labelled
from swiftlite.evaluation.metrics import find_metrics
from swiftlite.evaluation.tasks import Tasks
from swiftlite.templates.prompting import Prompting


@dataclass(frozen=True, kw_only=True)
class EvalFlags(JobFlags):
    """Score one or more checkpoints in a table. Without a model, score result files as they are."""

    temperature: float | None = flag("Default: 0, which is greedy.")
    result_path: tuple[str, ...] = flag("The files to score. With checkpoints, the file to write for each.", ())
    eval_output_dir: Path = flag("Where results go otherwise (default: eval_output).", Path("eval_output"))
    eval_limit: int | None = flag("Take only the first N rows.")
    eval_dataset: tuple[str, ...] = flag("lm-evaluation-harness tasks, in place of --val_dataset.", ())
    include_path: str | None = flag("A folder of your own such tasks.")
    num_fewshot: int | None = flag("Examples to put before each of a task's questions.")
    json: bool = flag("Print JSON in place of the table.", False)


def run(arguments: Sequence[str]) -> int:
    flags = parse(EvalFlags, "eval", arguments)
    if flags.eval_limit is not None:
        checks.integer("--eval_limit", flags.eval_limit, low=1)
    if not (flags.metric or flags.eval_dataset):
        raise InvalidRequestError("choose a --metric (acc, exact_match, math, rouge or FILE.py:FUNCTION)")
    with own_stdout() as stdout:
        if flags.eval_dataset:
            columns = _run_tasks(flags)
        elif flags.result_path and not (flags.model or flags.adapters):
            columns = _score_files(flags)
        else:
            columns = _run_jobs(flags)
        (_print_json if flags.json else print_table)(columns, stdout)
    return ROWS_FAILED if any(column.get("failed") for column in columns.values()) else 0


def _score_files(flags: EvalFlags) -> dict[str, Column]:
    others = [spec.name for spec in fields(flags) if spec.name not in ("result_path", "metric", "json")]
    flags.refuse("needs a model: result files are scored as they are", *others)
    metrics = find_metrics(flags.metric)
    return {path: score_file(expanded(path), metrics) for path in flags.result_path}


def _run_jobs(flags: EvalFlags) -> dict[str, Column]:
    flags.refuse("is for the tasks of --eval_dataset", "include_path", "num_fewshot")
    if flags.n > (flags.num_beams or 1) and not flags.temperature:
        raise InvalidRequestError(f"greedy samples are all equal, so --n {flags.n} needs a --temperature above 0")
    flags = replace(flags, temperature=flags.temperature or 0.0)
    config, options, checkpoints = flags.config(), flags.engine_options(), _distinct_checkpoints(flags)
    if len(flags.result_path) not in (0, len(checkpoints)):
        raise InvalidRequestError(f"--result_path takes a file for each of the {len(checkpoints)} checkpoints")
    metrics = find_metrics(flags.metric)
    if (dataset := flags.open_dataset(checkpoints[0], flags.eval_limit)) is None:
        raise InvalidRequestError("name the data with --val_dataset, or tasks with --eval_dataset")
    check_labelled(dataset, metrics)
    for other in checkpoints[1:] if not flags.val_dataset else ():
        if (theirs := flags.open_dataset(other, flags.eval_limit)) is None or theirs.digest != dataset.digest:
            raise InvalidRequestError(
                f"{checkpoints[0].name} and {other.name} name different validation data: choose with --val_dataset"
            )

    columns = {}
    with EngineLoader(options, checkpoints) as loader, contextlib.ExitStack() as stack:
        stamps = [stamp_of(flags, loader, checkpoint, dataset) for checkpoint in checkpoints]
        paths = [expanded(path) for path in flags.result_path] or [
            default_path(flags.eval_output_dir / checkpoint.short_name, stamp)
            for checkpoint, stamp in zip(checkpoints, stamps, strict=True)
        ]
        if len({path.resolve() for path in paths}) < len(paths):
            raise InvalidRequestError("two checkpoints would write the same file: give each its own --result_path")
        files = [stack.enter_context(ResultFile(*pair)) for pair in zip(paths, stamps, strict=True)]
        for checkpoint, results in zip(checkpoints, files, strict=True):
            run_job(loader, checkpoint, dataset, config, results)
            columns[checkpoint.name] = score_file(results.path, metrics)
    return columns


def _run_tasks(flags: EvalFlags) -> dict[str, Column]:
    unused = ("val_dataset", "split", "columns", "val_dataset_sample", "data_seed", "load_data_args", "metric")
    flags.refuse("does not go with --eval_dataset, whose tasks settle that", *unused, "n", "logprobs", "result_path")
    config, options, checkpoints = flags.config(), flags.engine_options(), _distinct_checkpoints(flags)
    for checkpoint in checkpoints:
        _check_prompting(checkpoint.prompting)
    tasks = Tasks(
        flags.eval_dataset, include_path=flags.include_path, limit=flags.eval_limit, num_fewshot=flags.num_fewshot
    )
    settings = {"stop" if name == "stop_words" else name: value for name, value in flags.sampling().items()}
    settings.pop("seed", None)
    folder = flags.eval_output_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    folder.mkdir(parents=True)

    columns: dict[str, Column] = {}
    with EngineLoader(options, checkpoints) as loader:
        for number, checkpoint in enumerate(checkpoints, 1):
            runner = loader.runner(checkpoint, config)
            _check_prompting(prompting := runner.prompting)  # a server's is known only now
            output = folder / f"{number}-{checkpoint.short_name}.json"
            columns[checkpoint.name] = tasks.run(
                runner.engine,
                chat=prompting.use_chat_template,
                system=prompting.system,
                seed=flags.seed,
                gen_kwargs=settings,
                adapter_request=runner.adapter,
                output=output,
            )
            runner.check_versions([runner.engine.weight_version])
            say(f"Wrote {output}. The prompts and scores are lm-evaluation-harness's, not EvalScope's.")
    return columns


def _check_prompting(prompting: Prompting) -> None:
    if prompting.use_chat_template and prompting.template and prompting.template_backend != "jinja":
        raise UnsupportedError(
            f"tasks use the model's own chat template, and not ms-swift's {prompting.template}: "
            "say so with --template_backend jinja, or use none with --use_chat_template false"
        )
    if prompting.enable_thinking is not None or prompting.response_prefix:
        raise UnsupportedError("--enable_thinking and --response_prefix do not go with --eval_dataset")


def _distinct_checkpoints(flags: EvalFlags) -> list[Checkpoint]:
    checkpoints = find_checkpoints(flags)
    if len({checkpoint.name for checkpoint in checkpoints}) < len(checkpoints):
        raise InvalidRequestError("a checkpoint is listed twice")
    return checkpoints


def _print_json(columns: dict[str, Column], stdout: TextIO) -> None:
    content = {
        name: {key: asdict(cell) if isinstance(cell, Score) else cell for key, cell in column.items()}
        for name, column in columns.items()
    }
    print(json.dumps(jsonable(content), indent=2), file=stdout)

"""`swift eval`: score checkpoints on a dataset or on lm-evaluation-harness tasks, or score result files."""

import contextlib
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, TextIO

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.requests import CONSTRAINTS
from swiftlite.batch.results import ResultFile, read_records
from swiftlite.cli.checkpoints import Checkpoint, find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.first_release import plan_jobs
from swiftlite.cli.job_flags import DATASET_FLAGS, JobFlags
from swiftlite.cli.jobs import ROWS_FAILED, JobScores, run_job
from swiftlite.cli.output import Column, column_of, own_stdout, print_table, say
from swiftlite.cli.parsing import flag, parse
from swiftlite.cli.planning import distinct
from swiftlite.data.rows import jsonable
from swiftlite.data.text import expanded
from swiftlite.evaluation.aggregation import Evaluation, Score, score_records
from swiftlite.evaluation.metrics import find_metrics
from swiftlite.evaluation.tasks import Tasks
from swiftlite.templates.prompting import Prompting


@dataclass(frozen=True, kw_only=True)
class EvalFlags(JobFlags):
    """Score one or more checkpoints in a table. Without a model, score result files as they are."""

    evaluates: ClassVar[bool] = True

    temperature: float | None = flag("Default: 0, which is greedy, unless --n or a filter asks for samples.")
    result_path: tuple[str, ...] = flag("The files to score. With checkpoints, the file to write for each.", ())
    eval_output_dir: Path = flag("Where results go otherwise (default: eval_output).", Path("eval_output"))
    eval_limit: int | None = flag("Take only the first N rows.")
    eval_dataset: tuple[str, ...] = flag("lm-evaluation-harness tasks, in place of --val_dataset.", ())
    include_path: str | None = flag("A folder of your own such tasks.")
    num_fewshot: int | None = flag("Examples to put before each of a task's questions.")
    json: bool = flag("Print JSON in place of the table.", False)

    def result_paths(self) -> list[Path]:
        return list(map(expanded, self.result_path))

    def result_folder(self, checkpoint: Checkpoint) -> Path:
        return self.eval_output_dir / checkpoint.short_name

    def row_limit(self) -> int | None:
        return self.eval_limit

    def check_all_take_effect(self) -> None:
        super().check_all_take_effect()
        if self.result_path:
            self.refuse("does not go with --result_path, which names the files in full", "eval_output_dir")


def run(arguments: Sequence[str]) -> int:
    flags = parse(EvalFlags, "eval", arguments)
    if flags.eval_limit is not None:
        checks.integer("--eval_limit", flags.eval_limit, low=1)
    if not (flags.metric or flags.eval_dataset):
        raise InvalidRequestError("choose a --metric (acc, exact_match, math, rouge or FILE.py:FUNCTION)")
    with own_stdout() as stdout:
        differences: dict[str, Column] = {}
        if flags.eval_dataset:
            columns = _run_tasks(flags)
        else:
            has_model = flags.model or flags.adapters
            evaluations = _score_files(flags) if flags.result_path and not has_model else _run_jobs(flags)
            columns = {name: column_of(evaluation) for name, evaluation in evaluations.items()}
            differences = _differences({name: evaluations[name] for name in _in_natural_order(evaluations)})
        columns = {name: columns[name] for name in _in_natural_order(columns)}
        (_print_json if flags.json else _print_tables)(columns, differences, stdout)
    return ROWS_FAILED if any(column.get("failed") for column in columns.values()) else 0


def _in_natural_order(names: Iterable[str]) -> list[str]:
    """A shell puts checkpoint-1000 before checkpoint-500. Only names that are alike but for numbers move."""
    shapes = {name: tuple(re.split(r"\d+", name)) for name in names}
    alike = defaultdict(list)
    for name in sorted(shapes, key=lambda name: list(map(int, re.findall(r"\d+", name)))):
        alike[shapes[name]].append(name)
    return [alike[shape].pop(0) for shape in shapes.values()]


def _differences(evaluations: dict[str, Evaluation]) -> dict[str, Column]:
    (first, baseline), *others = evaluations.items()
    differences: dict[str, Column] = {}
    for name, evaluation in others:
        try:
            differences[name] = evaluation.difference_from(baseline) | {"total": min(evaluation.total, baseline.total)}
        except InvalidRequestError as error:
            say(f"{name} is not compared with {first}: {error}.")
    return differences


def _score_files(flags: EvalFlags) -> dict[str, Evaluation]:
    others = [spec.name for spec in fields(flags) if spec.name not in ("result_path", "metric", "json")]
    flags.refuse("needs a model: result files are scored as they are", *others)
    metrics = find_metrics(flags.metric)
    return {path: score_records(read_records(expanded(path)), metrics) for path in flags.result_path}


def _run_jobs(flags: EvalFlags) -> dict[str, Evaluation]:
    flags.refuse("is for the tasks of --eval_dataset", "include_path", "num_fewshot")
    if not (flags.val_dataset or flags.load_data_args):
        raise InvalidRequestError("name the data with --val_dataset, or tasks with --eval_dataset")
    metrics = find_metrics(flags.metric)
    with contextlib.ExitStack() as stack:
        jobs = plan_jobs(flags, metrics, stack)
        files = [stack.enter_context(ResultFile(job.path, job.stamp)) for job in jobs]
        evaluations = {}
        # A job that resumes may need an engine of its own, so it runs before the shared one takes up memory.
        for job, results in sorted(zip(jobs, files, strict=True), key=lambda pair: not pair[1].rows):
            run_job(job, results, scores := JobScores(job, metrics))
            evaluations[job.checkpoint.name] = scores.evaluation()
    return {job.checkpoint.name: evaluations[job.checkpoint.name] for job in jobs}


def _run_tasks(flags: EvalFlags) -> dict[str, Column]:
    unused = (*DATASET_FLAGS, "n", "logprobs", "top_logprobs", "result_path")
    flags.refuse("does not go with --eval_dataset, whose tasks settle that", *unused)
    flags.refuse("does not go with --eval_dataset", *CONSTRAINTS, "split_reasoning", "max_reasoning_tokens")
    if flags.temperature is None and flags.filters():
        raise InvalidRequestError(f"--{flags.filters()[0]} needs a --temperature, since most tasks are greedy")
    config, options, checkpoints = flags.config(), flags.engine_options(), distinct(find_checkpoints(flags))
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


def _print_tables(columns: dict[str, Column], differences: dict[str, Column], stdout: TextIO) -> None:
    print_table(columns, stdout)
    if differences:
        print(file=stdout)
        print_table(differences, stdout, f"paired difference from {next(iter(columns))}")


def _print_json(columns: dict[str, Column], differences: dict[str, Column], stdout: TextIO) -> None:
    def cells(column: Column) -> dict[str, Any]:
        return {key: asdict(cell) if isinstance(cell, Score) else cell for key, cell in column.items()}

    content = {name: cells(column) for name, column in columns.items()}
    for name, column in differences.items():
        content[name]["paired_difference"] = {"baseline": next(iter(columns)), **cells(column)}
    print(json.dumps(jsonable(content), indent=2), file=stdout)

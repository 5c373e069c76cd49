"""`swift eval`: score checkpoints on a dataset or on lm-evaluation-harness tasks, or score result files."""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import ClassVar, TextIO

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from swiftlite.batch.results import ResultFile
from swiftlite.cli.checkpoints import Checkpoint, find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.first_release import plan_jobs
from swiftlite.cli.job_flags import DATASET_FLAGS, JobFlags
from swiftlite.cli.jobs import ROWS_FAILED, run_job
from swiftlite.cli.output import Column, own_stdout, print_table, say, score_file
from swiftlite.cli.parsing import flag, parse
from swiftlite.cli.planning import distinct
from swiftlite.data.rows import jsonable
from swiftlite.data.text import expanded
from swiftlite.evaluation.aggregation import Score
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
    if not (flags.val_dataset or flags.load_data_args):
        raise InvalidRequestError("name the data with --val_dataset, or tasks with --eval_dataset")
    metrics = find_metrics(flags.metric)
    with contextlib.ExitStack() as stack:
        jobs = plan_jobs(flags, metrics, stack)
        files = [stack.enter_context(ResultFile(job.path, job.stamp)) for job in jobs]
        columns: dict[str, Column] = {job.checkpoint.name: {} for job in jobs}
        # A job that resumes may need an engine of its own, so it runs before the shared one takes up memory.
        for job, results in sorted(zip(jobs, files, strict=True), key=lambda pair: not pair[1].rows):
            run_job(job, results)
            columns[job.checkpoint.name] = score_file(job.path, metrics, distinct=not job.dataset.has_repeats)
    return columns


def _run_tasks(flags: EvalFlags) -> dict[str, Column]:
    unused = (*DATASET_FLAGS, "n", "logprobs", "top_logprobs", "result_path")
    flags.refuse("does not go with --eval_dataset, whose tasks settle that", *unused)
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


def _print_json(columns: dict[str, Column], stdout: TextIO) -> None:
    content = {
        name: {key: asdict(cell) if isinstance(cell, Score) else cell for key, cell in column.items()}
        for name, column in columns.items()
    }
    print(json.dumps(jsonable(content), indent=2), file=stdout)

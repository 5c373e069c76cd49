"""`swift infer`: chat, answer a piped prompt, or answer every row of a dataset."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from infer_engines.errors import InvalidRequestError
from infer_engines.images.references import TAG, is_image_part
from swiftlite.batch.results import Record, ResultFile, samples_of
from swiftlite.cli.chat import Chat
from swiftlite.cli.checkpoints import Checkpoint, find_checkpoints
from swiftlite.cli.engines import EngineLoader
from swiftlite.cli.first_release import plan_jobs
from swiftlite.cli.job_flags import DATASET_FLAGS, JobFlags
from swiftlite.cli.jobs import ROWS_FAILED, JobScores, run_job
from swiftlite.cli.output import column_of, own_stdout, print_table
from swiftlite.cli.parsing import flag, parse
from swiftlite.data.rows import MAX_ROW_CHARACTERS
from swiftlite.evaluation.metrics import find_metrics


@dataclass(frozen=True, kw_only=True)
class InferFlags(JobFlags):
    """Chat, answer a prompt from stdin, or answer each row of a dataset. The same command resumes a job."""

    result_path: Path | None = flag("The JSONL file of records.")
    stream: bool | None = flag("Print answers as they come. Default: in a chat.")
    write_batch_size: int | None = flag("Has no effect: every record is written at once.")

    def result_paths(self) -> list[Path]:
        return [self.result_path] if self.result_path else []

    def result_folder(self, checkpoint: Checkpoint) -> Path:
        source = checkpoint.adapter or checkpoint.base
        if checkpoint.saved and source.is_local:
            return source.folder / "infer_result"
        return Path("result", checkpoint.short_name, "infer_result")


def run(arguments: Sequence[str]) -> int:
    flags = parse(InferFlags, "infer", arguments)
    flags.config()
    flags.engine_options()
    if len(flags.model) > 1 or len(flags.adapters) > 1:
        raise InvalidRequestError("swift infer runs one model and one adapter: swift eval compares several")
    with own_stdout() as stdout:
        if flags.val_dataset or flags.load_data_args:
            return _answer_dataset(flags, stdout)
        _chat(flags, stdout)
        return 0


def _answer_dataset(flags: InferFlags, stdout: TextIO) -> int:
    metrics = find_metrics(flags.metric) if flags.metric else []
    with contextlib.ExitStack() as stack:
        [job] = plan_jobs(flags, metrics, stack)
        results = stack.enter_context(ResultFile(job.path, job.stamp))
        scores = JobScores(job, metrics)
        run_job(job, results, scores, partial(_show, stdout) if flags.stream else None)
    if metrics:
        print_table({job.checkpoint.name: column_of(scores.evaluation())}, stdout)
    return ROWS_FAILED if results.totals["failed"] else 0


def _show(stdout: TextIO, record: Record) -> None:
    from tqdm import tqdm

    if "error" in record:
        lines = [f"[ERROR] {record['error']}"]
    else:
        labels = [] if record["labels"] is None else [f"[LABELS] {record['labels']}"]
        answers = [f"[RESPONSE] {sample['response']}" for sample in samples_of(record)]
        lines = [f"[QUERY] {_text(record['messages'][-2]['content'])}", *labels, *answers]
    with tqdm.external_write_mode(sys.stderr):  # which lifts the progress bar out of the way
        print(*lines, "-" * 50, sep="\n", file=stdout)


def _text(content: Any) -> str:
    """An image may be megabytes of base64."""
    if not isinstance(content, list):
        return str(content)
    return "".join(TAG if is_image_part(part) else part["text"] for part in content)


def _chat(flags: InferFlags, stdout: TextIO) -> None:
    [checkpoint], options = find_checkpoints(flags), flags.engine_options()
    flags.refuse("needs a dataset: pass --val_dataset", "n", "logprobs", *DATASET_FLAGS)
    piped = None if sys.stdin.isatty() else _read_prompt()
    saving = ResultFile(flags.result_path, {"chat": True}) if flags.result_path else contextlib.nullcontext()
    with saving as results, EngineLoader(options, [checkpoint]) as loader:
        chat = Chat(loader.runner(checkpoint, flags.config()), stdout, results, streams=flags.stream is not False)
        if piped is None:
            chat.converse()
        else:
            chat.answer(piped)


def _read_prompt() -> str:
    content = sys.stdin.buffer.read(MAX_ROW_CHARACTERS + 1)
    if len(content) > MAX_ROW_CHARACTERS:
        raise InvalidRequestError(f"the prompt on stdin is over the limit of {MAX_ROW_CHARACTERS:,} bytes")
    try:
        prompt = content.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        raise InvalidRequestError("the prompt on stdin is not UTF-8") from None
    if not prompt.strip():
        raise InvalidRequestError("stdin has no prompt and is not a terminal: pipe one in, or pass --val_dataset")
    return prompt

"""`swiftlite infer`: answer every row of a dataset."""

import json
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.progress import Progress
from swiftlite import InferEngine, InferRequest, RequestConfig, load_engine
from swiftlite.data.jsonl import Dataset, Line
from swiftlite.data.rows import Example, to_example, to_record


def _flag(name: str, description: str) -> Any:
    """Spelt with underscores, as in ms-swift, or with hyphens."""
    return typer.Option(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), help=description)


def infer(
    model: Annotated[str, _flag("model", "A hub id or a checkpoint folder.")],
    val_dataset: Annotated[str, _flag("val_dataset", "A JSONL file. FILE#N takes a fixed sample of N rows.")],
    result_path: Annotated[Path, _flag("result_path", "The JSONL file to write. It must not exist yet.")],
    max_new_tokens: Annotated[int | None, _flag("max_new_tokens", "The longest answer.")] = None,
    temperature: Annotated[float | None, _flag("temperature", "0 is greedy. Default: the checkpoint's.")] = None,
    seed: Annotated[int, _flag("seed", "Seeds the sampling.")] = 42,
) -> None:
    """Answer each row of a dataset, and write one record a row."""
    config = RequestConfig(max_tokens=max_new_tokens, temperature=temperature, seed=seed)
    dataset = Dataset(val_dataset)
    _check_readable(dataset)
    _check_writable(result_path)

    totals: Counter[str] = Counter()
    with (
        load_engine(model) as engine,
        # A lone surrogate in a cell is written back as the JSON escape that it came from.
        result_path.open("a", encoding="utf-8", errors="backslashreplace") as results,
        Progress(None, dataset.size) as progress,
    ):
        started = time.monotonic()
        for record in _answer(engine, dataset, config):
            print(json.dumps(record, ensure_ascii=False), file=results, flush=True)
            totals.update(record.get("usage", {"failed": 1}))
            progress.advance(1, lambda: totals["completion_tokens"])
    tokens = totals["completion_tokens"]
    rate = tokens / (time.monotonic() - started)
    print(f"Wrote {dataset.size} records to {result_path}: {tokens} tokens at {rate:.0f} tokens/s.", file=sys.stderr)
    if totals["failed"]:
        raise SwiftliteError(f"{totals['failed']} of the rows failed: see `error` in their records")


def _check_writable(path: Path) -> None:
    if path.exists() and path.stat().st_size:
        raise InvalidRequestError(f"{path} already exists: choose another --result_path, or remove it")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidRequestError(f"{path} cannot be written: choose another --result_path")


def _check_readable(dataset: Dataset) -> None:
    """A file without one good row is of the wrong kind. Say so before the model loads."""
    if all(isinstance(_read(line), SwiftliteError) for line in dataset):
        first = next(iter(dataset))
        raise InvalidRequestError(f"no row of {dataset.path} can be read. Line {first.number}: {_read(first)}")


def _read(line: Line) -> Example | SwiftliteError:
    try:
        return to_example(line.parse())
    except SwiftliteError as error:
        return error


def _answer(engine: InferEngine, dataset: Dataset, config: RequestConfig) -> Iterator[dict[str, Any]]:
    pending: deque[tuple[Line, Example | SwiftliteError]] = deque()

    def requests() -> Iterator[InferRequest]:
        for line in dataset:
            example = _read(line)
            pending.append((line, example))
            # An unreadable row goes in as an empty request, which fails at once and keeps the others' seeds in place.
            yield (
                InferRequest(example.messages, tools=example.tools)
                if isinstance(example, Example)
                else InferRequest([])
            )

    for row, response in enumerate(engine.infer_iter(requests(), config, use_tqdm=False, return_exceptions=True)):
        line, example = pending.popleft()
        if isinstance(example, SwiftliteError):
            yield {"row": row, "error": f"line {line.number}: {example}"}
        elif isinstance(response, SwiftliteError):
            yield {"row": row, "error": f"line {line.number}: {response}"}
        else:
            yield to_record(row, example, response)

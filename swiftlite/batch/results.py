"""A result file: JSON Lines that only grow, with the job's stamp in each record. There is no other resume state."""

import contextlib
import errno
import fcntl
import json
import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.logs import logger
from infer_engines.responses import Choice, InferResponse
from swiftlite.data.examples import Example
from swiftlite.data.text import open_text
from swiftlite.templates.prompting import Prompting

Record = dict[str, Any]

STAMP = "swiftlite"  # the field that says which job wrote a record

_SOMETIMES = ("samples", "error", "dataset", "scores", STAMP)

FORMAT = 1

_SYNC_SECONDS = 5.0


def answer_record(row: int, example: Example, response: InferResponse, prompting: Prompting) -> Record:
    samples = [_sample(choice, example, prompting) for choice in response.choices]
    usage = asdict(response.usage)
    del usage["cached_tokens"]  # it depends on what ran before, so a resumed job would differ
    return _record(row, example, samples[0], usage, {"samples": samples} if len(samples) > 1 else {})


def error_record(row: int, example: Example, cause: object) -> Record:
    nothing = {"response": None, "logprobs": None, "finish_reason": None}
    return _record(row, example, nothing, None, {"error": f"{example.place}: {cause}"})


def samples_of(record: Record) -> list[dict[str, Any]]:
    return record.get("samples") or [record]


def _sample(choice: Choice, example: Example, prompting: Prompting) -> dict[str, Any]:
    return {
        "response": prompting.answer(choice.text, example.template_options),
        "logprobs": choice.logprobs and asdict(choice.logprobs),
        "finish_reason": choice.finish_reason,
    }


def _record(row: int, example: Example, sample: dict[str, Any], usage: object, more: dict[str, Any]) -> Record:
    """ms-swift's fields, then ours, then the row's own columns."""
    answer = [] if sample["response"] is None else [{"role": "assistant", "content": sample["response"]}]
    record = {
        "row": row,
        "response": sample["response"],
        "labels": example.label,
        "logprobs": sample["logprobs"],
        "messages": [*example.messages, *answer],
        "finish_reason": sample["finish_reason"],
        "usage": usage,
        **more,
        **({"dataset": example.dataset} if example.dataset else {}),
    }
    for name, value in example.columns.items():
        while name in record or name in _SOMETIMES:
            name = f"dataset_{name}"
        record[name] = value
    return record


class ResultFile:
    """Entering locks the file and checks what it has. Nothing in it changes before the first `append`."""

    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        self.path = path
        self.rows = 0
        self.totals: Counter[str] = Counter()
        self._stamp = json.loads(json.dumps({"format": FORMAT, **job}))
        self._end = 0  # of the last whole record
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise self._refusal("is not a plain file")
        self._is_new = not self.path.exists()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            raise self._refusal(f"cannot be written ({error.strerror})") from None
        try:
            self._lock()
            self._scan()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._file, self._writing():
            if self._is_new and not self._end:
                self.path.unlink(missing_ok=True)
            else:
                os.fsync(self._file.fileno())

    def append(self, record: Record) -> None:
        # A lone surrogate in a cell is written back as the JSON escape that it came from.
        line = (json.dumps(record | {STAMP: self._stamp}, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
        with self._writing():
            if self._file.seek(0, os.SEEK_END) > self._end:
                self._file.truncate(self._end)  # a torn line
            written = 0
            while written < len(line):
                written += self._file.write(line[written:])
            self._count(record, len(line))
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def _lock(self) -> None:
        """This kind of lock dies with its process, and forked workers do not inherit it."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._refusal("is being written by another job") from None
            logger.warning(f"{self.path} cannot be locked ({error.strerror}), so a second writer would go unnoticed.")
        if not os.fstat(self._file.fileno()).st_nlink:  # that job removed it as we opened it
            raise self._refusal("was being written by another job")

    def _scan(self) -> None:
        # Through the locked descriptor, since closing any other would release the lock.
        self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as file:
            while start := file.read(len(opening := _opening(self.rows))):
                if not opening.startswith(start.rstrip(b"\0")):
                    raise self._foreign()
                line = start + file.readline()
                record = _parse(line)
                if record is None and not line.endswith(b"\n") and (self.rows or start.strip(b"\0")):
                    return  # torn, and after a power cut perhaps padded with zeros
                if record is None or not isinstance(stamp := record.get(STAMP), dict):
                    raise self._foreign()
                self._check_stamp(stamp)
                if line.endswith(b"\n"):
                    self._count(record, len(line))

    def _check_stamp(self, stamp: dict[str, Any]) -> None:
        _check_format(self.path, stamp)
        changes = []
        for name in sorted(stamp.keys() | self._stamp.keys()):
            if (old := stamp.get(name)) != (new := self._stamp.get(name)) and name != "rows":
                values = [json.dumps(value)[:40] if value is not None else "unset" for value in (old, new)]
                changes.append(
                    f"the {name} differs"
                    if name in ("model", "processor", "server", "data")
                    else f"{name} was {values[0]} and is now {values[1]}"
                )
        if changes:
            raise self._refusal(f"holds another job's results ({'; '.join(changes)})")

    def _count(self, record: Record, size: int) -> None:
        self.rows += 1
        self._end += size
        self.totals["failed"] += "error" in record
        self.totals["truncated"] += is_truncated(record)
        self.totals["tokens"] += (record.get("usage") or {}).get("completion_tokens", 0)

    def _foreign(self) -> InvalidRequestError:
        if self.rows:
            return self._refusal(
                f"has been edited or damaged: line {self.rows + 1} is not the record of row {self.rows}"
            )
        return self._refusal("exists, and is not a result file of swiftlite")

    def _refusal(self, state: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self.path} {state}: choose another --result_path")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SwiftliteError(
                f"cannot write {self.path}: {error.strerror}. Mend that, and the same command resumes the job"
            ) from None


def is_truncated(record: Record) -> bool:
    return any(sample.get("finish_reason") == "length" for sample in samples_of(record))


def read_records(path: Path) -> Iterator[Record]:
    """Of a result file, ours or ms-swift's."""
    if not path.is_file():
        raise InvalidRequestError(f"there is no result file {path}")
    count, expected = 0, 0
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            record = _parse(line)
            if not line.strip() or (record is None and count < expected and not line.endswith("\n")):
                continue
            if record is None or not _has_answers(record):
                raise InvalidRequestError(f"{path}, line {number}: it is not a JSON record with a response")
            if isinstance(stamp := record.get(STAMP), dict):
                _check_format(path, stamp)
                expected = stamp.get("rows", 0)
            count += 1
            yield record
    if not count:
        raise InvalidRequestError(f"{path} has no records")
    if expected not in (0, count):
        logger.warning(f"{path} has {count} records, and its job has {expected} rows. The scores are of those {count}.")


def _has_answers(record: Record) -> bool:
    samples = samples_of(record)
    if not (isinstance(samples, list) and all(isinstance(sample, dict) for sample in samples)):
        return False
    return all(isinstance(sample.get("response"), str) for sample in samples) or bool(record.get("error"))


def _opening(row: int) -> bytes:
    """How a row's record starts, by which even a torn one is known as ours."""
    return b'{"row": %d, "response": ' % row


def _parse(line: str | bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _check_format(path: Path, stamp: dict[str, Any]) -> None:
    if stamp.get("format") != FORMAT:
        raise InvalidRequestError(f"{path} is in format {stamp.get('format')}, which needs a newer swiftlite")

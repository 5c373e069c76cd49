"""A result file: JSON Lines that only grow, with the job's stamp in each record. There is no other resume state."""

import contextlib
import itertools
import json
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import xxhash

from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.responses import InferResponse
from swiftlite.batch.locking import WriterLock
from swiftlite.batch.thoughts import ThoughtFinder, starts_in_a_thought, without_thoughts
from swiftlite.data.examples import Example
from swiftlite.data.text import open_text
from swiftlite.templates.prompting import Prompting

Record = dict[str, Any]

STAMP = "swiftlite"  # the field that says which job wrote a record

_SPLIT_OFF = ("reasoning_content", "tool_calls")  # what `split_reasoning` takes out of a response
_UNSPLIT = "unsplit_response"  # only under `split_reasoning`. Without it, those two fields are the dataset's
_SOMETIMES = ("samples", "error", "dataset", "scores", "thought_end", "completion_ids", _UNSPLIT, STAMP)
_OF_THE_RUN = ("row", "response", "logprobs", "finish_reason", "usage", *_SOMETIMES)
_NOT_COMPARED = ("rows", "distinct", "default_dtype")
# What ms-swift writes in place of a value that JSON cannot hold, such as "<<<bytes>>>" for every inline image.
_PLACEHOLDER = re.compile(r'"<<<[^"]*>>>"|"<PIL\.')

FORMAT = 1

_SYNC_SECONDS = 5.0


def answer_record(
    row: int,
    example: Example,
    response: InferResponse,
    prompting: Prompting,
    thoughts: ThoughtFinder | None,
    *,
    ids: bool,
) -> Record:
    """`thoughts` is None where the engine has split them off."""
    samples, options = [], example.template_options
    for choice in response.choices:
        text = prompting.answer(choice.text, options)
        sample: dict[str, Any] = {"response": text}
        if thoughts is None:
            sample["response"] = prompting.answer_after_thought(choice.message.content, options)
            sample |= {name: getattr(choice.message, name) for name in _SPLIT_OFF} | {_UNSPLIT: text}
        elif (length := thoughts.answer_length(response.prompt_token_ids, choice)) is not None:
            sample["thought_end"] = max(len(text) - length, 0)
        sample |= {"logprobs": choice.logprobs and asdict(choice.logprobs), "finish_reason": choice.finish_reason}
        samples.append(sample | ({"completion_ids": choice.token_ids} if ids else {}))
    usage = asdict(response.usage)
    del usage["cached_tokens"]  # it depends on what ran before, so a resumed job would differ
    return _record(row, example, samples[0], usage, {"samples": samples} if len(samples) > 1 else {})


def error_record(row: int, example: Example, cause: object) -> Record:
    nothing = {"response": None, "logprobs": None, "finish_reason": None}
    return _record(row, example, nothing, None, {"error": f"{example.place}: {cause}"})


def samples_of(record: Record) -> list[dict[str, Any]]:
    return record.get("samples") or [record]


def whole_response_of(sample: dict[str, Any]) -> str:
    return str(sample.get(_UNSPLIT, sample["response"]))


def final_answer_of(sample: dict[str, Any]) -> str:
    """Empty after a thought that was cut off."""
    end = sample.get("thought_end")
    return without_thoughts(sample["response"][end if isinstance(end, int) else 0 :])


def prompt_of(record: Record) -> list[Any]:
    if not (isinstance(messages := record.get("messages"), list) and messages):
        return []
    has_answer = isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"
    return messages[:-1] if has_answer and len(messages) > 1 else messages


def columns_of(record: Record) -> dict[str, Any]:
    """The fields that come from the dataset."""
    of_the_run = (*_OF_THE_RUN, *_SPLIT_OFF) if _UNSPLIT in record else _OF_THE_RUN
    own = {name: value for name, value in record.items() if name not in of_the_run}
    return own | ({"messages": prompt} if (prompt := prompt_of(record)) else {})


def _record(row: int, example: Example, sample: dict[str, Any], usage: object, more: dict[str, Any]) -> Record:
    """ms-swift's fields, then ours, then the row's own columns."""
    answer = [] if sample["response"] is None else [{"role": "assistant", "content": sample["response"]}]
    record = {
        "row": row,
        "response": sample["response"],
        **{name: sample[name] for name in _SPLIT_OFF if name in sample},
        "labels": example.label,
        "logprobs": sample["logprobs"],
        "messages": [*example.messages, *answer],
        "finish_reason": sample["finish_reason"],
        "usage": usage,
        **sample,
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
        self.default_dtype: str | None = None  # that the first device chose, and the job keeps
        self._stamp = json.loads(json.dumps({"format": FORMAT, **job}))
        self._end = 0  # of the last whole record
        self._size = 0  # with any torn line
        self._synced = time.monotonic()
        self._has_stopped = False  # and has said why

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise self._refusal("is not a plain file")
        self._is_new = not self.path.exists()
        self._absolute = self.path.absolute()  # a metric may change the working directory
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            raise self._refusal(f"cannot be written ({error.strerror})") from None
        with contextlib.ExitStack() as opened:
            opened.enter_context(self._file)
            self._lock = opened.enter_context(WriterLock(self.path, self._file))
            self._scan()
            self._size = self._file.seek(0, os.SEEK_END)
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._opened, self._writing():
            if self._is_new and not self._end and not self._is_taken:
                self.path.unlink(missing_ok=True)
            else:
                os.fsync(self._file.fileno())
                if exc_info[0] is None and not self._has_stopped and not self._is_as_written:
                    raise self._stop()

    def append(self, record: Record) -> None:
        stamp = self._stamp | ({"default_dtype": self.default_dtype} if self.default_dtype else {})
        # A lone surrogate in a cell is written back as the JSON escape that it came from.
        line = (json.dumps(record | {STAMP: stamp}, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
        with self._writing():
            if self._is_taken:
                raise self._stop()
            if self._size > self._end:
                self._size = self._file.truncate(self._end)  # a torn line
            while (written := self._size - self._end) < len(line):
                self._size += self._file.write(line[written:])
            self._count(record, len(line))
            if time.monotonic() > self._synced + _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    @property
    def _is_taken(self) -> bool:
        """As when this job was suspended for so long that another took it for dead."""
        return self._lock.is_lost or not self._is_as_written

    @property
    def _is_as_written(self) -> bool:
        return self._is_at_its_path and self._file.seek(0, os.SEEK_END) == self._size

    @property
    def _is_at_its_path(self) -> bool:
        """An editor saves by putting a new file there, and the old one takes writes that nobody will see."""
        try:
            return os.path.samestat(self._absolute.stat(), os.fstat(self._file.fileno()))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _stop(self) -> SwiftliteError:
        self._has_stopped = True
        if self._is_at_its_path:
            return SwiftliteError(f"something else has written or taken over {self.path}, so this job stops")
        return SwiftliteError(
            f"{self.path} was replaced, moved or removed while this job wrote it, so the job stops. "
            "The same command resumes from what is there now"
        )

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
                    self.default_dtype = stamp.get("default_dtype")
                    self._count(record, len(line))

    def _check_stamp(self, stamp: dict[str, Any]) -> None:
        _check_format(self.path, stamp)
        changes = []
        for name in sorted(stamp.keys() | self._stamp.keys()):
            if (old := stamp.get(name)) != (new := self._stamp.get(name)) and name not in _NOT_COMPARED:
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


def first_stamp(path: Path) -> dict[str, Any] | None:
    """Of a job's file, if that is what it is."""
    if not path.is_file():
        return None
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(opening := _opening(0))) == opening:
            stamp = (_parse(opening + file.readline()) or {}).get(STAMP)
            return stamp if isinstance(stamp, dict) else None
    return None


def dataset_row_of(record: Record) -> Hashable | None:
    """What the records of one row of a dataset have in common, or None if nothing shows which row it was."""
    if isinstance(stamp := record.get(STAMP), dict) and stamp.get("distinct"):
        return str(stamp.get("data")), str(record.get("row"))
    own = columns_of(record)
    if not prompt_of(record):
        if not (record.get("error") and stamp):
            return None
        own |= {"error": record["error"], "dataset": record.get("dataset")}  # it could not be read
    content = json.dumps(own, sort_keys=True)
    return None if _PLACEHOLDER.search(content) else xxhash.xxh3_128_digest(content.encode())


def read_records(path: Path) -> Iterator[Record]:
    """Of a result file, ours or ms-swift's. It must have all of its job's rows, unless its name ends in `#N`."""
    wanted = None
    if not path.is_file() and (match := re.fullmatch("(.+)#([1-9][0-9]{0,11})", str(path))):
        path, wanted = Path(match[1]), int(match[2])
    if not path.is_file():
        raise InvalidRequestError(f"there is no result file {path}")
    count = 0
    written: dict[tuple[str, int], set[str]] = defaultdict(set)  # by each job's data and size
    thinkers = {_model_of(record) for record in itertools.islice(_records_in(path), wanted) if _was_opened(record)}
    for record in itertools.islice(_records_in(path), wanted):
        if _model_of(record) in thinkers:
            _mark_cut_thoughts(record)
        if isinstance(stamp := record.get(STAMP), dict) and isinstance(stamp.get("rows"), int):
            written[str(stamp.get("data")), stamp["rows"]].add(str(record.get("row")))
        count += 1
        yield record
    if not count:
        raise InvalidRequestError(f"{path} has no records")
    for (_, size), rows in written.items():
        if len(rows) < size and count != wanted:
            raise InvalidRequestError(
                f"{path} has {len(rows)} of its job's {size} rows: finish the job by running its command again, "
                f"or score just those as '{path}#{count}'"
            )


def _model_of(record: Record) -> str:
    return str(stamp.get("model") if isinstance(stamp := record.get(STAMP), dict) else None)


def _is_unmarked(sample: dict[str, Any]) -> bool:
    return "thought_end" not in sample and _UNSPLIT not in sample


def _was_opened(record: Record) -> bool:
    """Where the writer recorded no `thought_end`, only the thoughts that end show that the template opens them."""
    unmarked = [sample.get("response") for sample in samples_of(record) if _is_unmarked(sample)]
    return any(isinstance(text, str) and starts_in_a_thought(text) for text in unmarked)


def _mark_cut_thoughts(record: Record) -> None:
    for sample in filter(_is_unmarked, samples_of(record)):
        text = sample.get("response")
        if sample.get("finish_reason") == "length" and isinstance(text, str) and without_thoughts(text) == text:
            sample["thought_end"] = len(text)


def _records_in(path: Path) -> Iterator[Record]:
    is_ours = False
    # A job may have been killed in the middle of a character, so its own file is decoded a record at a time.
    with path.open("rb") if first_stamp(path) else open_text(path) as file:
        lines: Iterable[str | bytes] = file
        for number, line in enumerate(lines, 1):
            record = _parse(line)
            if not line.strip() or (record is None and is_ours and line[-1] not in ("\n", ord("\n"))):
                continue
            if record is None or not _has_answers(record):
                raise InvalidRequestError(f"{path}, line {number}: it is not a JSON record with a response")
            if isinstance(stamp := record.get(STAMP), dict):
                _check_format(path, stamp)
                is_ours = "rows" in stamp
            yield record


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

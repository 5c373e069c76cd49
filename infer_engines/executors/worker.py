"""The far side: one backend on one thread, which gives each message one reply, in order."""

import contextlib
import copy
import itertools
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from infer_engines import logs
from infer_engines.backends.base import Backend, Failure, GenerateJob, Job, Output, ScoreJob, Scores, Token
from infer_engines.errors import EngineError, SwiftliteError, UnsupportedError
from infer_engines.executors.backend_spec import Recipe
from infer_engines.lora import Adapter
from infer_engines.models.serialization import ModelDescription, describe_model
from infer_engines.protocol import Capability
from infer_engines.weights.transfer import serialization
from infer_engines.weights.transfer.writer import WeightWriter

Message = Sequence[Any]  # the name of a method of `Worker`, and its arguments
Cancel = tuple[int, int | None]  # a job, and a sample or all

TURN_SECONDS = 0.03  # long enough that a message costs little, and short enough for a stream


@dataclass(frozen=True)
class Description:
    name: str
    capabilities: frozenset[Capability]
    lacking: dict[Capability, str]
    max_num_seqs: int
    merged: set[str]
    first_update: str | None
    model: ModelDescription
    origin: str | None
    warnings: list[str]  # of its loading


def with_adapter(job: Job, adapter: Adapter | None) -> Job:
    """`dataclasses.replace` would give it another id."""
    vars(job := copy.copy(job))["adapter"] = adapter
    return job


class Worker:
    _backend: Backend
    _writer: WeightWriter

    def __init__(self, receive: Callable[[], Message], send: Callable[[Any], None]) -> None:
        self._receive, self._send = receive, send
        self._exits = contextlib.ExitStack()
        self._adapters: dict[int, Adapter] = {}  # by the ids of the front's
        self._to_come: dict[int, set[int]] = {}  # of each job: its unfinished samples, or its unscored positions

    def serve(self) -> None:
        """Until `receive` or `send` raises."""
        with self._exits:
            while True:
                self._answer(self._receive())

    def load(self, recipe: Recipe, is_one_of_many: bool) -> Description:
        folder = self._exits.enter_context(tempfile.TemporaryDirectory(prefix="swiftlite-"))
        with logs.held_back() as warnings:
            self._backend = backend = recipe.build(folder)
        self._exits.callback(backend.close)
        if backend.colocated_group is not None:
            raise UnsupportedError("a model that is split between a trainer's ranks cannot run in another process")
        source, backend.first_update = backend.first_update, None
        return Description(
            name=backend.name,
            capabilities=backend.capabilities,
            lacking=dict(backend.lacking),
            max_num_seqs=backend.max_num_seqs,
            merged=backend.take_merged(),
            first_update=source if isinstance(source, str) else None,
            model=describe_model(backend.info, backend.layout().skeleton, backend.info.name),
            origin=recipe.origin(backend.layout().skeleton) if is_one_of_many else None,
            warnings=warnings,
        )

    def close(self) -> None:
        self._exits.close()

    def turn(self, jobs: list[tuple[Job, int | None]], cancels: list[Cancel], adapters: set[int]) -> list[Output]:
        self._adapters = {key: adapter for key, adapter in self._adapters.items() if key in adapters}
        outputs: list[Output] = []
        for job, adapter_id in jobs:
            try:
                job = with_adapter(job, None if adapter_id is None else self._adapters[adapter_id])
                self._backend.check(job)
                self._backend.add(job)
                if isinstance(job, ScoreJob):
                    self._to_come[job.id] = set(range(job.start, len(job.token_ids)))
                elif isinstance(job, GenerateJob):
                    self._to_come[job.id] = set(range(job.decoding.n))
            except Exception as error:
                self._backend.cancel(job.id)
                outputs.append(Failure(job.id, error))  # type: ignore[arg-type]
        self.cancel(cancels)
        deadline = time.monotonic() + TURN_SECONDS
        while any(self._to_come.values()):
            for output in self._backend.step():
                self._count(output)
                outputs.append(output)
            if time.monotonic() >= deadline:
                break
        return [Failure(each.job_id, _portable(each.error)) if isinstance(each, Failure) else each for each in outputs]

    def cancel(self, cancels: list[Cancel]) -> None:
        for job_id, index in cancels:
            if job_id in self._to_come:
                self._backend.cancel(job_id, index)
                self._to_come.pop(job_id) if index is None else self._to_come[job_id].discard(index)

    def begin_write(self) -> None:
        self._writer = self._backend.weight_writer()
        self._writer.begin()

    def write(self, bucket: bytes, names: Collection[str]) -> None:
        for weight in serialization.unpack_bucket(bucket):
            if weight.name in names:
                self._writer.write(weight)

    def commit_write(self) -> int:
        copied = self._writer.commit()
        del self._writer
        return copied

    def abort_write(self) -> None:
        if writer := vars(self).pop("_writer", None):  # another replica may have failed to commit
            writer.abort()

    def specs(self) -> Any:
        return self._backend.layout().specs

    def adapt(self, packed: bytes, adapter_id: int) -> None:
        weights = serialization.unpack_adapter(packed)
        adapter = self._adapters.setdefault(adapter_id, Adapter(weights))
        if adapter.weights is not weights:
            adapter.weights = weights
            self._backend.refresh(adapter)

    def check_adapter(self, packed: bytes) -> None:
        self._backend.check_adapter(serialization.unpack_adapter(packed))

    def fingerprints(self, adapter_id: int | None) -> dict[str, int]:
        return self._backend.fingerprints(None if adapter_id is None else self._adapters[adapter_id])

    def sleep(self, discard: bool) -> None:
        self._backend.sleep(discard=discard)

    def call(self, method: str, *arguments: Any) -> Any:
        """One of the backend's own, whose arguments and result travel as they are."""
        return getattr(self._backend, method)(*arguments)

    def _count(self, output: Output) -> None:
        to_come = self._to_come.get(output.job_id, set())
        if isinstance(output, Scores):
            to_come.difference_update(sorted(to_come)[: len(output.logprobs)])
        elif not isinstance(output, Token):
            to_come.clear()
        elif output.finish_reason:
            to_come.discard(output.index)

    def _answer(self, message: Message) -> None:
        try:
            reply = getattr(self, message[0])(*itertools.islice(message, 1, None))
        except Exception as error:
            reply = _portable(error)
        self._send(reply)


def _portable(error: BaseException) -> SwiftliteError:
    """Without the cause, whose class the other process may not have, but with its text."""
    is_ours = isinstance(error, SwiftliteError) and type(error).__module__ == SwiftliteError.__module__
    made = (
        type(error)(*error.args) if is_ours else EngineError(f"the engine failed with {type(error).__name__}: {error}")
    )
    assert isinstance(made, SwiftliteError)
    if not is_ours or error.__cause__:
        made.add_note("In the engine's process:\n" + "".join(traceback.format_exception(error)))
    return made

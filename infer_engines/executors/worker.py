"""One backend in another process. A message is a method of `Worker` with its arguments, and gets one reply."""

import contextlib
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar, TypeVarTuple

import torch

from infer_engines import logs
from infer_engines.backends.base import (
    Backend,
    Failure,
    GenerateJob,
    Job,
    Output,
    ScoreJob,
    Scores,
    Token,
    with_adapter,
)
from infer_engines.errors import EngineError, SwiftliteError, UnsupportedError
from infer_engines.executors.backend_spec import BackendSpec
from infer_engines.lora import Adapter, Weight
from infer_engines.models.serialization import ModelDescription, describe_model
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.layout import WeightSpec
from infer_engines.weights.rotary import Frequencies
from infer_engines.weights.transfer import serialization
from infer_engines.weights.transfer.broadcast import BroadcastError, Group, Invitation, Progress
from infer_engines.weights.transfer.receiver import Choice, Offer, Receiver
from infer_engines.weights.transfer.writer import WeightWriter

Args = TypeVarTuple("Args")
Reply = TypeVar("Reply")
Method = Callable[["Worker", *Args], Reply]  # it is pickled by reference
Cancel = tuple[int, int | None]  # a job, and one sample or all

STEP_SECONDS = 0.03  # long enough that a message costs little, and short enough for a stream


@dataclass(frozen=True)
class BackendInfo:
    name: str
    capabilities: frozenset[Capability]
    lacking: dict[Capability, str]
    max_num_seqs: int
    merged: set[str]
    lora: tuple[bytes, dict[str, int]] | None  # a `LoraUpdate`, with its adapter packed
    takes_frequencies: bool
    first_update: str | None
    model: ModelDescription
    checksum: str | None
    platform: str | None
    warnings: list[str]  # of its loading


class Worker:
    """Its executor calls `run` for each message, in order and on one thread."""

    _backend: Backend

    def __init__(self) -> None:
        self._exits = contextlib.ExitStack()
        self._writer: WeightWriter | None = None
        self._groups: dict[str, Group] = {}  # one at most
        self._receiver = Receiver(self._groups)
        self._adapters: dict[int, Adapter] = {}  # by their ids in the engine's process
        self._unfinished: dict[int, set[int]] = {}  # of each job: its samples, or its positions to score

    def run(self, method: Method[*Args, Reply], *args: *Args) -> Reply | SwiftliteError:
        try:
            return method(self, *args)
        except Exception as error:
            return _picklable(error)

    def load(self, spec: BackendSpec, needs_checksum: bool) -> BackendInfo:
        folder = self._exits.enter_context(tempfile.TemporaryDirectory(prefix="swiftlite-"))
        with logs.held_back() as warnings:
            self._backend = backend = spec.build(folder)
        self._exits.callback(backend.close)
        self._exits.callback(self._leave_group)
        self._exits.callback(self.abort_write)
        if backend.colocated_group is not None:
            raise UnsupportedError("a model that is split between a trainer's ranks cannot run in another process")
        source, backend.first_update = backend.first_update, None
        lora = backend.take_lora()
        return BackendInfo(
            name=backend.name,
            capabilities=backend.capabilities,
            lacking=dict(backend.lacking),
            max_num_seqs=backend.max_num_seqs,
            merged=backend.take_merged(),
            lora=(serialization.pack_adapter(lora.adapter), lora.base) if lora else None,
            takes_frequencies=backend.takes_frequencies,
            first_update=source if isinstance(source, str) else None,
            model=describe_model(backend.info, backend.layout().skeleton, backend.info.name),
            checksum=spec.checksum(backend.layout().skeleton) if needs_checksum else None,
            platform=spec.platform(),
            warnings=warnings,
        )

    def close(self) -> None:
        self._exits.close()

    def step(self, jobs: list[tuple[Job, int | None]], cancels: list[Cancel], adapters: set[int]) -> list[Output]:
        """Adds the jobs, each with its adapter's id, and steps for `STEP_SECONDS`. It keeps only these adapters."""
        self._adapters = {key: adapter for key, adapter in self._adapters.items() if key in adapters}
        outputs: list[Output] = []
        for job, adapter_id in jobs:
            try:
                job = with_adapter(job, self._adapter(adapter_id))
                self._backend.check(job)
                self._backend.add(job)
                if isinstance(job, ScoreJob):
                    self._unfinished[job.id] = set(range(job.start, len(job.token_ids)))
                elif isinstance(job, GenerateJob):
                    self._unfinished[job.id] = set(range(job.decoding.n))
            except Exception as error:
                self._backend.cancel(job.id)
                outputs.append(Failure(job.id, _picklable(error)))
        self.cancel(cancels)
        deadline = time.monotonic() + STEP_SECONDS
        while any(self._unfinished.values()):
            outputs += map(self._track, self._backend.step())
            if time.monotonic() >= deadline:
                break
        return outputs

    def drain(self) -> list[Output]:
        return [*map(self._track, self._backend.drain())]

    def cancel(self, cancels: list[Cancel]) -> None:
        for job_id, index in cancels:
            if job_id in self._unfinished:
                self._backend.cancel(job_id, index)
                self._unfinished.pop(job_id) if index is None else self._unfinished[job_id].discard(index)

    def begin_write(self) -> None:
        self._receiver, self._writer = Receiver(self._groups), self._backend.weight_writer()
        self._writer.begin()

    def attach(self, offer: Offer) -> Choice:
        return self._receiver.attach(offer)

    def join(self, invitation: Invitation, find_address: Callable[[], str]) -> None:
        self._leave_group()
        self._groups[invitation.group] = Group(invitation, find_address())

    def exchange(self, group: str, entries: dict[str, str]) -> Progress:
        return self._groups[group].exchange(entries)

    def write(self, message: bytes) -> None:
        if self._writer is not None:
            self._write(self._writer, self._receiver.receive(message, self._writer.destination))

    def commit_write(self) -> int | None:
        """The bytes copied, or None if a broken broadcast has made it abort the update."""
        if self._writer is not None:
            self._write(self._writer, self._receiver.finish(self._writer.destination))
        if self._writer is None:
            return None
        copied, self._writer = self._writer.commit(), None
        self._receiver.close()
        return copied

    def abort_write(self) -> None:
        self._receiver.close()
        writer, self._writer = self._writer, None
        if writer is not None:  # it may have committed, where another replica could not
            writer.abort()

    def set_adapter(self, packed: bytes, adapter_id: int, is_update: bool) -> None:
        """A request's first use of an adapter is no update, and must not empty the caches of those that run."""
        weights = serialization.unpack_adapter(packed)
        adapter = self._adapters.setdefault(adapter_id, Adapter(weights))
        adapter.weights = weights
        if is_update:
            self._backend.refresh(adapter)

    def check_adapter(self, packed: bytes) -> None:
        self._backend.check_adapter(serialization.unpack_adapter(packed))

    def check_update(self, names: list[str] | None) -> None:
        self._backend.check_update(names)

    def check_alive(self) -> None:
        self._backend.check_alive()

    def specs(self) -> dict[str, WeightSpec]:
        return self._backend.layout().specs

    def fingerprints(self, adapter_id: int | None) -> dict[str, int]:
        return self._backend.fingerprints(self._adapter(adapter_id))

    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int | None:
        return self._backend.base_fingerprint(name, dtype)

    def frequencies(self) -> Frequencies:
        return self._backend.frequencies()

    def set_frequencies(self, frequencies: Frequencies) -> None:
        self._backend.set_frequencies(frequencies)

    def refresh(self) -> None:
        self._backend.refresh()

    def flush_cache(self) -> None:
        self._backend.flush_cache()

    def sleep(self, discard: bool) -> None:
        self._backend.sleep(discard=discard)

    def wake_up(self) -> None:
        self._backend.wake_up()

    def stats(self) -> EngineStats:
        return self._backend.stats()

    def _write(self, writer: WeightWriter, weights: Iterator[Weight]) -> None:
        try:
            for weight in weights:
                writer.write(weight)
        except BroadcastError:  # as when another replica dies, which is no fault of this one
            self.abort_write()

    def _leave_group(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()

    def _adapter(self, adapter_id: int | None) -> Adapter | None:
        return None if adapter_id is None else self._adapters[adapter_id]

    def _track(self, output: Output) -> Output:
        unfinished = self._unfinished.get(output.job_id, set())
        if isinstance(output, Scores):
            unfinished.difference_update(sorted(unfinished)[: len(output.logprobs)])
        elif not isinstance(output, Token):
            unfinished.clear()
        elif output.finish_reason:
            unfinished.discard(output.index)
        return replace(output, error=_picklable(output.error)) if isinstance(output, Failure) else output


def _picklable(error: BaseException) -> SwiftliteError:
    """Without the cause, whose class the other process may not have, but with its text."""
    is_ours = isinstance(error, SwiftliteError) and type(error).__module__ == SwiftliteError.__module__
    made = (
        type(error)(*error.args) if is_ours else EngineError(f"the engine failed with {type(error).__name__}: {error}")
    )
    assert isinstance(made, SwiftliteError)
    if not is_ours or error.__cause__:
        made.add_note("In the engine's process:\n" + "".join(traceback.format_exception(error)))
    return made

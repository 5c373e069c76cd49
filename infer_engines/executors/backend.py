"""A backend whose work is done by workers elsewhere. The engine keeps the weight version and the adapters."""

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import astuple, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from infer_engines import devices
from infer_engines.backends.base import Backend, Job, ModelRequest, Output, Token
from infer_engines.errors import SwiftliteError
from infer_engines.executors.backend_spec import BackendSpec
from infer_engines.executors.dispatcher import Dispatcher
from infer_engines.executors.executor import Executor
from infer_engines.executors.replica import Replica, WorkerLostError
from infer_engines.executors.replica_group import ReplicaGroup, ReplicaWriter
from infer_engines.executors.worker import Worker
from infer_engines.lora import Adapter, AdapterWeights, LoraUpdate
from infer_engines.models.serialization import model_from
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.layout import Layout
from infer_engines.weights.rotary import Frequencies
from infer_engines.weights.transfer import serialization
from infer_engines.weights.transfer.writer import WeightWriter

_STEPS_AHEAD = 2  # so that a worker has its next while we read its last
_WAIT_SECONDS = 0.02


class ExecutorBackend(Backend):
    def __init__(self, executor: Executor, spec: BackendSpec, request: ModelRequest, names: Sequence[str]) -> None:
        """Starts a worker for each of `names`, by which errors speak of them."""
        self._group = group = ReplicaGroup(executor, spec)
        try:
            devices.empty_caches()
            loaded = group.start(names)
            self._scratch = tempfile.TemporaryDirectory(prefix="swiftlite-")
            self.info, skeleton = model_from(loaded.model, request, self._scratch.name)
            self._layout, self._is_layout_current = Layout(skeleton), False
        except BaseException:
            group.close()
            raise
        self.name, self._merged, self.takes_frequencies = loaded.name, loaded.merged, loaded.takes_frequencies
        self._lora = loaded.lora and LoraUpdate(serialization.unpack_adapter(loaded.lora[0]), loaded.lora[1])
        self.max_num_seqs = loaded.max_num_seqs * len(names)
        self.first_update = request.model if isinstance(request.model, nn.Module) else loaded.first_update
        self._weight_version = 0
        self.lacking = loaded.lacking
        self.capabilities = loaded.capabilities - ({Capability.IMAGES} if self.info.vision is None else set())
        room = loaded.max_num_seqs * (1 if len(names) > 1 else 2)  # with no other, more may wait there
        self._dispatcher = Dispatcher(room, answers_follow_prompts=not self.info.is_encoder_decoder)
        self._shared_adapters: WeakKeyDictionary[AdapterWeights, Any] = WeakKeyDictionary()

    def check(self, job: Job) -> None:
        """The worker does, when it gets the job."""

    def check_alive(self) -> None:
        self._group.check_live()

    def check_update(self, names: Collection[str] | None) -> None:
        self._group.on_any(Worker.check_update, None if names is None else [*names])

    def check_adapter(self, adapter: AdapterWeights) -> None:
        self._group.on_any(Worker.check_adapter, self._share(adapter))

    def add(self, job: Job) -> None:
        self._dispatcher.add(job)

    def step(self) -> list[Output]:
        if failures := self._requeue_lost():
            return failures
        self._group.check_live()
        replicas = self._group.live
        for replica, job in self._dispatcher.assign(replicas):
            self._send_adapter(replica, job.adapter)
        for replica in filter(self._dispatcher.is_busy, replicas):
            while len(replica.steps) < _STEPS_AHEAD:
                replica.send_step(self._weight_version)
        wait([replica.steps[0][0] for replica in replicas if replica.steps], _WAIT_SECONDS, FIRST_COMPLETED)
        outputs = [output for replica in replicas for output in self._read(replica)]
        self._cancel_on_idle()
        return outputs

    def drain(self) -> list[Output]:
        """A worker does so before it reads any later message. Its outputs come with the next step."""
        for replica in filter(self._dispatcher.is_busy, self._group.live):
            replica.send_drain(self._weight_version)
        return []

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self._dispatcher.cancel(job_id, index)
        self._cancel_on_idle()

    def layout(self) -> Layout:
        if not self._is_layout_current:  # an update can untie two tensors
            self._layout, self._is_layout_current = self._layout.with_specs(self._group.specs()), True
        return self._layout

    def take_merged(self) -> set[str]:
        merged, self._merged = self._merged, set()
        return merged

    def take_lora(self) -> LoraUpdate | None:
        lora, self._lora = self._lora, None
        return lora

    def frequencies(self) -> Frequencies:
        return self._group.on_any(Worker.frequencies)

    def set_frequencies(self, frequencies: Frequencies) -> None:
        self._group.set_frequencies(frequencies)

    def weight_writer(self) -> WeightWriter:
        devices.empty_caches()  # a worker that sleeps maps its weights again
        return ReplicaWriter(self._group, self.layout(), on_end=lambda: setattr(self, "_is_layout_current", False))

    def set_weight_version(self, version: int) -> None:
        self._weight_version = version

    def refresh(self, adapter: Adapter | None = None) -> None:
        for replica in self._group.live:
            self._send_adapter(replica, adapter, is_update=True)
        if adapter is None:
            self._group.on_all(Worker.refresh)
        else:
            self._group.on_all(Worker.stats)  # which raises if none has taken it

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        """A tensor on which the replicas differ gets a value that matches nothing."""
        pending = {}
        for replica in self._group.live:
            self._send_adapter(replica, adapter)
            pending[replica] = replica.send(Worker.fingerprints, adapter.id if adapter else None)
        first, *others = self._group.replies(pending)
        return {name: mark if all(each.get(name) == mark for each in others) else -1 for name, mark in first.items()}

    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int | None:
        return self._group.on_any(Worker.base_fingerprint, name, dtype)

    def sleep(self, *, discard: bool) -> None:
        self._group.sleep(discard=discard)

    def wake_up(self) -> None:
        devices.empty_caches()
        self._group.wake_up()

    def flush_cache(self) -> None:
        self._group.on_all(Worker.flush_cache)

    def stats(self) -> EngineStats:
        stats = EngineStats(*map(sum, zip(*map(astuple, self._group.on_all(Worker.stats)), strict=True)))
        return replace(stats, waiting=stats.waiting + self._dispatcher.waiting)

    def close(self) -> None:
        self._group.close()
        self._shared_adapters.clear()
        self._scratch.cleanup()

    def _read(self, replica: Replica) -> Iterator[Output]:
        while replica.steps and replica.steps[0][0].done():
            step, version = replica.steps.popleft()
            try:
                outputs = replica.reply(step)
            except SwiftliteError as error:
                if self._group.executor.restarts or isinstance(error, WorkerLostError):
                    self._group.lose(replica, error)
                    return
                replica.steps.clear()  # their errors would reach the next request
                raise  # as its backend would have in this process
            for output in filter(None, (self._dispatcher.accept(replica, output) for output in outputs)):
                if isinstance(output, Token):
                    output.weight_version = version  # an update may have come since
                yield output

    def _requeue_lost(self) -> list[Output]:
        failures: list[Output] = []
        if self._group.lost:
            with contextlib.suppress(SwiftliteError):
                self._group.on_all(Worker.stats)  # others may have died with it, unnoticed while they were idle
        while self._group.lost:
            failures += self._dispatcher.lose(*self._group.lost.pop(0), retry=self._group.executor.restarts)
        return failures

    def _cancel_on_idle(self) -> None:
        for replica in self._group.live:
            if not self._dispatcher.is_busy(replica):
                replica.send_cancels()

    def _share(self, adapter: AdapterWeights) -> Any:
        if adapter not in self._shared_adapters:
            self._shared_adapters[adapter] = self._group.executor.share(serialization.pack_adapter(adapter))
        return self._shared_adapters[adapter]

    def _send_adapter(self, replica: Replica, adapter: Adapter | None, *, is_update: bool = False) -> None:
        if adapter is None or replica.adapters.get(adapter) is adapter.weights:
            return
        try:
            replica.call(Worker.set_adapter, self._share(adapter.weights), adapter.id, is_update)
        except SwiftliteError as error:  # it must not go on with the adapter that it had
            self._group.lose(replica, error)
        replica.adapters[adapter] = adapter.weights

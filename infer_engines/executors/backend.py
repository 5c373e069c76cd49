"""The backend whose work is done by workers elsewhere. The front here keeps the version, the adapters and the state."""

import contextlib
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import astuple, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from infer_engines.backends.base import Backend, Job, ModelRequest, Output, Token
from infer_engines.errors import SwiftliteError
from infer_engines.executors.backend_spec import Recipe
from infer_engines.executors.dispatcher import Dispatcher
from infer_engines.executors.replica import LostError, Replica, Site
from infer_engines.executors.replica_group import Fleet, Sent
from infer_engines.executors.worker import Description
from infer_engines.lora import Adapter, AdapterWeights, Weight
from infer_engines.models.serialization import model_from
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer import serialization
from infer_engines.weights.transfer.buckets import BucketWriter
from infer_engines.weights.transfer.writer import WeightWriter

BUCKET_BYTES = 64 << 20

_TURNS_AHEAD = 2  # so that a worker has its next while we read its last
_WAIT_SECONDS = 0.02


def host(site: Site, recipe: Recipe, request: ModelRequest, names: Sequence[str]) -> "HostedBackend":
    """Starts a worker for each of `names`, by which errors speak of them."""
    fleet = Fleet(site, recipe)
    try:
        return HostedBackend(fleet, fleet.start(names), request)
    except BaseException:
        fleet.close()
        raise


class HostedBackend(Backend):
    def __init__(self, fleet: Fleet, description: Description, request: ModelRequest) -> None:
        self.name, self._merged = description.name, description.merged
        self.max_num_seqs = description.max_num_seqs * len(fleet.live)
        self.first_update = request.model if isinstance(request.model, nn.Module) else description.first_update
        self._weight_version = 0
        self._fleet = fleet
        self._scratch = tempfile.TemporaryDirectory(prefix="swiftlite-")
        self.info, skeleton = model_from(description.model, request, self._scratch.name)
        self.lacking = description.lacking
        self.capabilities = description.capabilities - ({Capability.IMAGES} if self.info.vision is None else set())
        self._layout, self._is_layout_current = Layout(skeleton), False
        room = description.max_num_seqs * (1 if len(fleet.live) > 1 else 2)  # with no other, more may wait there
        self._dispatcher = Dispatcher(room, answers_follow_prompts=not self.info.is_encoder_decoder)
        self._parcels: WeakKeyDictionary[AdapterWeights, Any] = WeakKeyDictionary()

    def check(self, job: Job) -> None:
        """The worker does, when it gets the job."""

    def check_alive(self) -> None:
        self._fleet.check_live()

    def check_update(self, names: Collection[str] | None) -> None:
        self._fleet.on_any("call", "check_update", None if names is None else [*names])

    def check_adapter(self, adapter: AdapterWeights) -> None:
        self._fleet.on_any("check_adapter", self._parcel_of(adapter))

    def add(self, job: Job) -> None:
        self._dispatcher.add(job)

    def step(self) -> list[Output]:
        if failures := self._take_back():
            return failures
        self._fleet.check_live()
        replicas = self._fleet.live
        for replica, job in self._dispatcher.assign(replicas):
            self._send_adapter(replica, job.adapter)
        for replica in filter(self._dispatcher.is_busy, replicas):
            while len(replica.turns) < _TURNS_AHEAD:
                replica.begin_turn(self._weight_version)
        wait([replica.turns[0][0] for replica in replicas if replica.turns], _WAIT_SECONDS, FIRST_COMPLETED)
        outputs = [output for replica in replicas for output in self._read(replica)]
        self._flush_idle()
        return outputs

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self._dispatcher.cancel(job_id, index)
        self._flush_idle()

    def layout(self) -> Layout:
        if not self._is_layout_current:  # an update can untie two tensors
            self._layout, self._is_layout_current = self._layout.with_specs(self._fleet.on_any("specs")), True
        return self._layout

    def take_merged(self) -> set[str]:
        merged, self._merged = self._merged, set()
        return merged

    def weight_writer(self) -> WeightWriter:
        return _Writer(self._fleet, self.layout(), on_end=lambda: setattr(self, "_is_layout_current", False))

    def set_weight_version(self, version: int) -> None:
        self._weight_version = version

    def refresh(self, adapter: Adapter | None = None) -> None:
        for replica in self._fleet.live:
            self._send_adapter(replica, adapter)
        self._fleet.on_all("call", "refresh" if adapter is None else "stats")  # which shows that each has taken it

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        """A tensor on which the replicas differ gets a value that matches nothing."""
        sent = []
        for replica in self._fleet.live:
            self._send_adapter(replica, adapter)
            sent.append((replica, replica.send("fingerprints", adapter and adapter.id)))
        first, *others = self._fleet.replies(sent)
        return {name: mark if all(each.get(name) == mark for each in others) else -1 for name, mark in first.items()}

    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int | None:
        mark: int | None = self._fleet.on_any("call", "base_fingerprint", name, dtype)
        return mark

    def sleep(self, *, discard: bool) -> None:
        self._fleet.sleep(discard=discard)

    def wake_up(self) -> None:
        self._fleet.wake_up()

    def flush_cache(self) -> None:
        self._fleet.on_all("call", "flush_cache")

    def stats(self) -> EngineStats:
        stats = EngineStats(*map(sum, zip(*map(astuple, self._fleet.on_all("call", "stats")), strict=True)))
        return replace(stats, waiting=stats.waiting + self._dispatcher.waiting)

    def close(self) -> None:
        self._fleet.close()
        self._parcels.clear()
        self._scratch.cleanup()

    def _read(self, replica: Replica) -> Iterator[Output]:
        while replica.turns and replica.turns[0][0].done():
            turn, version = replica.turns.popleft()
            try:
                outputs = replica.reply(turn)
            except SwiftliteError as error:
                if self._fleet.site.restarts or isinstance(error, LostError):
                    self._fleet.lose(replica, error)
                    return
                replica.turns.clear()  # their errors would reach the next request
                raise  # as its backend would have in this process
            for output in filter(None, (self._dispatcher.accept(replica, output) for output in outputs)):
                if isinstance(output, Token):
                    output.weight_version = version  # an update may have come since
                yield output

    def _take_back(self) -> list[Output]:
        failures: list[Output] = []
        if self._fleet.lost:
            with contextlib.suppress(SwiftliteError):
                self._fleet.on_all("call", "stats")  # others may have died with it, unnoticed while they were idle
        while self._fleet.lost:
            failures += self._dispatcher.lose(*self._fleet.lost.pop(0), retry=self._fleet.site.restarts)
        return failures

    def _flush_idle(self) -> None:
        for replica in self._fleet.live:
            if not self._dispatcher.is_busy(replica):
                replica.flush()

    def _parcel_of(self, adapter: AdapterWeights) -> Any:
        if adapter not in self._parcels:
            self._parcels[adapter] = self._fleet.site.share(serialization.pack_adapter(adapter))
        return self._parcels[adapter]

    def _send_adapter(self, replica: Replica, adapter: Adapter | None) -> None:
        if adapter is None or replica.adapters.get(adapter) is adapter.weights:
            return
        try:
            replica.call("adapt", self._parcel_of(adapter.weights), adapter.id)
        except SwiftliteError as error:  # it must not go on with the adapter that it had
            self._fleet.lose(replica, error)
        replica.adapters[adapter] = adapter.weights


class _Writer(BucketWriter):
    """Each bucket is packed while the replicas write the one before."""

    def __init__(self, fleet: Fleet, layout: Layout, on_end: Callable[[], None]) -> None:
        super().__init__(layout, BUCKET_BYTES, torch.device("cpu"))
        self._fleet = fleet
        self._sent: Sent = []
        self._exits = contextlib.ExitStack()
        self._exits.callback(on_end)

    def begin(self) -> None:
        self._exits.enter_context(self._fleet.updating())
        self._fleet.on_all("begin_write")

    def send(self, bucket: list[Weight]) -> None:
        parcel, names = self._fleet.site.share(serialization.pack_bucket(bucket)), {weight.name for weight in bucket}
        self._fleet.replies(self._sent)
        self._fleet.remember(parcel, names, self._layout)
        self._sent = [(replica, replica.send("write", parcel, names)) for replica in self._fleet.live]

    def commit(self) -> int:
        self.flush()
        self._fleet.replies(self._sent)
        copied = self._fleet.commit_write(self._layout)
        self._exits.close()
        return copied

    def abort(self) -> None:
        with self._exits:
            for replica in self._fleet.live:
                replica.send("abort_write")

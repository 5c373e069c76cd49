"""An update as it arrives. To the engine it is an iterator, so one that breaks off is handled as any other is."""

import base64
import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from typing import Any

from infer_engines.backends.remote.errors import ErrorInfo, ErrorReply, GoneError
from infer_engines.backends.remote.messages import (
    BeginUpdate,
    Commit,
    Reply,
    StoreGet,
    StoreSet,
    StoreValue,
    UpdateOpened,
    UpdateResult,
)
from infer_engines.engine.core import EngineCore, UpdateOptions
from infer_engines.engine.weight_updater import WeightUpdater
from infer_engines.errors import SwiftliteError, WeightSyncError
from infer_engines.lora import AdapterWeights, LoraUpdate, Weight
from infer_engines.protocol import Capability
from infer_engines.weights.transfer import broadcast
from infer_engines.weights.transfer.buckets import BucketTransport, SafetensorsTransport
from infer_engines.weights.transfer.serialization import unpack_adapter
from swiftlite.server.rpc.streams import StreamWriter

_POLL_SECONDS = 0.002


def checked_adapter(core: EngineCore, packed: bytes) -> AdapterWeights:
    core.require(Capability.ADAPTERS, "adapters")
    return core.adapters.checked_copy(unpack_adapter(packed), core.backend.layout())


class Update:
    """Runs on a thread of its own, which holds the engine's pause from the first bucket to the commit."""

    def __init__(self, core: EngineCore, request: BeginUpdate, address: str, max_bytes: int) -> None:
        self.id = secrets.token_hex(16)
        self.request = request
        self.outcome: Future[UpdateResult | ErrorReply] = Future()
        self.writing_since: float | None = None
        self._core, self._address, self._max_bytes = core, address, max_bytes
        self._arrivals: queue.SimpleQueue[tuple[bytes | Commit | None, Future[None]]] = queue.SimpleQueue()
        self._store = broadcast.c10d.HashStore()
        self._store.set_timeout(timedelta(seconds=request.timeout))
        self.leader = self._with_outcome(StreamWriter(on_close=lambda: self._arrivals.put((None, Future()))))
        threading.Thread(target=self._run, name="swiftlite-update", daemon=True).start()

    def follow(self) -> StreamWriter:
        """For another rank of the team, which may come after the end."""
        writer = StreamWriter()
        writer.put(UpdateOpened(update=self.id, leads=False))
        return self._with_outcome(writer)

    def put(self, arrival: bytes | Commit) -> None:
        """Returns once it has been taken, so that only one bucket waits while another is written."""
        self._arrivals.put((arrival, taken := Future[None]()))
        either: list[Future[Any]] = [taken, self.outcome]
        wait(either, return_when=FIRST_COMPLETED)
        if not taken.done():
            self._arrivals = queue.SimpleQueue()  # the update is remembered, and its bucket must not be
            raise self._why_ended()

    def store_set(self, entry: StoreSet) -> None:
        self._store.set(entry.key, base64.b64decode(entry.base64))

    def store_get(self, entry: StoreGet) -> StoreValue:
        """It polls, since the store's own wait would outlast an update that has failed."""
        while not self._store.check([entry.key]):
            if wait([self.outcome], _POLL_SECONDS).done:
                raise self._why_ended()
        return StoreValue(base64=base64.b64encode(self._store.get(entry.key)).decode())

    def _why_ended(self) -> SwiftliteError:
        outcome = self.outcome.result()
        return outcome.error.exception() if isinstance(outcome, ErrorReply) else GoneError("the update has ended")

    def _with_outcome(self, writer: StreamWriter) -> StreamWriter:
        self.outcome.add_done_callback(lambda done: writer.put(done.result(), is_last=True))
        return writer

    def _run(self) -> None:
        outcome: UpdateResult | ErrorReply
        try:
            outcome = self._write_weights() if self.request.adapter is None else self._install(self.request.adapter)
        except BaseException as error:
            failure = WeightSyncError(f"the update failed with {type(error).__name__}: {error}")
            outcome = ErrorReply(error=ErrorInfo.of(error if isinstance(error, SwiftliteError) else failure))
        self.writing_since = None
        self.outcome.set_result(outcome)

    def _open(self) -> BucketTransport:
        collective, timeout = self.request.collective, self.request.timeout
        if collective is None:
            self.leader.put(UpdateOpened(update=self.id, leads=True))
            return SafetensorsTransport()
        device = broadcast.device_for(collective, "auto", "server")
        self.leader.put(UpdateOpened(update=self.id, leads=True))
        return broadcast.BroadcastTransport(
            collective, self._store, broadcast.RECEIVER, self._address, device, timeout, self._max_bytes
        )

    def _write_weights(self) -> UpdateResult:
        with contextlib.closing(self._open()) as transport:
            lora = LoraUpdate(self._next_adapter()) if self.request.has_lora else None
            version, copied = WeightUpdater(self._core).receive(self._weights(transport, lora), self._options(lora))
        return UpdateResult(version=version, bytes=copied)

    def _weights(self, transport: BucketTransport, lora: LoraUpdate | None) -> Iterator[Weight]:
        self.leader.put(Reply())
        while not isinstance(arrival := self._next(), Commit):
            bucket = transport.receive(arrival)
            del arrival
            while bucket:
                self.writing_since = time.monotonic()
                yield bucket.pop(0)
        self._core.weights.merged.difference_update(arrival.repeated)
        if lora is not None:
            lora.base.update(arrival.base)

    def _install(self, name: str) -> UpdateResult:
        self._open()
        self.leader.put(Reply())
        weights = self._next_adapter()
        if not isinstance(self._next(), Commit):
            raise WeightSyncError("an adapter is sent as one bucket")
        self.writing_since = None  # from here on it waits for the engine's own thread
        version = self._core.install_adapter(name, weights, self._options(None), None)
        return UpdateResult(version=version, bytes=weights.nbytes)

    def _options(self, lora: LoraUpdate | None) -> UpdateOptions:
        request = self.request
        return UpdateOptions(request.partial, request.in_flight, request.version, request.frequencies, lora)

    def _next_adapter(self) -> AdapterWeights:
        if not isinstance(packed := self._next(), bytes):
            raise WeightSyncError("an adapter is sent as one bucket")
        weights = checked_adapter(self._core, packed)
        self.writing_since = None
        return weights

    def _next(self) -> bytes | Commit:
        self.writing_since = None
        try:
            arrival, taken = self._arrivals.get(timeout=self.request.timeout)
        except queue.Empty:
            raise WeightSyncError(f"the server got no bucket for timeout={self.request.timeout:g} s") from None
        if arrival is None:
            raise WeightSyncError("the connection to the sender of the update was lost")
        taken.set_result(None)
        self.writing_since = time.monotonic()
        return arrival

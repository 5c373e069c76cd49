"""An update as it arrives. To the engine it is an iterator, so one that breaks off is handled as any other is."""

import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from infer_engines.backends.remote.errors import ErrorInfo, ErrorReply, GoneError
from infer_engines.backends.remote.messages import Attached, BeginUpdate, Commit, Reply, UpdateOpened, UpdateResult
from infer_engines.engine.cancellation import Cancellation
from infer_engines.engine.core import EngineCore, UpdateOptions
from infer_engines.engine.weight_updater import WeightUpdater
from infer_engines.errors import SwiftliteError, WeightSyncError
from infer_engines.lora import AdapterWeights, LoraUpdate, Weight
from infer_engines.protocol import Capability
from infer_engines.weights.transfer.broadcast import Group
from infer_engines.weights.transfer.receiver import Destination, Offer, Receiver
from infer_engines.weights.transfer.serialization import unpack_adapter
from swiftlite.server.rpc.streams import StreamWriter

Arrival = bytes | Offer | Commit


def checked_adapter(core: EngineCore, packed: bytes) -> AdapterWeights:
    core.require(Capability.ADAPTERS, "adapters")
    return core.adapters.checked_copy(unpack_adapter(packed), core.backend.layout())


class Update:
    """Runs on a thread of its own, which holds the engine's pause from the first bucket to the commit."""

    def __init__(self, core: EngineCore, request: BeginUpdate, groups: Mapping[str, Group], max_bytes: int) -> None:
        self.id = secrets.token_hex(16)
        self.request = request
        self.outcome: Future[UpdateResult | ErrorReply] = Future()
        self.writing_since: float | None = None
        self._core, self._receiver = core, Receiver(groups, max_bytes)
        self._arrivals: queue.SimpleQueue[tuple[Arrival | None, Future[Any]]] = queue.SimpleQueue()
        self._cancellation = Cancellation()
        self.leader = self._with_outcome(StreamWriter(on_close=self._give_up))
        self.leader.put(UpdateOpened(update=self.id, leads=True))
        threading.Thread(target=self._run, name="swiftlite-update", daemon=True).start()

    def follow(self) -> StreamWriter:
        """For another rank of the team, which may come after the end."""
        writer = StreamWriter()
        writer.put(UpdateOpened(update=self.id, leads=False))
        return self._with_outcome(writer)

    def put(self, arrival: bytes | Commit) -> None:
        """Returns once it has been taken, so that only one bucket waits while another is written."""
        self._hand_over(arrival)

    def attach(self, offer: Offer) -> Attached:
        return Attached(choice=self._hand_over(offer))

    def _give_up(self) -> None:
        self._arrivals.put((None, Future()))
        self._cancellation.cancel()  # or new requests would be held until those in flight have ended

    def _hand_over(self, arrival: Arrival) -> Any:
        self._arrivals.put((arrival, taken := Future[Any]()))
        wait([taken, self.outcome], return_when=FIRST_COMPLETED)
        if not taken.done():
            self._arrivals = queue.SimpleQueue()  # the update is remembered, and its bucket must not be
            raise self._why_ended()
        return taken.result()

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

    def _write_weights(self) -> UpdateResult:
        lora = LoraUpdate(self._next_adapter()) if self.request.has_lora else None
        with contextlib.closing(self._receiver):
            version, copied = WeightUpdater(self._core).receive(partial(self._weights, lora), self._options(lora))
        return UpdateResult(version=version, bytes=copied)

    def _weights(self, lora: LoraUpdate | None, destination: Destination) -> Iterator[Weight]:
        self._cancellation.begin_writing()
        self.leader.put(Reply())
        while not isinstance(arrival := self._next(), Commit):
            for weight in self._receiver.receive(arrival, destination):
                self.writing_since = time.monotonic()
                yield weight
        yield from self._receiver.finish(destination)
        self._core.weights.merged.difference_update(arrival.repeated)
        if lora is not None:
            lora.base.update(arrival.base)

    def _install(self, name: str) -> UpdateResult:
        self.leader.put(Reply())
        weights = self._next_adapter()
        if not isinstance(self._next(), Commit):
            raise WeightSyncError("an adapter is sent as one bucket")
        self.writing_since = None  # from here on it waits for the engine's own thread
        version = self._core.install_adapter(name, weights, self._options(None), None)
        return UpdateResult(version=version, bytes=weights.nbytes)

    def _options(self, lora: LoraUpdate | None) -> UpdateOptions:
        request = self.request
        return UpdateOptions(
            request.partial,
            request.in_flight,
            request.version,
            request.frequencies,
            lora,
            cancellation=self._cancellation,
        )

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
        if isinstance(arrival, Offer):
            taken.set_result(self._receiver.attach(arrival))
            return self._next()
        taken.set_result(None)
        self.writing_since = time.monotonic()
        return arrival

"""An update as it arrives. To the engine it is an iterator, so one that breaks off is handled as any other is."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

from infer_engines import checks
from infer_engines.backends.remote.transport import MAX_TIMEOUT, GoneError, Message, error_from, report_of
from infer_engines.engine.core import UpdateOptions
from infer_engines.engine.engine import Engine
from infer_engines.errors import InvalidRequestError, SwiftliteError, WeightSyncError
from infer_engines.lora import Weight
from infer_engines.protocol import Capability, InFlight
from infer_engines.weights.transfer import broadcast, serialization
from swiftlite.server.rpc.stream_writer import Outlet


@dataclass(frozen=True, kw_only=True)
class Terms:
    partial: bool = False
    in_flight: InFlight = "wait"
    adapter: str | None = None
    version: int | None = None
    team: int | None = None  # the same for the ranks that read one sharded source
    collective: str | None = None
    timeout: float = 120.0  # for each bucket. A trainer that has vanished must not keep the engine paused

    def __post_init__(self) -> None:
        checks.flag("partial", self.partial)
        checks.one_of("in_flight", self.in_flight, get_args(InFlight))
        checks.number("timeout", self.timeout, low=0, high=MAX_TIMEOUT, open_low=True)
        for name, value in (("version", self.version), ("team", self.team)):
            if value is not None:
                checks.integer(name, value, low=0)
        if self.collective is not None:
            checks.one_of("collective", self.collective, broadcast.DEVICE_KINDS)
        if self.adapter is not None:
            checks.label("adapter", self.adapter)
            if self.partial or self.collective:
                raise InvalidRequestError("an adapter is sent whole, as one bucket")


@dataclass(frozen=True)
class Commit:
    repeated: list[str]  # names tied to a tensor that was sent under another


class _Leader(Outlet):
    def __init__(self, on_close: Callable[[], None]) -> None:
        super().__init__()
        self._on_close = on_close

    def close(self) -> None:
        super().close()
        self._on_close()


class Update:
    """Holds the bucket that is being written and at most one that waits."""

    def __init__(self, engine: Engine, terms: Terms, address: str, max_bytes: int) -> None:
        self.id = secrets.token_hex(16)
        self.terms = terms
        self.outcome: Message | None = None
        self.leader: Outlet = _Leader(self._abandon)
        self._engine, self._address, self._max_bytes = engine, address, max_bytes
        self._outlets: list[Outlet] = [self.leader]
        self._changed = threading.Condition()
        self._parcel: Any = None
        self._abandoned = False
        self._writing_since: float | None = None

    @property
    def pulse(self) -> float:
        """As the engine loop's."""
        return self._writing_since or time.monotonic()

    def start(self) -> None:
        threading.Thread(target=self._run, name="swiftlite-update", daemon=True).start()

    def follow(self) -> Outlet:
        """For another rank of the team, which may come after the end."""
        outlet = Outlet()
        outlet.put({"update": self.id, "leads": False})
        with self._changed:
            if self.outcome is None:
                self._outlets.append(outlet)
            else:
                outlet.put(self.outcome, is_last=True)
        return outlet

    def check_running(self) -> None:
        if self.outcome is not None:
            raise error_from(self.outcome["error"]) if "error" in self.outcome else GoneError("the update has ended")

    def hand_over(self, parcel: bytes | list[Any] | Commit) -> None:
        """A bucket, the manifest of one that is being broadcast, or the end. Returns once it has been taken."""
        with self._changed:
            self._changed.wait_for(lambda: self._parcel is None or self.outcome)
            self.check_running()
            self._parcel = parcel
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._parcel is not parcel or self.outcome)
            if self._parcel is parcel:
                self._parcel = None
                self.check_running()

    def _abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()

    def _run(self) -> None:
        outcome: Message
        try:
            outcome = self._write_weights() if self.terms.adapter is None else self._install(self.terms.adapter)
        except SwiftliteError as error:
            outcome = {"error": report_of(error)}
        except BaseException as error:
            outcome = {"error": report_of(WeightSyncError(f"the update failed with {type(error).__name__}: {error}"))}
        with self._changed:
            self.outcome, self._writing_since = outcome, None
            self._changed.notify_all()
            for outlet in self._outlets:
                outlet.put(outcome, is_last=True)

    def _write_weights(self) -> Message:
        terms = self.terms
        with self._meeting() as pair:
            source: Any = self._weights(pair)
            report = self._engine.update_weights(
                source, partial=terms.partial, in_flight=terms.in_flight, version=terms.version
            )
        return {"version": report.version, "bytes": report.bytes}

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[broadcast.Pair | None]:
        opening = {"update": self.id, "leads": True}
        if (collective := self.terms.collective) is None:
            self.leader.put(opening)
            yield None
            return
        device = broadcast.device_for(collective, "auto", "server")
        store = broadcast.open_store(self._address, self.terms.timeout)
        self.leader.put(opening | {"port": store.port})
        pair = broadcast.Pair(collective, store, broadcast.RECEIVER, self._address, device, self.terms.timeout)
        with contextlib.closing(pair):
            yield pair

    def _weights(self, pair: broadcast.Pair | None) -> Iterator[Weight]:
        self.leader.put({"ready": True})
        while not isinstance(parcel := self._next_parcel(), Commit):
            if isinstance(parcel, bytes) != (pair is None):
                raise WeightSyncError("a bucket came by another transport than the update's")
            bucket = serialization.unpack_bucket(parcel) if pair is None else pair.receive(parcel, self._max_bytes)
            del parcel
            while bucket:
                self._writing_since = time.monotonic()
                yield bucket.pop(0)
        self._engine.core.weights.merged.difference_update(parcel.repeated)

    def _install(self, name: str) -> Message:
        engine = self._engine
        engine.core.require(Capability.ADAPTERS, "adapter")
        self.leader.put({"update": self.id, "leads": True})
        self.leader.put({"ready": True})
        if not isinstance(packed := self._next_parcel(), bytes):
            raise WeightSyncError("an adapter is sent as one bucket")
        weights = engine.core.adapters.checked_copy(serialization.unpack_adapter(packed), engine.core.backend.layout())
        if not isinstance(self._next_parcel(), Commit):
            raise WeightSyncError("an adapter is sent as one bucket")
        self._writing_since = None  # from here on it waits for the engine's own thread
        version = engine.core.install_adapter(
            name, weights, UpdateOptions(False, self.terms.in_flight, self.terms.version), None
        )
        return {"version": version, "bytes": sum(tensor.nbytes for _, tensor in weights.tensors())}

    def _next_parcel(self) -> Any:
        self._writing_since = None
        with self._changed:
            if not self._changed.wait_for(lambda: self._parcel is not None or self._abandoned, self.terms.timeout):
                raise WeightSyncError(f"the server got no bucket for timeout={self.terms.timeout:g} s")
            if self._abandoned:
                raise WeightSyncError("the connection to the sender of the update was lost")
            parcel, self._parcel = self._parcel, None
            self._changed.notify_all()
        self._writing_since = time.monotonic()
        return parcel

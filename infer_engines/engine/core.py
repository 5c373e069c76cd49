"""All that differs between engines in one process, on a server, and across a trainer's ranks."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from infer_engines.backends.base import Backend
from infer_engines.engine.input_processor import InputProcessor
from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.result_queue import BlockingCall
from infer_engines.engine.weight_state import Adapters, WeightState
from infer_engines.errors import WeightSyncError
from infer_engines.logs import Notices
from infer_engines.lora import Adapter, AdapterWeights, Weight
from infer_engines.protocol import Capability, EngineStats, InFlight
from infer_engines.requests import AdapterRequest
from infer_engines.weights.fingerprints import BaseFingerprint
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.writer import write_all
from infer_engines.weights.validation import Validator


@dataclass(frozen=True)
class UpdateOptions:
    partial: bool = False
    in_flight: InFlight = "wait"
    version: int | None = None  # None counts on from the last


class EngineCore(ABC):
    """Runs checked requests, and holds the weights. `Engine` puts the public calls on it, and so does the server."""

    server_id: str | None = None

    def __init__(self, backend: Backend, adapters: Adapters, *, polls: bool = True) -> None:
        self.backend = backend
        self.adapters = adapters
        self.input_processor = InputProcessor(backend)
        self.weights = WeightState(merged=backend.take_merged())
        self.weights_lock = threading.RLock()  # one update, read-back, sleep or wake-up at a time
        self.loop = EngineLoop(backend, self.weights, polls=polls)

    def require(self, capability: Capability, option: str) -> None:
        self.loop.thread.check_open()
        self.input_processor.require(capability, option)

    def check_alive(self) -> None:
        self.loop.thread.check_open()
        self.backend.check_alive()

    def find_adapter(self, request: AdapterRequest | None) -> Adapter | None:
        """Each call that generates starts here."""
        self.loop.thread.check_open()
        if request is None:
            return None
        self.require(Capability.ADAPTERS, "adapter_request")
        return self.adapters.find(request)

    def blocking_call(self) -> contextlib.AbstractContextManager[None]:
        """Around the whole of a call that ends in `run`, the checks of its arguments included."""
        return contextlib.nullcontext()

    def check_nonblocking(self, call: str) -> None:  # noqa: B027
        """Raises if requests can only come through `run`."""

    def run(
        self, items: Sequence[object], adapter: AdapterRequest | None, use_tqdm: bool | None, return_exceptions: bool
    ) -> list[Any]:
        """The result of each request. Any other item is its own result."""
        with BlockingCall(self.loop, use_tqdm, len(items)) as call:
            return call.run_all(items, return_exceptions)

    def close(self) -> None:
        self.loop.thread.close()
        self.adapters.clear()
        if vision := self.backend.info.vision:
            vision.forget()

    def update_shared(self, module: nn.Module, options: UpdateOptions) -> int | None:
        """If the engine runs on that module's own tensors, an update copies nothing. Returns the new version if so."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """Where it runs, for a `repr`."""

    @abstractmethod
    def stats(self) -> EngineStats: ...

    @abstractmethod
    def weight_version(self) -> int: ...

    @abstractmethod
    def sent_adapters(self) -> list[str]: ...

    @abstractmethod
    def check_ready(self) -> None:
        """Raises what a request would now, without waiting for a step."""

    @abstractmethod
    def write(
        self, weights: Iterator[Weight], source: Source, validator: Validator, options: UpdateOptions
    ) -> tuple[int, int]:
        """Takes the weights that `validator` passes on from `source`. Returns the new version and the bytes copied."""

    @abstractmethod
    def check_base(self, replaced: Collection[str], base: BaseFingerprint | None) -> None:
        """Raises unless the engine has the base that an adapter was trained on."""

    @abstractmethod
    def install_adapter(self, name: str, weights: AdapterWeights, options: UpdateOptions, team: int | None) -> int:
        """Names a checked adapter, and returns the new version. `team` is `Source.team`."""

    @abstractmethod
    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]: ...

    @abstractmethod
    def sleep(self, *, discard: bool) -> None: ...

    @abstractmethod
    def wake_up(self) -> None: ...

    @abstractmethod
    def flush_cache(self) -> None: ...


class LocalCore(EngineCore):
    """Has the backend at hand. An update leaves it wholly new, wholly old, or refusing to generate."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, Adapters(backend))
        self._call = self.loop.thread.call
        self._notices = Notices()

    def describe(self) -> str:
        return f"on {self.backend.name}, weights v{self.weights.version}"

    def stats(self) -> EngineStats:
        return self.loop.stats()

    def weight_version(self) -> int:
        return self.weights.version

    def sent_adapters(self) -> list[str]:
        return list(self.adapters.sent)

    def check_ready(self) -> None:
        self.check_alive()
        self.weights.check_ready()

    def write(
        self, weights: Iterator[Weight], source: Source, validator: Validator, options: UpdateOptions
    ) -> tuple[int, int]:
        with self.weights_lock, self.loop.paused(options.in_flight):
            lacking = self.weights.lacking
            copied = write_all(self.backend.weight_writer(), self._tracked(weights, frozenset(validator.layout.specs)))
            self.weights.merged.difference_update(validator.repeated)
            source.finish()
            return self._call(lambda: self._commit(options.version, lacking.intersection(validator.missing))), copied

    def update_shared(self, module: nn.Module, options: UpdateOptions) -> int | None:
        if not self.backend.follows(module):
            return None
        with self.weights_lock, self.loop.paused(options.in_flight):
            return self._call(lambda: self._commit(options.version, lacking=frozenset()))

    def check_base(self, replaced: Collection[str], base: BaseFingerprint | None) -> None:
        """One tensor is enough to catch another checkpoint, or a base that PiSSA or a merge has changed."""
        if self.weights.lacking:
            return
        self.weights.check_is_base(replaced)
        if base is None:
            return
        ours = self._call(lambda: self.backend.base_fingerprint(base.name, base.dtype))
        if ours is None:
            self._notices.log(
                "This engine's weights cannot be read back, so nothing shows that they are the base that the adapter "
                "was trained on. check_parity(engine, model, adapter_request=...) does."
            )
        elif base.fingerprint != ours:
            raise WeightSyncError(
                f"the adapter was trained on another base than the engine's (see {base.name}): "
                'send that first, with update_weights(gather_weights(model, part="base"))'
            )

    def install_adapter(self, name: str, weights: AdapterWeights, options: UpdateOptions, team: int | None) -> int:
        with self.weights_lock, self.loop.paused(options.in_flight):
            adapter = self.adapters.sent.setdefault(name, Adapter(weights))

            def commit() -> int:
                adapter.weights = weights
                self.backend.refresh(adapter)
                return self._set_version(options.version)

            return self._call(commit)

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        with self.weights_lock:
            return self._call(lambda: self.backend.fingerprints(adapter))

    def sleep(self, *, discard: bool) -> None:
        def fall_asleep() -> None:
            self.weights.asleep = True
            if discard:
                self.weights.lacking = frozenset(self.backend.layout().specs)
                self.weights.why_lacking = "sleep(level=2) discarded the weights"
            self.backend.sleep(discard=discard)

        with self.weights_lock, self.loop.paused("wait"):
            self._call(fall_asleep)

    def wake_up(self) -> None:
        def wake() -> None:
            if self.weights.asleep:
                self.backend.wake_up()
                self.weights.asleep = False

        with self.weights_lock:
            self._call(wake)

    def flush_cache(self) -> None:
        self._call(self.backend.flush_cache)

    def _tracked(self, weights: Iterable[Weight], everything: frozenset[str]) -> Iterator[Weight]:
        """From the first tensor that the backend takes until the commit, the engine is neither old nor new."""
        state = self.weights
        for weight in weights:
            self.loop.thread.check_open()
            state.lacking, state.why_lacking = everything, "the last weight update failed part-way"
            yield weight
            state.merged |= self.backend.take_merged()
            (state.merged.add if weight.adapted else state.merged.discard)(weight.name)

    def _commit(self, version: int | None, lacking: frozenset[str]) -> int:
        self.backend.refresh()
        self.weights.lacking = lacking
        self.weights.why_lacking = f"{len(lacking)} tensors have not been sent since the engine lost its weights"
        return self._set_version(version)

    def _set_version(self, version: int | None) -> int:
        self.weights.version = self.weights.version + 1 if version is None else version
        self.backend.set_weight_version(self.weights.version)
        return self.weights.version

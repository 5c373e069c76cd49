"""All that differs between engines in one process, on a server, and across a trainer's ranks."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from infer_engines.backends.base import Backend
from infer_engines.engine.adapters import Adapters
from infer_engines.engine.input_processor import InputProcessor
from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.progress import Progress
from infer_engines.engine.result_queue import BlockingCall, run_all
from infer_engines.engine.weight_state import WeightState
from infer_engines.lora import Adapter, AdapterWeights, Weight
from infer_engines.protocol import Capability, EngineStats, InFlight
from infer_engines.requests import AdapterRequest
from infer_engines.weights.fingerprints import BaseFingerprint
from infer_engines.weights.sources import Source
from infer_engines.weights.validation import Validator


@dataclass(frozen=True)
class UpdateOptions:
    partial: bool = False
    in_flight: InFlight = "wait"
    version: int | None = None  # None counts on from the last


class EngineCore(ABC):
    """Runs checked requests, and holds the weights. `Engine` puts the public calls on it, and so does the server."""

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
        return run_all(BlockingCall(self.loop, Progress(use_tqdm, len(items))), items, return_exceptions)

    def close(self) -> None:
        self.loop.thread.close()
        self.adapters.clear()
        if vision := self.backend.info.vision:
            vision.forget()

    @property
    def server_id(self) -> str | None:
        return None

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

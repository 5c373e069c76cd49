"""All that differs between engines in one process, on a server, and across a trainer's ranks."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from infer_engines.backends.base import Backend
from infer_engines.engine.cancellation import Cancellation
from infer_engines.engine.commands import is_engine_thread
from infer_engines.engine.forward_watch import ForwardWatch
from infer_engines.engine.input_processor import InputProcessor
from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.optimizer_guard import OptimizerGuard
from infer_engines.engine.result_queue import BlockingCall
from infer_engines.engine.weight_state import BASE_MODEL, POLICY, Adapters, WeightState
from infer_engines.errors import EngineError, WeightSyncError
from infer_engines.logs import Notices
from infer_engines.lora import Adapter, AdapterWeights, LoraUpdate, Weight
from infer_engines.protocol import Capability, EngineStats, InFlight
from infer_engines.requests import AdapterRequest
from infer_engines.weights import rotary
from infer_engines.weights.fingerprints import BaseFingerprint
from infer_engines.weights.forwards import Hook
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.writer import WeightWriter, write_all
from infer_engines.weights.validation import Validator

_FAILED_PART_WAY = "the last weight update failed part-way"


@dataclass(frozen=True)
class UpdateOptions:
    partial: bool = False
    in_flight: InFlight = "wait"
    version: int | None = None  # None counts on from the last
    frequencies: rotary.Frequencies = field(default_factory=dict)  # the trainer's, if the source is a module
    lora: LoraUpdate | None = None
    hooks: list[Hook] | None = None  # the trainer's, if the engine has others that it must drop
    cancellation: Cancellation = field(default_factory=Cancellation)


class EngineCore(ABC):
    """Runs checked requests, and holds the weights. `Engine` puts the public calls on it, and so does the server."""

    server_id: str | None = None
    merge_lora: bool | None = None  # as `load_engine` was given it
    call_lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()  # taken before `blocking_call`

    def __init__(self, backend: Backend, adapters: Adapters, *, polls: bool = True) -> None:
        self.backend = backend
        self.adapters = adapters
        self.features: dict[str, bool | int | str] = {}  # those of `OPTIONAL_FEATURES` that are on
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
        if request != BASE_MODEL:
            self.require(Capability.ADAPTERS, "adapter_request")
        return self.adapters.find(request)

    def served_adapter_stamp(self, name: str) -> int | None:
        """The `adapter_stamp` of a folder that a server reads under this name."""
        return None

    def blocking_call(self) -> contextlib.AbstractContextManager[None]:
        """Around the whole of a call that ends in `run`, the checks of its arguments included."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def constant_weights(self) -> Iterator[None]:
        """For a block in which the trainer leaves the shared tensors alone, so the prefix cache outlives each call."""
        self.weights.is_refreshed = False
        self.weights.is_constant = True
        try:
            yield
        finally:
            self.weights.is_constant = False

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
        self.weights.default_adapter = None
        if vision := self.backend.info.vision:
            vision.forget()

    def update_shared(self, options: UpdateOptions) -> int:
        """An update from `backend.shared_module`, which copies nothing. Returns the new version."""
        raise NotImplementedError

    def destination(self, blank: Weight) -> torch.Tensor | None:
        """As `WeightWriter.destination`, for the source that `write` is reading."""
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
    def base_fingerprints(self) -> dict[str, int]:
        """Of the weights under the default adapter. The next `LoraUpdate` need not send those again."""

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
        self._watch: ForwardWatch | None = None
        self._writer: WeightWriter | None = None  # of the update that is being written
        if lora := backend.take_lora():
            self._call(lambda: self._set_default_adapter(lora))
        if backend.shared_module is not None:
            self._guard = OptimizerGuard(lambda: backend.shared_module, self.loop.on_optimizer_step)

    def close(self) -> None:
        super().close()
        self._stop_watching()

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

    def base_fingerprints(self) -> dict[str, int]:
        return self.weights.base_fingerprints

    def write(
        self, weights: Iterator[Weight], source: Source, validator: Validator, options: UpdateOptions
    ) -> tuple[int, int]:
        state, lora = self.weights, options.lora

        def write_and_commit() -> tuple[int, int]:
            lacking, held, written = state.lacking, state.base_fingerprints, set[str]()
            tracked = self._tracked(weights, frozenset(validator.layout.specs), written, options.cancellation)
            copied = self._write_all(tracked)
            options.cancellation.begin_writing()  # a LoRA may come with no tensor of the base
            state.merged.difference_update(validator.repeated)
            if lora and any(held.get(name) != mark for name, mark in lora.base.items() if name not in written):
                raise WeightSyncError("the engine's weights changed while this update was read: send it again")
            source.finish()
            return self._call(lambda: commit(lacking, written)), copied

        def commit(lacking: frozenset[str], written: set[str]) -> int:
            if frequencies:
                self.backend.set_frequencies(frequencies)
            if options.hooks is not None:
                self.backend.keep_hooks(options.hooks)
            if written or frequencies or options.hooks is not None or lora is None:
                self.backend.refresh()
            self._set_default_adapter(lora or self._default_without(validator.accepted | written))
            state.lacking = lacking.intersection(validator.missing)
            state.why_lacking = f"{len(state.lacking)} tensors have not been sent since it lost its weights"
            return self._set_version(options.version)

        with self.weights_lock:
            frequencies = self._other_frequencies(options)
            if self.backend.shared_module is not None:  # it may need room for a private copy
                self._shrink_cache()
            return self.loop.while_paused(self._in_flight(options), write_and_commit, options.cancellation)

    def destination(self, blank: Weight) -> torch.Tensor | None:
        tensor = self._writer.destination(blank) if self._writer else None
        if tensor is not None:  # its first piece is about to be written
            self.weights.lose(frozenset(self.backend.layout().specs), _FAILED_PART_WAY)
        return tensor

    def update_shared(self, options: UpdateOptions) -> int:
        def commit() -> int:
            self.backend.refresh()
            self._set_default_adapter(None)
            self.weights.lacking = frozenset()
            return self._set_version(options.version)

        with self.weights_lock:
            return self._commit_paused(commit, self._in_flight(options), options.cancellation)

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
        def commit() -> int:
            self._name_adapter(name, replace(weights, replaced=weights.replaced | buffers) if buffers else weights)
            return self._set_version(options.version)

        with self.weights_lock:
            # They go with this adapter alone, since others were trained without them.
            buffers = {
                name: torch.tensor(values, dtype=torch.float32, device="cpu")
                for name, values in self._other_frequencies(options).items()
            }
            return self._commit_paused(commit, options.in_flight, options.cancellation)

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        with self.weights_lock:
            return self._call(lambda: self.backend.fingerprints(self.weights.adapter_for(adapter, self.backend)))

    def sleep(self, *, discard: bool) -> None:
        def fall_asleep() -> None:
            self.weights.asleep = True
            self._stop_watching()
            if discard:
                self.weights.lose(frozenset(self.backend.layout().specs), "sleep(level=2) discarded the weights")
            self.backend.sleep(discard=discard)

        with self.weights_lock:
            self.loop.while_paused("wait", lambda: self._call(fall_asleep))

    def wake_up(self) -> None:
        def wake() -> None:
            if self.weights.asleep:
                self.backend.wake_up()
                self.weights.asleep = False
                if (device := self.backend.filled_device) is not None:
                    self._watch = ForwardWatch(device, self._shrink_cache, ignore=is_engine_thread)

        with self.weights_lock:
            self._call(wake)

    def flush_cache(self) -> None:
        self._call(self.backend.flush_cache)

    def _commit_paused(self, commit: Callable[[], int], in_flight: InFlight, cancellation: Cancellation) -> int:
        """For an update that has nothing to write before its commit."""

        def work() -> int:
            cancellation.begin_writing()
            return self._call(commit)

        return self.loop.while_paused(in_flight, work, cancellation)

    def _shrink_cache(self) -> None:
        if self._watch is not None:
            self._stop_watching()
            with contextlib.suppress(EngineError):  # a closed engine must not fail the trainer's forward pass
                self._call(self.backend.shrink_cache)

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.close()

    def _in_flight(self, options: UpdateOptions) -> InFlight:
        """A request keeps the adapter that it began with, so none can run across the default's coming or going."""
        switches = (options.lora is None) != (self.weights.default_adapter is None)
        return "wait" if switches and options.in_flight == "keep" else options.in_flight

    def _other_frequencies(self, options: UpdateOptions) -> rotary.Frequencies:
        other = rotary.differing(options.frequencies, self.backend.frequencies()) if options.frequencies else {}
        if other and not self.backend.takes_frequencies:
            raise WeightSyncError(
                f"the trainer has other rotary frequencies than the {self.backend.name} backend (see {min(other)}), as "
                "when a cast has rounded them. Load the model with dtype= in place of model.to(dtype), keep FSDP1's "
                "buffer_dtype at float32, upgrade a DeepSpeed that casts buffers, or use the native backend"
            )
        return other

    def _write_all(self, weights: Iterator[Weight]) -> int:
        state, writer = self.weights, self.backend.weight_writer()
        before = state.lacking, state.why_lacking, state.base_fingerprints, state.merged.copy()
        try:
            self._writer = writer
            return write_all(writer, weights)
        except BaseException:
            if writer.is_staging:
                state.lacking, state.why_lacking, state.base_fingerprints, state.merged = before
            raise
        finally:
            self._writer = None

    def _tracked(
        self, weights: Iterable[Weight], everything: frozenset[str], written: set[str], cancellation: Cancellation
    ) -> Iterator[Weight]:
        """From the first tensor that the backend takes until the commit, the engine is neither old nor new."""
        state = self.weights
        for weight in weights:
            self.loop.thread.check_open()
            cancellation.begin_writing()
            state.lose(everything, _FAILED_PART_WAY)
            yield weight
            written.add(weight.name)
            state.merged |= self.backend.take_merged()
            (state.merged.add if weight.adapted else state.merged.discard)(weight.name)

    def _default_without(self, owners: set[str]) -> LoraUpdate | None:
        """What a partial update leaves of the default adapter. A tensor that was sent is final, as after a merge."""
        if (default := self.weights.default_adapter) is None:
            return None
        specs = self.backend.layout().specs
        left = default.weights.without({name for name, spec in specs.items() if spec.owner in owners})
        return LoraUpdate(left) if specs.keys() & left.targets else None

    def _set_default_adapter(self, lora: LoraUpdate | None) -> None:
        state = self.weights
        if lora is None and state.default_adapter is not None:
            del self.adapters.sent[POLICY.name]
        state.default_adapter = self._name_adapter(POLICY.name, lora.adapter) if lora else None
        # A trainer can change the tensors that it shares, and their fingerprints with them.
        state.base_fingerprints = lora.base if lora and self.backend.shared_module is None else {}

    def _name_adapter(self, name: str, weights: AdapterWeights) -> Adapter:
        adapter = self.adapters.sent.setdefault(name, Adapter(weights))
        adapter.weights = weights
        self.backend.refresh(adapter)
        return adapter

    def _set_version(self, version: int | None) -> int:
        self.weights.is_stepping = False  # it stays set if the step has raised
        self.weights.version = self.weights.version + 1 if version is None else version
        self.backend.set_weight_version(self.weights.version)
        return self.weights.version

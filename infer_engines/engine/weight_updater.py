"""Changes an engine's weights, leaving it wholly new, wholly old, or refusing to generate."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from infer_engines.backends.base import Adapter, Backend
from infer_engines.engine.adapters import Adapters
from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.weight_state import DISCARDED, TORN, check_no_adapter_folded
from infer_engines.errors import SwiftliteError, WeightSyncError
from infer_engines.logs import Notices
from infer_engines.protocol import InFlight, SyncReport
from infer_engines.weights.configs import check_same_settings, has_coarser_rotary
from infer_engines.weights.faults import Faults
from infer_engines.weights.fingerprints import fingerprint
from infer_engines.weights.layout import Layout
from infer_engines.weights.lora import AdapterWeights, Weight
from infer_engines.weights.modules import slots, unwrap
from infer_engines.weights.sources import Source
from infer_engines.weights.validation import Validator


class BaseMark(NamedTuple):
    """Of one tensor of the base that an adapter was trained on."""

    name: str
    dtype: torch.dtype
    fingerprint: int


class WeightKeeper:
    """Sources are read on the caller's thread, where a collective gather must run."""

    def __init__(self, backend: Backend, loop: EngineLoop) -> None:
        self.adapters = Adapters(backend)
        self._backend = backend
        self._loop = loop
        self._state = loop.state
        self._lock = threading.RLock()
        self._notices = Notices()

    def update(self, source: Source, *, partial: bool, in_flight: InFlight, version: int | None) -> SyncReport:
        with self._lock, _as_sync_error():
            started = time.perf_counter()
            if source.part == "all" and source.module is not None and self._backend.follows(unwrap(source.module)):
                tensors = len({id(slot.tensor) for slot in slots(source.module)})
                with self._loop.paused(in_flight):
                    self._commit(version, lacking=frozenset())
                return SyncReport(self._state.version, tensors, 0, time.perf_counter() - started)

            self._backend.check_update(None)
            layout = self._backend.layout()
            rehearses = source.can_be_read_twice
            if rehearses:  # so a fault is found while the old weights are still whole
                rehearsal = Validator(layout, partial=partial)
                for _ in rehearsal.check(source.weights(layout, rehearsal.faults)):
                    pass
                self._backend.check_update(rehearsal.accepted)
            self._check_same_model(source, layout)
            validator = Validator(layout, partial=partial, scan_values=not rehearses, is_lazy=not rehearses)
            weights = validator.check(self._warning_of_rounding(source.weights(layout, validator.faults), layout))
            version, copied = self._write(weights, source, validator, in_flight, version)
            names = tuple(validator.skipped), tuple(validator.missing)
            return SyncReport(version, len(validator.accepted), copied, time.perf_counter() - started, *names)

    def update_adapter(self, name: str, source: Source, *, in_flight: InFlight, version: int | None) -> SyncReport:
        with self._lock, _as_sync_error():
            started = time.perf_counter()
            layout = self._backend.layout()
            read, witness = source.adapter(layout)
            weights = self.adapters.checked_copy(read, layout)
            self.check_base(weights.replaced, _mark(witness, layout))
            self._check_same_model(source, layout)
            source.finish()
            version = self.install(name, weights, in_flight, version, source.team)
            sizes = [tensor.nbytes for _, tensor in weights.tensors()]
            return SyncReport(version, len(sizes), sum(sizes), time.perf_counter() - started)

    def check_base(self, replaced: Collection[str], mark: BaseMark | None) -> None:
        """One tensor is enough to catch another checkpoint, or a base that PiSSA or a merge has changed."""
        if self._state.lacking:
            return
        check_no_adapter_folded(self._backend.folded.difference(replaced))
        if mark is None:
            return
        ours = self._loop.call(lambda: self._backend.base_fingerprint(mark.name, mark.dtype))
        if ours is None:
            self._notices.log(
                "This engine's weights cannot be read back, so nothing shows that they are the base that the adapter "
                "was trained on. check_parity(engine, model, adapter_request=...) does."
            )
        elif mark.fingerprint != ours:
            raise WeightSyncError(
                f"the adapter was trained on another base than the engine's (see {mark.name}): "
                'send that first, with update_weights(gather_weights(model, part="base"))'
            )

    def install(
        self, name: str, weights: AdapterWeights, in_flight: InFlight, version: int | None, team: int | None = None
    ) -> int:
        """Name a checked adapter, and return the new version. `team` matters where several ranks share an engine."""
        with self._lock, self._loop.paused(in_flight):
            adapter = self.adapters.sent.setdefault(name, Adapter(weights))

            def commit() -> int:
                adapter.weights = weights
                self._backend.refresh(adapter)
                self._state.version = self._next(version)
                return self._state.version

            return self._loop.call(commit)

    def mismatched(self, source: Source, adapter: Adapter | None) -> list[str]:
        """The names whose tensors differ between the source and the engine, or that only one of them has."""
        with self._lock:
            layout, faults = self._backend.layout(), Faults()
            ours = self.fingerprints(adapter)
            theirs = {
                weight.name: fingerprint(weight if adapter else weight.folded(), layout.specs[weight.name].dtype)
                if weight.name in layout.specs
                else None
                for weight in source.weights(layout, faults)
                if not layout.is_unneeded(weight.name)
            }
        unusable = [name for names in faults.names.values() for name in names]
        return [name for name in ours | theirs if name not in ours or ours[name] != theirs.get(name)] + unusable

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        with self._lock:
            return self._loop.call(lambda: self._backend.fingerprints(adapter))

    def sleep(self, *, discard: bool) -> None:
        def fall_asleep() -> None:
            self._state.asleep = True
            if discard:
                self._state.lacking, self._state.why_lacking = frozenset(self._backend.layout().specs), DISCARDED
            self._backend.sleep(discard=discard)

        with self._lock, self._loop.paused("wait"):
            self._loop.call(fall_asleep)

    def wake_up(self) -> None:
        def wake() -> None:
            if self._state.asleep:
                self._backend.wake_up()
                self._state.asleep = False

        with self._lock:
            self._loop.call(wake)

    def _write(
        self, weights: Iterator[Weight], source: Source, validator: Validator, in_flight: InFlight, version: int | None
    ) -> tuple[int, int]:
        """The new version, and the bytes copied."""
        with self._loop.paused(in_flight):
            lacking = self._state.lacking
            copied = self._backend.write_weights(self._tearing(weights, validator.layout))
            self._backend.folded.difference_update(validator.repeated)
            source.finish()
            self._commit(version, lacking.intersection(validator.missing))
        return self._state.version, copied

    def _tearing(self, weights: Iterable[Weight], layout: Layout) -> Iterator[tuple[str, Tensor]]:
        """From the first tensor that the backend takes until the commit, the engine is neither old nor new."""
        everything = frozenset(layout.specs)
        for weight in weights:
            self._loop.check_open()
            self._state.lacking, self._state.why_lacking = everything, TORN
            yield weight.name, weight.tensor
            (self._backend.folded.add if weight.adapted else self._backend.folded.discard)(weight.name)

    def _commit(self, version: int | None, lacking: frozenset[str]) -> None:
        def commit() -> None:
            self._backend.refresh()
            self._state.version, self._state.lacking = self._next(version), lacking
            self._state.why_lacking = f"{len(lacking)} tensors have not been sent since the engine lost its weights"

        self._loop.call(commit)

    def _next(self, version: int | None) -> int:
        return self._state.version + 1 if version is None else version

    def _check_same_model(self, source: Source, layout: Layout) -> None:
        if source.module is None:
            return
        check_same_settings(unwrap(source.module), layout.skeleton)
        if has_coarser_rotary(source.module, layout.skeleton):
            self._notices.log(
                "The trainer's rotary frequencies are rounded to 16 bits and the engine's are not, so their logprobs "
                "part on long sequences. Load the trainer's model with dtype=, rather than casting it."
            )

    def _warning_of_rounding(self, weights: Iterable[Weight], layout: Layout) -> Iterator[Weight]:
        for weight in weights:
            spec = layout.specs.get(weight.name)
            if weight.loras and spec and spec.dtype.itemsize == 2:
                self._notices.log(
                    f"Folding LoRA into {spec.dtype} weights rounds small updates away. "
                    "update_weights(model, adapter=name) keeps them, and sends less."
                )
            yield weight


def _mark(witness: Weight | None, layout: Layout) -> BaseMark | None:
    if witness is None:
        return None
    narrow = {witness.tensor.dtype, layout.specs[witness.name].dtype} - {torch.float32}
    if len(narrow) > 1:  # each has lost bits that the other has
        return None
    dtype = next(iter(narrow), torch.float32)
    return BaseMark(witness.name, dtype, fingerprint(witness, dtype))


@contextlib.contextmanager
def _as_sync_error() -> Iterator[None]:
    try:
        yield
    except SwiftliteError:
        raise
    except Exception as error:
        raise WeightSyncError(f"the update failed with {type(error).__name__}: {error}") from error

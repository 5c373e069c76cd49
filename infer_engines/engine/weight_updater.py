"""Reads and checks a source of weights for a core, on the caller's thread, where a collective gather must run."""

import contextlib
import time
from collections.abc import Iterable, Iterator

import torch

from infer_engines.engine.core import EngineCore, UpdateOptions
from infer_engines.errors import SwiftliteError, WeightSyncError
from infer_engines.logs import Notices
from infer_engines.lora import Adapter, Weight
from infer_engines.protocol import SyncReport
from infer_engines.weights.fingerprints import BaseFingerprint, fingerprint
from infer_engines.weights.layout import Layout
from infer_engines.weights.modules import slots, unwrap
from infer_engines.weights.names import Faults
from infer_engines.weights.sources import Source
from infer_engines.weights.validation import Validator, check_same_settings, has_coarser_rotary


class WeightUpdater:
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._notices = Notices()

    def update(self, source: Source, options: UpdateOptions) -> SyncReport:
        core, backend = self._core, self._core.backend
        with core.weights_lock, _as_sync_error():
            started = time.perf_counter()
            module = source.module if source.part == "all" else None
            if module is not None and (version := core.update_shared(unwrap(module), options)) is not None:
                tensors = len({id(slot.tensor) for slot in slots(module)})
                return SyncReport(version, tensors, 0, time.perf_counter() - started)

            backend.check_update(None)
            layout = backend.layout()
            reads_twice = source.can_be_read_twice
            if reads_twice:  # so a fault is found while the old weights are still whole
                dry_run = Validator(layout, partial=options.partial)
                for _ in dry_run.check(source.weights(layout, dry_run.faults)):
                    pass
                backend.check_update(dry_run.accepted)
            self._check_same_model(source, layout)
            validator = Validator(layout, partial=options.partial, scan_values=not reads_twice, is_lazy=not reads_twice)
            weights = validator.check(self._warning_of_rounding(source.weights(layout, validator.faults), layout))
            version, copied = core.write(weights, source, validator, options)
            names = tuple(validator.skipped), tuple(validator.missing)
            return SyncReport(version, len(validator.accepted), copied, time.perf_counter() - started, *names)

    def update_adapter(self, name: str, source: Source, options: UpdateOptions) -> SyncReport:
        core = self._core
        with core.weights_lock, _as_sync_error():
            started = time.perf_counter()
            layout = core.backend.layout()
            read, base_weight = source.adapter(layout)
            weights = core.adapters.checked_copy(read, layout)
            core.check_base(weights.replaced, None if base_weight is None else _base_fingerprint(base_weight, layout))
            self._check_same_model(source, layout)
            source.finish()
            version = core.install_adapter(name, weights, options, source.team)
            sizes = [tensor.nbytes for _, tensor in weights.tensors()]
            return SyncReport(version, len(sizes), sum(sizes), time.perf_counter() - started)

    def mismatched(self, source: Source, adapter: Adapter | None) -> list[str]:
        """The names whose tensors differ between the source and the engine, or that only one of them has."""
        with self._core.weights_lock:
            layout, faults = self._core.backend.layout(), Faults()
            ours = self._core.fingerprints(adapter)
            theirs = {
                weight.name: fingerprint(weight if adapter else weight.merged(), layout.specs[weight.name].dtype)
                if weight.name in layout.specs
                else None
                for weight in source.weights(layout, faults)
                if not layout.is_unneeded(weight.name)
            }
        unusable = [name for names in faults.names.values() for name in names]
        return [name for name in ours | theirs if name not in ours or ours[name] != theirs.get(name)] + unusable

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
                    f"Merging LoRA into {spec.dtype} weights rounds small updates away. "
                    "update_weights(model, adapter=name) keeps them, and sends less."
                )
            yield weight


def _base_fingerprint(weight: Weight, layout: Layout) -> BaseFingerprint | None:
    narrow = {weight.tensor.dtype, layout.specs[weight.name].dtype} - {torch.float32}
    if len(narrow) > 1:  # each has lost bits that the other has
        return None
    dtype = next(iter(narrow), torch.float32)
    return BaseFingerprint(weight.name, dtype, fingerprint(weight, dtype))


@contextlib.contextmanager
def _as_sync_error() -> Iterator[None]:
    try:
        yield
    except SwiftliteError:
        raise
    except Exception as error:
        raise WeightSyncError(f"the update failed with {type(error).__name__}: {error}") from error

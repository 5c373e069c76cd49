"""Reads and checks a source of weights for a core, on the caller's thread, where a collective gather must run."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from infer_engines.engine.core import EngineCore, UpdateOptions
from infer_engines.errors import SwiftliteError, UnsupportedError, WeightSyncError
from infer_engines.lora import Adapter, AdapterWeights, LoraUpdate, Weight
from infer_engines.protocol import Capability, SyncReport
from infer_engines.weights.fingerprints import BaseFingerprint, fingerprint
from infer_engines.weights.forwards import hooks_of
from infer_engines.weights.layout import Layout
from infer_engines.weights.merging import keep_apart
from infer_engines.weights.modules import has_peft_layers, main_dtype, slots, unwrap
from infer_engines.weights.names import Faults
from infer_engines.weights.rotary import configured_frequencies, frequencies_of
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.grouping import changed_blocks
from infer_engines.weights.transfer.receiver import Destination
from infer_engines.weights.validation import Validator, check_same_settings


class WeightUpdater:
    def __init__(self, core: EngineCore) -> None:
        self._core = core

    def update(self, source: Source, options: UpdateOptions, merge_lora: bool | None) -> SyncReport:
        core, backend = self._core, self._core.backend
        with core.weights_lock, _as_sync_error():
            options.cancellation.check()
            started = time.perf_counter()
            if self._stays_shared(source, options, merge_lora):
                assert source.module is not None
                source.check_forwards(None)
                tensors = len({id(slot.tensor) for slot in slots(source.module)})
                return SyncReport(core.update_shared(options), tensors, 0, time.perf_counter() - started)

            backend.check_update(None)
            layout = backend.layout()
            lora, why_merged = self._keep_apart(source, layout, merge_lora)
            reads_twice = source.can_be_read_twice
            if reads_twice:  # so a fault is found while the old weights are still whole
                dry_run = Validator(layout, partial=options.partial, why_merged=why_merged)
                for _ in _checked(source, dry_run):
                    options.cancellation.check()
                backend.check_update(dry_run.accepted)
                validator = Validator(layout, partial=options.partial, scan_values=False)
            else:
                validator = Validator(layout, partial=options.partial, why_merged=why_merged, is_lazy=True)
            options = self._for_same_model(source, layout, replace(options, lora=lora))
            if source.folder is not None and not options.partial:  # as if the engine were loaded from it
                options = replace(options, frequencies=configured_frequencies(layout.skeleton))
            weights = _checked(source, validator)
            if lora is not None:
                weights = changed_blocks(weights, layout, core.base_fingerprints(), lora.base)
            version, copied = core.write(weights, source, validator, options)
            copied += lora.adapter.nbytes if lora else 0
            names = tuple(validator.skipped), tuple(validator.missing)
            return SyncReport(version, len(validator.accepted), copied, time.perf_counter() - started, *names)

    def receive(self, read: Callable[[Destination], Iterator[Weight]], options: UpdateOptions) -> tuple[int, int]:
        """What a remote client's `update` sends. Returns the new version and the bytes copied."""
        core = self._core
        with Source(read(core.destination)) as source, core.weights_lock, _as_sync_error():
            core.backend.check_update(None)
            unchanged = options.lora.base if options.lora else ()
            validator = Validator(core.backend.layout(), partial=options.partial, is_lazy=True, unchanged=unchanged)
            return core.write(_checked(source, validator), source, validator, options)

    def update_adapter(self, name: str, source: Source, options: UpdateOptions) -> SyncReport:
        core = self._core
        with core.weights_lock, _as_sync_error():
            options.cancellation.check()
            started = time.perf_counter()
            layout = core.backend.layout()
            read, base_weight = source.adapter(layout)
            weights = core.adapters.checked_copy(read, layout)
            core.check_base(weights.replaced, None if base_weight is None else _base_fingerprint(base_weight, layout))
            options = self._for_same_model(source, layout, options)
            source.finish()
            version = core.install_adapter(name, weights, options, source.team)
            return SyncReport(version, len([*weights.tensors()]), weights.nbytes, time.perf_counter() - started)

    def mismatched(self, source: Source, adapter: Adapter | None) -> list[str]:
        """The names whose tensors differ between the source and the engine, or that only one of them has."""
        with self._core.weights_lock:
            layout, faults = self._core.backend.layout(), Faults()
            ours = self._core.fingerprints(adapter)

            def matches(weight: Weight) -> bool:
                """The engine may have a LoRA beside the tensor, or merged into it."""
                if weight.name not in ours or weight.name not in layout.specs:
                    return False
                mark, dtype = ours[weight.name], layout.specs[weight.name].dtype
                return mark == fingerprint(weight, dtype) or mark == fingerprint(weight.merged(), dtype)

            weights = (weight for weight in source.weights(layout, faults) if not layout.is_unneeded(weight.name))
            found = dict.fromkeys(ours, False) | {weight.name: matches(weight) for weight in weights}
        unusable = [name for names in faults.names.values() for name in names]
        return [name for name, is_same in found.items() if not is_same] + unusable

    def _stays_shared(self, source: Source, options: UpdateOptions, merge_lora: bool | None) -> bool:
        """Whether the source is the module that the engine runs on. Any other makes the engine copy that one first."""
        if (shared := self._core.backend.shared_module) is None:
            return False
        if source.module is not None and source.part == "all" and unwrap(source.module) is shared:
            return not (merge_lora and has_peft_layers(shared))
        if options.partial and not merge_lora and has_peft_layers(shared) and main_dtype(shared).itemsize == 2:
            raise WeightSyncError(
                "a partial update would merge the LoRA of the module that this engine shares into 16-bit weights: "
                "load the engine with share_weights=False"
            )
        return False

    def _keep_apart(
        self, source: Source, layout: Layout, merge_lora: bool | None
    ) -> tuple[LoraUpdate | None, str | None]:
        """Takes the LoRA out of the source, or says why it has to be merged."""
        copies: list[AdapterWeights] = []

        def check(adapter: AdapterWeights) -> None:
            if self._core.merge_lora:
                raise UnsupportedError("this engine was loaded with merge_lora=True, so it keeps no LoRA apart")
            self._core.require(Capability.ADAPTERS, "adapters")
            copies.append(self._core.adapters.checked_copy(adapter, layout))

        adapter, deterministic = source.peft_tensors(layout), "deterministic" in self._core.features
        apart, why_merged = keep_apart(adapter, layout, merge_lora, check, deterministic=deterministic)
        if apart is None:
            return None, why_merged
        source.leave_out(apart)
        return LoraUpdate(copies[-1]), None

    def _for_same_model(self, source: Source, layout: Layout, options: UpdateOptions) -> UpdateOptions:
        """A module computes with more than its stored tensors. The engine follows that, or refuses it."""
        if source.module is None:
            return options
        check_same_settings(unwrap(source.module), layout.skeleton)
        source.check_forwards(ours := self._core.backend.hooks())
        theirs = hooks_of(source.module) if ours else []
        hooks = None if all(hook in theirs for hook in ours) else theirs
        return replace(options, frequencies=frequencies_of(source.module), hooks=hooks)


def _checked(source: Source, validator: Validator) -> Iterator[Weight]:
    return validator.check(source.weights(validator.layout, validator.faults, validator.merger.merge))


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

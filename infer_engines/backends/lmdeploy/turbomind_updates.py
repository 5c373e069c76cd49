"""How each release of TurboMind takes new weights, and sleeps."""

import inspect
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from infer_engines.backends.base import ModelRequest
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.lmdeploy import support
from infer_engines.backends.lmdeploy.support import RELEASES
from infer_engines.backends.lmdeploy.turbomind import TurbomindDriver, from_pretrained
from infer_engines.errors import EngineError, UnsupportedError, WeightSyncError
from infer_engines.patching import patches
from infer_engines.protocol import Capability
from infer_engines.weights.checkpoints import read_tensors
from infer_engines.weights.names import abridged
from infer_engines.weights.transfer.grouping import Tensors

_LAYER = re.compile(r"\.layers\.\d+\.")


def driver_class() -> type[TurbomindDriver]:
    if RELEASES.is_in(support.TURBOMIND_STAGES):
        return _StagingDriver
    return _ConvertingDriver if RELEASES.is_in(support.TURBOMIND_TAKES_DEVICES) else _InPlaceDriver


class _StagingDriver(TurbomindDriver):
    """From 0.14. The patch stages an update on the host, and builds a new native model from it."""

    stages_updates = True

    def __init__(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, indices: list[int]) -> None:
        self._conversions = checkpoint.layout.conversions
        experts = {name for name in checkpoint.layout.specs if ".experts." in name}
        saved = read_tensors(checkpoint.place) if experts and checkpoint.has_weights else ()
        self._saved_fused = experts.intersection(name for name, _ in saved)
        super().__init__(checkpoint, request, config, indices)

    async def begin_update(self) -> None:
        self._engine.abandon_update()

    def write(self, tensors: Tensors) -> None:
        self._engine.load_weights(self._as_loaded(tensors), finished=False)

    def finish_update(self, tensors: Tensors, *, is_partial: bool) -> None:
        # It has been checked against the model, and the checkpoint may have stored its tensors under other names.
        self._engine.load_weights(self._as_loaded(tensors), partial=is_partial, strict=False)

    def abort_update(self) -> None:
        self._engine.abandon_update()

    async def sleep(self, *, discard: bool) -> None:
        try:
            await self._engine.sleep(2 if discard else 1)
        except RuntimeError as error:
            raise EngineError(f"TurboMind cannot sleep: {error}") from error

    def wake_up(self) -> None:
        try:
            self._engine.wakeup()
        except Exception as error:
            raise EngineError(f"TurboMind could not wake up: {type(error).__name__}: {error}") from error

    def _as_loaded(self, tensors: Tensors) -> Tensors:
        """They come one expert at a time. Where the checkpoint has those fused, a partial update must replace that."""
        kept: Tensors = {}
        pieces: dict[str, Tensors] = {}
        for name, tensor in tensors.items():
            target, piece = self._conversions.locate(name) if self._saved_fused else (None, None)
            if piece and target in self._saved_fused:
                pieces.setdefault(target, {})[piece] = tensor
            else:
                kept[name] = tensor
        for target, parts in pieces.items():
            kept |= self._conversions.convert(target, parts)
        return kept


class _ConvertingDriver(TurbomindDriver):
    """0.9 to 0.13. The converter writes each layer into a native model that has not been packed yet."""

    _has_discarded = False  # it discarded its weights, and no update has been completed since
    _wakes_after_update = False

    def check_update(self, names: Collection[str]) -> None:
        sent = {self._specs[name].owner for name in names}
        if missing := sorted({spec.owner for spec in self._specs.values()} - sent):
            raise WeightSyncError(
                f"before lmdeploy 0.14 TurboMind reloads the whole model, so partial=True cannot leave out "
                f"{abridged(missing)}"
            )

    def group_of(self, name: str) -> str:
        """Its converter takes a whole decoder layer at a time, and the rest together."""
        layer = _LAYER.search(name)
        return layer[0] if layer else ""

    async def begin_update(self) -> None:
        self._engine.abandon_update()
        self.empty_caches()
        if self._asleep and not self._has_discarded:  # offloaded weights are packed, and cannot be written
            await self.sleep(discard=True)
        self._wake({"weights"})

    def finish_update(self, tensors: Tensors, *, is_partial: bool) -> None:
        self.empty_caches()  # of the layers that were converted, since the KV cache is sized next
        super().finish_update(tensors, is_partial=is_partial)
        self._has_discarded = False
        if self._wakes_after_update:
            self.empty_caches()
            self.wake_up()

    async def sleep(self, *, discard: bool) -> None:
        self._wakes_after_update = False
        has_no_engine = not self._engine._engine_created  # after an update that failed  # noqa: SLF001
        if has_no_engine or self._has_discarded or ("weights" in self._asleep and not discard):
            return
        self.wake_up()  # the native sleep assumes a running engine
        if inspect.isawaitable(asleep := self._engine.sleep(2 if discard else 1)):
            await asleep
        self._asleep, self._has_discarded = {"weights", "kv_cache"}, discard

    def wake_up(self) -> None:
        self._wakes_after_update = self._has_discarded  # its engine must be built on weights that are packed
        if not self._has_discarded:
            self._wake({"weights", "kv_cache"})

    def _start(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, indices: list[int]) -> Any:
        engine = super()._start(checkpoint, request, config, indices)
        if Capability.WEIGHT_UPDATE not in self.lacking:
            # Each update builds the native model anew, and by then a trainer may have removed its old checkpoint.
            engine.built_from["model_path"] = checkpoint.save_without_weights()
        return engine


class _InPlaceDriver(_ConvertingDriver):
    """Before 0.9. The native model is never packed, so the converter can write into it again."""

    async def begin_update(self) -> None:
        self._engine.abandon_update()

    def write(self, tensors: Tensors) -> None:
        self._engine.load_weights(tensors, finished=False)

    def finish_update(self, tensors: Tensors, *, is_partial: bool) -> None:
        self._engine.load_weights(tensors)

    def _start(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, indices: list[int]) -> Any:
        if not checkpoint.has_weights:
            save_file({}, Path(checkpoint.place, "model.safetensors"))
        reloadable = Capability.WEIGHT_UPDATE not in self.lacking
        try:
            return from_pretrained(checkpoint, request, config, devices=indices, reloadable=reloadable)
        except patches.turbomind_devices.DevicesError as error:
            raise UnsupportedError(f"the lmdeploy backend cannot use these devices: {error}") from error

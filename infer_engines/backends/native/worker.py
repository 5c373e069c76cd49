"""All that the native backend keeps on the device, and how it follows weight updates and sleep."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch

from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.cpu.linears import unpacked
from infer_engines.backends.native.executor import ModelExecutor
from infer_engines.backends.native.graphs.runner import StepLimits
from infer_engines.backends.native.routing import RoutingRecorder
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.backends.native.startup.memory import CacheBudget, weight_bytes
from infer_engines.backends.native.stream import EngineStream
from infer_engines.errors import EngineError
from infer_engines.lora import Adapter, Weight
from infer_engines.models.local import LocalModel


class DraftWeights(Protocol):
    """What the worker takes of a draft model, which comes back to the device by itself when it is needed."""

    @property
    def absent_bytes(self) -> int:
        """Those that it has yet to take on the device."""

    def refresh(self, adapter: Adapter | None) -> None: ...
    def capture_graphs(self) -> None: ...
    def sleep(self) -> None: ...
    def close(self) -> None: ...


class ModelWorker(ModelExecutor):
    """Holds the model, its packed weights, the KV cache and the graphs."""

    def __init__(
        self,
        model: LocalModel,
        cache: KVCache,
        budget: CacheBudget,
        kernels: KernelSelection,
        limits: StepLimits,
        routing: RoutingRecorder | None,
        draft: DraftWeights | None,
    ) -> None:
        super().__init__(model, cache, kernels, limits, routing.use_in_ if routing else None)
        self.budget = budget
        self.stream = EngineStream(model)
        self._linears = kernels.linears
        self._draft = draft
        cache.allocate()
        self._pack_weights()

    def refresh(self, adapter: Adapter | None) -> None:
        super().refresh(adapter)
        if self._draft:
            self._draft.refresh(adapter)
        if adapter is None and self._linears:
            if self._linears.drop():  # before the new ones are made
                self.release_weights()
            self._pack_weights()

    def capture_graphs(self) -> None:
        super().capture_graphs()
        if self._draft and self._captures_ahead and self._awake:
            self._draft.capture_graphs()

    def sleep(self, *, discard: bool) -> None:
        self._free_cache()
        self.refresh(None)
        if self._draft:
            self._draft.sleep()
        if not self._model.shared:
            self.release_weights()
        self._model.offload(discard=discard)

    def wake_up(self) -> None:
        """If there is no room, it raises and leaves the weights where they were."""
        is_offloaded = not self._model.is_on_device
        weights = (weight_bytes(self._model) if is_offloaded else 0) + (self._draft.absent_bytes if self._draft else 0)
        blocks = self.budget.blocks_at_wake_up(weights + self.stream.unreachable_bytes())
        try:
            self._model.restore()
            if self.budget.fills_device:
                devices.empty_cache(self._model.device)  # or the memory that is left over would be torch's alone
            self.cache.allocate_up_to(blocks, blocks if self.budget.fixed_bytes else self.budget.context_blocks)
        except torch.OutOfMemoryError as error:
            if is_offloaded:
                self._model.offload(discard=False)
            raise EngineError(
                f"the engine stays asleep, because {self._model.device} is out of memory: free some and call wake_up() "
                "again, or load the engine with a lower max_model_len or kv_cache_bytes"
            ) from error
        self._pack_weights()

    def shrink_cache(self) -> None:
        """To the size that leaves a trainer its room. What the cache held is lost."""
        self._free_cache()
        devices.empty_cache(self._model.device)
        self.cache.allocate_up_to(min(max(self.budget.blocks_beside_trainer(), 1), self.cache.num_blocks), 1)

    def close(self) -> None:
        self.cache.free()
        self.refresh(None)
        self.release_weights()
        if self._draft:
            self._draft.close()
        self._model.close()

    def read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        with self.stream.joined():
            if adapter is not None and (slot := self._slots.get(adapter)):
                adapter = slot.copy_of(adapter)
            view = self._views.get(adapter)
        for weight in self._views.read_back(adapter):
            packed = unpacked(view, weight.name)
            yield weight if packed is None else replace(weight, tensor=packed)

    def _free_cache(self) -> None:
        self.cache.free()
        if self.cache.states is not None:  # the graphs read its pool
            self.release_weights()

    def _pack_weights(self) -> None:
        if self._linears and self._awake:
            self._linears.pack()

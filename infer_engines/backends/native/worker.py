"""All that the native backend keeps on the device, and how it follows weight updates and sleep."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.adapter_slots import AdapterSlots
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.cpu.linears import unpacked
from infer_engines.backends.native.graphs.runner import GraphRunner, StepLimits
from infer_engines.backends.native.routing import RoutingRecorder
from infer_engines.backends.native.runner import Runner, inference_on
from infer_engines.backends.native.scheduler import Span, Step
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.backends.native.startup.memory import CacheBudget, weight_bytes
from infer_engines.backends.native.stream import EngineStream
from infer_engines.errors import EngineError
from infer_engines.lora import Adapter, Weight
from infer_engines.models.local import LocalModel
from infer_engines.models.views import Views


class ModelWorker:
    """Holds the model, its packed weights, the KV cache and the graphs."""

    def __init__(
        self,
        model: LocalModel,
        cache: KVCache,
        budget: CacheBudget,
        kernels: KernelSelection,
        routing: RoutingRecorder | None,
    ) -> None:
        self.cache = cache
        self.budget = budget
        self.stream = EngineStream(model)
        self.forward_passes = self.graph_replays = 0
        limits = StepLimits(budget.max_num_seqs, budget.max_batch_tokens, budget.max_model_len)
        new_runner = partial(kernels.runner, cache, limits)
        self.runner = new_runner()
        self._eager = Runner(cache, kernels.attention)
        self._slots = AdapterSlots(new_runner, budget.max_num_seqs)
        self._model = model
        self._views = Views(
            model, (lambda view: routing.use_in_(kernels.prepare_(view))) if routing else kernels.prepare_
        )
        self._linears = kernels.linears
        cache.allocate()
        self._pack_weights()

    def execute(self, adapter: Adapter | None, spans: list[Span], step: Step) -> Tensor:
        """The logits of one forward pass over some of a step's spans. The first pass also copies the step's blocks."""
        assert self.cache.is_allocated, "a kernel would write to the freed cache"
        self.cache.copy_blocks(step)
        if adapter is not None:
            self._slots.note_pass(adapter, may_assign=self._has_graphs and not self._captures_ahead)
        view, runner = self._view_and_runner(adapter)
        self.forward_passes += 1
        if any((images := span.sequence.images) and span.start < images.end for span in spans):
            return runner.run_with_images(view, spans, step.drawn)
        replays, logits = runner.replays, runner.run(view, spans, step.drawn)
        self.graph_replays += runner.replays - replays
        return logits

    def refresh(self, adapter: Adapter | None) -> None:
        self._views.drop(adapter)
        if adapter is None:  # an update that ends the sharing changes the stream
            for runner in (self.runner, self._eager, *(slot.runner for _, slot in self._slots)):
                runner.drop_block_tables()
        if adapter is not None and self._has_graphs:
            self._slots.assign(adapter)
            self.capture_graphs()
        elif adapter is None and self._linears:
            if self._linears.drop():  # before the new ones are made
                self._release_weights()
            self._pack_weights()

    def capture_graphs(self) -> None:
        """Captures those that are lacking while the caller waits."""
        if self._captures_ahead and self._awake:
            with inference_on(self._model.device):
                for adapter in (None, *(adapter for adapter, _ in self._slots)):
                    view, runner = self._view_and_runner(adapter)
                    if isinstance(runner, GraphRunner):
                        runner.capture_all(view)

    def sleep(self, *, discard: bool) -> None:
        self._free_cache()
        self.refresh(None)
        if not self._model.shared:
            self._release_weights()
        self._model.offload(discard=discard)

    def wake_up(self) -> None:
        """If there is no room, it raises and leaves the weights where they were."""
        is_offloaded = not self._model.is_on_device
        weights = weight_bytes(self._model) if is_offloaded else 0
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
        self._release_weights()
        self._model.close()

    def read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        with self.stream.joined():
            if adapter is not None and (slot := self._slots.get(adapter)):
                adapter = slot.copy_of(adapter)
            view = self._views.get(adapter)
        for weight in self._views.read_back(adapter):
            packed = unpacked(view, weight.name)
            yield weight if packed is None else replace(weight, tensor=packed)

    @property
    def _awake(self) -> bool:
        return self.cache.is_allocated and self._model.is_on_device

    @property
    def _has_graphs(self) -> bool:
        return isinstance(self.runner, GraphRunner)

    @property
    def _captures_ahead(self) -> bool:
        """No thread may synchronise a CUDA device during a capture. A trainer that shares its tensors waits anyway."""
        return self._has_graphs and devices.is_cuda(self._model.device) and not self._model.shared

    def _view_and_runner(self, adapter: Adapter | None) -> tuple[Any, Runner]:
        if adapter is None:
            return self._views.get(None), self.runner
        if slot := self._slots.get(adapter):
            return self._views.get(slot.copy_of(adapter)), slot.runner
        return self._views.get(adapter), self._eager

    def _free_cache(self) -> None:
        self.cache.free()
        if self.cache.states is not None:  # the graphs read its pool
            self._release_weights()

    def _release_weights(self) -> None:
        self.runner.release_weights()
        for _, slot in self._slots:
            slot.free()

    def _pack_weights(self) -> None:
        if self._linears and self._awake:
            self._linears.pack()

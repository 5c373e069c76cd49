"""Runs one model's forward passes, each on the view and the graphs of its adapter."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.adapter_slots import AdapterSlots
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.graphs.runner import GraphRunner, StepLimits
from infer_engines.backends.native.runner import Runner, inference_on
from infer_engines.backends.native.scheduler import Span, Step
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.lora import Adapter
from infer_engines.models.local import LocalModel
from infer_engines.models.views import Views


class ModelExecutor:
    def __init__(
        self,
        model: LocalModel,
        cache: KVCache,
        kernels: KernelSelection,
        limits: StepLimits,
        add_hooks_: Callable[[Any], object] | None = None,
    ) -> None:
        self.cache = cache
        self.forward_passes = self.graph_replays = 0
        self.runner = kernels.runner(cache, limits)
        self._eager = Runner(cache, kernels.attention)
        self._slots = AdapterSlots(lambda: kernels.runner(cache, limits), limits.max_num_seqs)
        self._model = model
        self._views = Views(
            model, (lambda view: add_hooks_(kernels.prepare_(view))) if add_hooks_ else kernels.prepare_
        )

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
        elif self._has_graphs:
            self._slots.assign(adapter)

    def capture_graphs(self) -> None:
        """Captures those that are lacking while the caller waits."""
        if self._captures_ahead and self._awake:
            with inference_on(self._model.device):
                for adapter in (None, *(adapter for adapter, _ in self._slots)):
                    view, runner = self._view_and_runner(adapter)
                    if isinstance(runner, GraphRunner):
                        runner.capture_all(view)

    def release_weights(self) -> None:
        """Lets go of the graphs and the adapters' copies."""
        self.runner.release_weights()
        for _, slot in self._slots:
            slot.free()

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

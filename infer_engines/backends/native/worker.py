"""All that the native backend keeps on the device, and how it follows weight updates and sleep."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.cpu.linears import unpacked
from infer_engines.backends.native.graphs.runner import GraphRunner
from infer_engines.backends.native.runner import inference_on
from infer_engines.backends.native.scheduler import Span
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.lora import Adapter, Weight
from infer_engines.models.local import LocalModel
from infer_engines.models.views import Views


class ModelWorker:
    """Holds the model, its packed weights, the KV cache and the graphs. It starts asleep."""

    def __init__(
        self, model: LocalModel, cache: KVCache, kernels: KernelSelection, max_num_seqs: int, max_model_len: int
    ) -> None:
        self.cache = cache
        self.runner = kernels.runner(cache, max_num_seqs, max_model_len)
        self._model = model
        self._views = Views(model, kernels.prepare_)
        self._linears = kernels.linears

    def execute(self, adapter: Adapter | None, spans: list[Span], copies: list[tuple[int, int]]) -> Tensor:
        """The logits of one forward pass. It first copies the blocks in `copies`, and empties that list."""
        assert self.cache.layers, "a kernel would write to the freed cache"
        if copies:
            self.cache.copy_blocks(copies)
            copies.clear()
        view = self._views.get(adapter)
        if any((images := span.sequence.images) and span.start < images.end for span in spans):
            return self.runner.run_with_images(view, spans)
        return self.runner.run(view, spans, is_adapted=adapter is not None)

    def refresh(self, adapter: Adapter | None) -> None:
        self._views.drop(adapter)
        if adapter is None and self._linears:
            if self._linears.drop():  # before the new ones are made
                self.runner.release_weights()
            self._pack_weights()

    def capture_graphs(self) -> None:
        """Captures them while the caller waits, as no thread may synchronise a CUDA device during a capture.

        No sequence may be running. A trainer that shares its tensors waits for each request anyway.
        """
        model = self._model
        if isinstance(self.runner, GraphRunner) and devices.is_cuda(model.device) and not model.shared and self._awake:
            with inference_on(model.device):
                self.runner.capture_all(self._views.get(None))

    def sleep(self, *, discard: bool) -> None:
        self.cache.free()
        self.refresh(None)
        if not self._model.shared:
            self.runner.release_weights()
        self._model.offload(discard=discard)

    def wake_up(self) -> None:
        self._model.restore()
        self.cache.allocate()
        self._pack_weights()

    def close(self) -> None:
        self.cache.free()
        self.refresh(None)
        self.runner.release_weights()
        self._model.close()

    def read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        view = self._views.get(adapter)
        for weight in self._views.read_back(adapter):
            packed = unpacked(view, weight.name)
            yield weight if packed is None else replace(weight, tensor=packed)

    @property
    def _awake(self) -> bool:
        return bool(self.cache.layers) and self._model.is_on_device

    def _pack_weights(self) -> None:
        if self._linears and self._awake:
            self._linears.pack()

"""The modules that a backend runs: one for the engine's weights, and one over the same tensors for each adapter."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn import functional

from infer_engines.lora import Adapter, AdapterWeights, Lora, Weight
from infer_engines.models.local import LocalModel
from infer_engines.weights.reading import read_weights
from infer_engines.weights.sharding import Ranks
from infer_engines.weights.trees import install_


class Views:
    """Each is made at its first use. `prepare_` gives it the backend's own settings."""

    def __init__(self, model: LocalModel, prepare_: Callable[[Any], object]) -> None:
        self._model = model
        self._prepare_ = prepare_
        self._plain: Any = None
        self._adapted: WeakKeyDictionary[Adapter, Any] = WeakKeyDictionary()

    def get(self, adapter: Adapter | None) -> Any:
        view = self._plain if adapter is None else self._adapted.get(adapter)
        if view is None:
            view = self._model.view(base_only=adapter is not None)
            if adapter is not None:
                _attach_(view, adapter.weights)
            self._prepare_(view)
            if adapter is None:
                self._plain = view
            else:
                self._adapted[adapter] = view
        return view

    def drop(self, adapter: Adapter | None = None) -> None:
        """One adapter's view, or all of them."""
        if adapter is None:
            self._plain = None
            self._adapted.clear()
        else:
            self._adapted.pop(adapter, None)

    def read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        view = self.get(adapter)
        for weight in read_weights(view, Ranks()):
            if adapter is None:
                yield weight.merged()  # a shared PEFT model has its own LoRA layers
            else:
                path, _, leaf = weight.name.rpartition(".")
                hooks = view.get_submodule(path)._forward_hooks.values() if leaf == "weight" else ()
                yield replace(weight, loras=tuple(hook.lora for hook in hooks if isinstance(hook, _AddLora)))


def _attach_(view: Any, adapter: AdapterWeights) -> None:
    device = view.device
    for name, tensor in adapter.replaced.items():
        install_(view, name, tensor.to(device))
    for name, loras in adapter.loras.items():
        layer = view.get_submodule(name.removesuffix(".weight"))
        for lora in reversed(loras):  # each goes first, ahead of the trainer's own hooks
            layer.register_forward_hook(_AddLora(lora.map(lambda tensor: tensor.to(device)), layer), prepend=True)


class _AddLora:
    """Works on a layer's output in the adapter's precision, as PEFT does, so no update is too small to count."""

    def __init__(self, lora: Lora, layer: Any) -> None:
        self.lora = lora
        self._output_scale = lora.output_scale(layer.weight.detach())

    def __call__(self, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        lora = self.lora
        if isinstance(layer, nn.Embedding):
            low_rank = functional.embedding(inputs[0], lora.down.T) * getattr(layer, "embed_scale", 1)
        else:
            low_rank = functional.linear(inputs[0].to(lora.down.dtype), lora.down)
        adapted = output.add(functional.linear(low_rank, lora.up), alpha=lora.scale)
        if self._output_scale is not None:
            bias = 0 if getattr(layer, "bias", None) is None else layer.bias
            adapted = (adapted - bias) * self._output_scale + bias
        return adapted.to(output.dtype)

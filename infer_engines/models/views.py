"""The modules that a backend runs: one for the engine's weights, and one over the same tensors for each adapter."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from infer_engines.lora import Adapter, AdapterWeights, Weight
from infer_engines.models.local import LocalModel
from infer_engines.models.lora_forward import add_loras_, lora_forward_of
from infer_engines.weights.reading import read_weights
from infer_engines.weights.sharding import Ranks
from infer_engines.weights.trees import install_

_MOST_ADAPTED = 32  # views. On an accelerator each has a copy of its adapter


class Views:
    """Each is made at its first use. `prepare_` gives it the backend's own settings."""

    def __init__(self, model: LocalModel, prepare_: Callable[[Any], object]) -> None:
        self._model = model
        self._prepare_ = prepare_
        self._plain: Any = None
        self._adapted: WeakKeyDictionary[Adapter, Any] = WeakKeyDictionary()

    def get(self, adapter: Adapter | None) -> Any:
        view = self._plain if adapter is None else self._adapted.pop(adapter, None)
        if view is None:
            view = self._model.view(base_only=adapter is not None)
            if adapter is not None:
                _attach_(view, adapter.weights)
            self._prepare_(view)
        if adapter is None:
            self._plain = view
        else:
            self._adapted[adapter] = view  # in the order of their last use
            if len(self._adapted) > _MOST_ADAPTED:
                self.drop(next(iter(self._adapted)))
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
            path, _, leaf = weight.name.rpartition(".")
            if leaf == "weight" and (forward := lora_forward_of(view.get_submodule(path))):
                weight = replace(weight, loras=(*forward.loras, *weight.loras))
            yield weight.merged() if adapter is None else weight  # a shared PEFT model has LoRAs of its own


def _attach_(view: Any, adapter: AdapterWeights) -> None:
    device = view.device
    for name, tensor in adapter.replaced.items():
        install_(view, name, tensor.to(device))
    for name, loras in adapter.loras.items():
        layer = view.get_submodule(name.removesuffix(".weight"))
        add_loras_(layer, [lora.map(lambda tensor: tensor.to(device)) for lora in loras])

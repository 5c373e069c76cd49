"""The modules that a backend runs: one for the engine's weights, and one over the same tensors for each adapter."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from infer_engines.lora import Adapter, AdapterWeights, Lora, Weight, split_row, with_rows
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
            if forward := lora_forward_of(view.get_submodule(path)):
                own = [lora for lora in forward.loras if leaf == ("bias" if lora.is_bias else "weight")]
                weight = replace(weight, loras=(*own, *weight.loras))
            yield weight.merged() if adapter is None else weight  # a shared PEFT model has LoRAs of its own


def _attach_(view: Any, adapter: AdapterWeights) -> None:
    device = view.device
    for name, tensor in adapter.replaced.items():
        if split_row(name)[1] is None:
            install_(view, name, tensor.to(device))
    _replace_rows_(view, adapter.rows)
    layers: defaultdict[str, list[Lora]] = defaultdict(list)
    for name, loras in adapter.loras.items():
        layers[name.rpartition(".")[0]] += [lora.map(lambda tensor: tensor.to(device)) for lora in loras]
    for path, of_layer in layers.items():
        add_loras_(view.get_submodule(path), of_layer)


def _replace_rows_(view: Any, rows: dict[str, dict[int, Tensor]]) -> None:
    """In a copy of each matrix. An embedding and a head that are tied, and get the same rows, share theirs."""
    copies: dict[Tensor, Tensor] = {}
    for name, own in rows.items():
        base = view.get_parameter(name)
        copy = with_rows(base, own)
        is_tied = base in copies and torch.equal(copies[base], copy)
        copies[base] = install_(view, name, copies[base] if is_tied else copy)

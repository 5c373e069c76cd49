"""Finds a trainer's tensors inside vLLM's fused ones. Runs in the worker."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from infer_engines.backends.vllm.worker import model_of, parts_of, without_lora
from infer_engines.lora import Lora, Weight
from infer_engines.weights.fingerprints import fingerprint

Shapes = Mapping[str, tuple[int, ...]]


def readable(worker: Any, shapes: Shapes) -> set[str]:
    return set(_views(worker, shapes))


def read(worker: Any, shapes: Shapes, names: Iterable[str]) -> dict[str, Tensor]:
    views = _views(worker, shapes)
    return {name: views[name].to("cpu", copy=True) for name in names}


def fingerprints(
    worker: Any, shapes: Shapes, dtypes: Mapping[str, torch.dtype], loras: Mapping[str, tuple[Lora, ...]]
) -> dict[str, int]:
    views = _views(worker, shapes)
    return {name: fingerprint(Weight(name, views[name], loras.get(name, ())), dtype) for name, dtype in dtypes.items()}


def _views(worker: Any, shapes: Shapes) -> dict[str, Tensor]:
    """Leaves out what is repacked, or split between workers."""
    model = model_of(worker)
    views: dict[str, Tensor] = {}
    with without_lora(model):
        for name, tensor in model.named_parameters(remove_duplicate=False):
            path, _, leaf = name.rpartition(".")
            kinds = {kind.__name__ for kind in type(model.get_submodule(path)).__mro__}
            parts = [f"{part}.{leaf}" for part in parts_of(model, path)]
            # Loading may reorder the heads of a layer that a checkpoint has fused already.
            if not shapes.keys() >= set(parts) or (len(parts) == 1 and "QKVParallelLinear" in kinds):
                continue
            rows = [shapes[part][0] for part in parts]
            if "VocabParallelEmbedding" in kinds:
                tensor = tensor[: sum(rows)]  # it is padded
            if tensor.shape == (sum(rows), *shapes[parts[0]][1:]):
                views.update(zip(parts, tensor.detach().split(rows), strict=True))
    return views

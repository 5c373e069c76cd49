"""A base model in the shape that an adapter was trained on: with another vocabulary, or with layers repeated."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.weights.text_only import text_name

# What PEFT saves of an embedding or a head, and the dimension that runs over the vocabulary.
_VOCABULARY_DIMS = {
    **dict.fromkeys(("weight", "base_layer.weight", "token_adapter.base_layer.weight", "lora_B.weight"), 0),
    "lora_embedding_A": 1,
}
_LAYER = re.compile(r"\b(?:layers|h)\.(\d+)\.")


class OtherShapeError(WeightSyncError):
    """An adapter's model does not have the shape of the engine's, so it needs an engine of its own."""


def vocab_size_of(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def vocabulary_layers(model: Any) -> dict[str, Any]:
    """The embedding and the head, by path."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {path: layer for path, layer in model.named_modules(remove_duplicate=False) if layer in ends}


def saved_vocab_size(saved: Mapping[str, Tensor], model: Any) -> int | None:
    """That of an adapter's model, if one of its tensors shows it."""
    tensors = {text_name(name): tensor for name, tensor in saved.items()}
    for path, layer in vocabulary_layers(model).items():
        for part, dim in _VOCABULARY_DIMS.items():
            if (tensor := tensors.get(text_name(f"base_model.model.{path}.{part}"))) is not None:
                return vocab_size_of(model) + tensor.shape[dim] - len(layer.weight)  # a head may have fewer rows
    return None


def resized(tensor: Tensor, rows: int) -> Tensor:
    """New rows are the mean of the old ones. transformers draws them closely around it."""
    if rows <= len(tensor):
        return tensor[:rows]
    mean = tensor.mean(0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.expand(rows - len(tensor), *tensor.shape[1:])])


def resize_vocabulary_(model: Any, size: int) -> None:
    if (old := vocab_size_of(model)) == size:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in vocabulary_layers(model).values():
        for parameter in layer.parameters():
            parameter.data = resized(parameter.data[:old], size)


def repeat_layers_(config: Any, order: list[int]) -> None:
    """For a model that is built from its config, where PEFT would copy the layers of a loaded one."""
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[layer] for layer in order]
        for new, old in zip(config.layer_types, kinds, strict=False):
            if new != old:  # PEFT leaves `layer_types` alone, so such a layer takes the mask of its new place
                raise UnsupportedError(
                    f"layer_replication puts a {new} layer in the place of a {old} layer: use the native backend"
                )
    config.num_hidden_layers = len(order)


def with_layers_repeated(tensors: Iterable[tuple[str, Tensor]], order: list[int]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        if not order or (match := _LAYER.search(name)) is None:
            yield name, tensor
            continue
        for position, layer in enumerate(order):
            if layer == int(match[1]):
                yield f"{name[: match.start(1)]}{position}{name[match.end(1) :]}", tensor


def is_in_moved_layer(name: str, order: list[int]) -> bool:
    match = _LAYER.search(name)
    return match is not None and (position := int(match[1])) < len(order) and order[position] != position

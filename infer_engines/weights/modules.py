"""Sees a trainer's module through its wrappers, without changing it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from infer_engines.weights import peft_layers

# The child in which torch.compile, activation checkpointing and FSDP1 keep the module that they wrap.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL_WRAPPERS = ("DataParallel", "DistributedDataParallel", "DeepSpeedEngine")
_PLAIN_PACKAGES = ("torch.nn.modules.", "transformers.")

Visitor = Callable[[str, nn.Module, nn.Module], contextlib.AbstractContextManager[object]]


class Layer(NamedTuple):
    """A module of the plain model, and what PEFT has put around it."""

    plain: nn.Module
    lora_layers: tuple[Any, ...] = ()  # and the layers of trainable tokens
    is_trained_copy: bool = False


class Slot(NamedTuple):
    """One stored tensor under the name that it has in the plain model."""

    name: str
    tensor: Tensor
    lora_layers: tuple[Any, ...]
    is_trained_copy: bool


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any number of parallel, compile, checkpointing and PEFT wrappers. LoRA layers stay in it."""
    if any(kind.__name__ in _PARALLEL_WRAPPERS for kind in type(module).__mro__):
        return unwrap(module.get_submodule("module"))
    for name in WRAPPER_NAMES:
        if (inner := module._modules.get(name)) is not None:
            return unwrap(inner)
    wrapper: Any = module
    return unwrap(wrapper.get_base_model()) if peft_layers.is_peft_model(module) else module


def peel(module: nn.Module, *, trained_copies: bool = True) -> Layer:
    if type(module).__module__.startswith(_PLAIN_PACKAGES):
        return Layer(module)
    layer: Any = unwrap(module)
    if peft_layers.is_token_wrapper(layer):
        layer = unwrap(layer.token_adapter)
    if peft_layers.is_lora_layer(layer) or peft_layers.is_token_layer(layer):
        inner = peel(layer.base_layer, trained_copies=trained_copies)
        return inner._replace(lora_layers=(*inner.lora_layers, layer))
    if peft_layers.has_trained_copy(layer):
        if trained_copies and (trained := peft_layers.trained_copy(layer)) is not None:
            return peel(trained)._replace(is_trained_copy=True)
        return peel(layer.original_module, trained_copies=trained_copies)
    return Layer(layer)


def base_layer(module: nn.Module) -> nn.Module:
    return peel(module, trained_copies=False).plain


def slots(module: nn.Module, *, trained_copies: bool = True, visit: Visitor | None = None) -> Iterator[Slot]:
    """What a plain model's `state_dict` would hold. `visit(path, wrapped, plain)` is open while a module is read."""

    def walk(wrapped: nn.Module, prefix: str, in_copy: bool) -> Iterator[Slot]:
        plain, lora_layers, is_copy = peel(wrapped, trained_copies=trained_copies)
        with visit(prefix, wrapped, plain) if visit else contextlib.nullcontext():
            for name, tensor in [*plain._parameters.items(), *plain._buffers.items()]:
                if tensor is not None and name not in plain._non_persistent_buffers_set:
                    layers = tuple(layer for layer in lora_layers if peft_layers.adapts(layer, name))
                    yield Slot(prefix + name, tensor, layers, in_copy or is_copy)
            for name, child in plain._modules.items():
                if child is not None:
                    yield from walk(child, f"{prefix}{name}.", in_copy or is_copy)

    return walk(module, "", in_copy=False)


def has_peft_layers(module: nn.Module) -> bool:
    return any(map(peft_layers.is_peft_layer, module.modules()))


def main_dtype(model: Any) -> torch.dtype:
    """That of most of the layers. transformers' `dtype` is the embedding's, which a trainer may keep in float32."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (None if end is None else getattr(peel(end).plain, "weight", None) for end in ends)
    sizes: Counter[torch.dtype] = Counter()
    for _, tensor, *_ in slots(model):
        if tensor.is_floating_point() and tensor is not embedding and tensor is not head:
            sizes[tensor.dtype] += getattr(tensor, "ds_numel", tensor.numel())
    return max(sizes, key=sizes.__getitem__) if sizes else cast(torch.dtype, model.dtype)

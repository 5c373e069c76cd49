"""Finds the modules that keep more than keys and values, by watching what they do with transformers' own cache."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, cache_utils

Place = tuple[str, Any]  # of a tensor in a cache layer: an attribute, and its key there if that is a dict

_BATCH, _TOKENS = 3, 5
# Their answers depend on a sequence's length, so a module that calls them cannot run several at once.
_BY_LENGTH = {"update", "update_compressed_states", "get_seq_length", "get_query_offset", "get_mask_sizes"}


@dataclass(eq=False)
class Mixer:
    """A module that mixes the tokens of a sequence through the cache."""

    path: str
    argument: int | str  # where it takes the cache
    calls: set[str] = field(default_factory=set)  # the cache's methods
    tensors: dict[tuple[int, Place], Tensor] = field(default_factory=dict)  # those that it made, by layer and place
    is_sparse: bool = False  # it may attend to the tokens that another layer chose, and keep nothing for that
    by_token: bool = False  # it prefills as it decodes, one token at a time

    @property
    def is_paged(self) -> bool:
        return self.calls == {"update"} and not self.is_sparse

    @property
    def is_recurrent(self) -> bool:
        """Its state has a fixed size."""
        return not self.calls & _BY_LENGTH

    @property
    def layers(self) -> set[int]:
        return {layer for layer, _ in self.tensors}

    @property
    def bytes_each(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values()) // _BATCH


@dataclass(frozen=True)
class StateLayout:
    recurrent: list[Mixer]  # they run batched, on rows of a pool
    unpaged: list[Mixer]  # they run for each sequence alone, on a cache of its own
    paged_layers: set[int]
    empty: Any  # transformers' cache before any token
    filled: Any  # and after some
    config: Any  # of the decoder, with the attention that it was loaded with
    dtype: torch.dtype

    @property
    def bytes_per_sequence(self) -> int:
        return sum(mixer.bytes_each for mixer in self.recurrent)

    @property
    def bytes_per_token(self) -> int:
        return sum(mixer.bytes_each for mixer in self.unpaged) // _TOKENS

    def new_cache(self) -> Any:
        """For a sequence's unpaged layers. A mask is sized by the first layer of its kind, so none may stay empty."""
        cache = copy.deepcopy(self.empty)
        used = [cache.layers[index] for mixer in self.unpaged for index in mixer.layers]
        for index in self.paged_layers:
            own = cache.layers[index]
            cache.layers[index] = next((layer for layer in used if layer.is_sliding == own.is_sliding), own)
        return cache


def find_layout(view: Any, dtype: torch.dtype) -> StateLayout | None:
    """None if keys and values are all that the model keeps. `view` is left with hooks."""
    if not hasattr(cache_utils, "LinearAttentionLayer"):  # each hybrid still has a cache class of its own
        return None
    watch = _Watch()
    for path, module in view.named_modules():
        if not isinstance(module, PreTrainedModel):
            module.register_forward_pre_hook(partial(watch.enter, path), with_kwargs=True)
            module.register_forward_hook(watch.leave)
    input_ids = torch.arange(_BATCH * _TOKENS, device=view.device).view(_BATCH, _TOKENS)
    view(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=True)
    mixers = watch.outermost()
    layer_types = getattr(view.config.get_text_config(), "layer_types", None) or ()
    sparse = {index for index, kind in enumerate(layer_types) if kind == "indexed_attention"}
    for mixer in mixers:
        mixer.is_sparse = bool(mixer.layers & sparse)
    if all(mixer.is_paged for mixer in mixers):
        return None
    watch.cache.__class__ = type(watch.empty)
    return StateLayout(
        recurrent=[mixer for mixer in mixers if mixer.is_recurrent],
        unpaged=[mixer for mixer in mixers if not (mixer.is_recurrent or mixer.is_paged)],
        paged_layers={layer for mixer in mixers if mixer.is_paged for layer in mixer.layers},
        empty=watch.empty,
        filled=watch.cache,
        config=view.config.get_text_config(),
        dtype=dtype,
    )


def tensor_at(layer: Any, place: Place) -> Tensor:
    name, key = place
    tensor: Tensor = vars(layer)[name] if key is None else vars(layer)[name][key]
    return tensor


def set_tensor_(layer: Any, place: Place, tensor: Tensor) -> None:
    """Leaves the dicts that a shallow copy shares with its original as they are."""
    name, key = place
    vars(layer)[name] = tensor if key is None else vars(layer)[name] | {key: tensor}


class _Watch:
    def __init__(self) -> None:
        self.cache: Any = None
        self.empty: Any = None
        self._entered: list[tuple[nn.Module, Mixer, set[tuple[int, Place]]]] = []
        self._users: dict[Mixer, None] = {}  # those that call the cache themselves

    def enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for argument, value in arguments:
            if isinstance(value, Cache):
                if self.cache is None:
                    self._start(value)
                self._entered.append((module, Mixer(path, argument), set(dict(self._tensors()))))
                return

    def leave(self, module: nn.Module, inputs: object, output: object) -> None:
        if self._entered and self._entered[-1][0] is module:
            _, mixer, before = self._entered.pop()
            mixer.tensors = {key: tensor for key, tensor in self._tensors() if key not in before}

    def outermost(self) -> list[Mixer]:
        paths = tuple(f"{mixer.path}." for mixer in self._users)
        return [mixer for mixer in self._users if not mixer.path.startswith(paths)]

    def _start(self, cache: Any) -> None:
        self.cache, self.empty, kind = cache, copy.deepcopy(cache), type(cache)

        def get(cache: Any, name: str) -> Any:
            if self._entered and not name.startswith("_") and callable(getattr(kind, name, None)):
                self._users[self._entered[-1][1]] = None
                for _, mixer, _ in self._entered:
                    mixer.calls.add(name)
            return object.__getattribute__(cache, name)

        cache.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get})

    def _tensors(self) -> Iterator[tuple[tuple[int, Place], Tensor]]:
        """Those of the cache that have a row for each sequence."""
        for index, layer in enumerate(getattr(self.cache, "layers", ())):
            for name, held in vars(layer).items():
                for key, value in held.items() if isinstance(held, dict) else [(None, held)]:
                    if isinstance(value, Tensor) and value.shape[:1] == (_BATCH,):
                        yield (index, (name, key)), value

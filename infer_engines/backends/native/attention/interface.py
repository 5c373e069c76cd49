"""The attention function through which transformers' own model classes reach the paged KV cache."""

from collections.abc import Hashable
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import BatchMetadata
from infer_engines.backends.native.attention.rotation import Angles, take_rotation
from infer_engines.backends.native.window import UNLIMITED, Window
from infer_engines.models.processors import has_vision

IMPLEMENTATION = "swiftlite"

Plans = dict[Hashable, Any]  # what a kernel works out at one layer and keeps for the others of that forward pass


class AttentionOptions(NamedTuple):
    window: Window
    scale: float
    softcap: float  # 0 is none
    sinks: Tensor | None  # [heads], in float32: the score of one more key, whose value is zero
    angles: Angles | None = None  # by which to rotate the queries and keys first. Only the CUDA kernel gets any

    @classmethod
    def of(cls, shape: LayerShape, options: dict[str, Any], angles: Angles | None = None) -> "AttentionOptions":
        """From the keyword arguments of transformers' attention functions."""
        heads, dim, window = shape.heads, shape.key_dim, window_of(options)
        if shape.is_windowed and window != shape.window:  # the cache keeps no keys outside it
            raise ValueError("the window of an attention layer has changed since the engine was loaded: load it again")
        if (sinks := options.get("s_aux")) is not None:
            if sinks.shape != (heads,):
                raise ValueError(f"attention with {heads} heads has sinks of shape {tuple(sinks.shape)}")
            sinks = sinks.float().contiguous()  # in each pass, so that a graph follows the parameter
        return cls(window, options.get("scaling") or dim**-0.5, options.get("softcap") or 0.0, sinks, angles)


def window_of(options: dict[str, Any]) -> Window:
    sliding, chunk = options.get("sliding_window") or UNLIMITED, options.get("attention_chunk_size") or UNLIMITED
    return Window(min(sliding, UNLIMITED), min(chunk, UNLIMITED))


class PagedAttention(Protocol):
    """The state of one forward pass, whose tokens are packed into one row. It travels as a keyword argument."""

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """query: [1, heads, tokens, dim]; key, value: [1, kv_heads, tokens, dim] -> [1, tokens, heads, dim]"""


class AttentionKernel(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KVCache,
        layer: int,
        batch: BatchMetadata,
        plans: Plans,
        options: AttentionOptions,
    ) -> Tensor:
        """Stores the keys and values, then attends. Shapes are `PagedAttention`'s."""


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    attention: PagedAttention = options.pop("paged_attention")
    options["attention_mask"], options["attention_chunk_size"] = attention_mask, _chunk_size(module)
    return attention.attend(module, query, key, value, options), None


def _chunk_size(module: Any) -> int | None:
    """transformers tells only its masks of the chunks."""
    size: int | None = getattr(config := getattr(module, "config", None), "attention_chunk_size", None)
    layer_types = size and getattr(config, "layer_types", None)
    return size if not layer_types or layer_types[module.layer_idx] == "chunked_attention" else None


def use_paged_attention_(view: Any) -> Any:
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    config = view.config
    (config.get_text_config() if has_vision(config) else config)._attn_implementation = IMPLEMENTATION  # noqa: SLF001
    return view


class KernelAttention:
    def __init__(self, kernel: AttentionKernel, batch: BatchMetadata, cache: KVCache) -> None:
        self._kernel = kernel
        self._batch = batch
        self._cache = cache
        self._layers = count()
        self._plans: Plans = {}

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        layer = next(self._layers)
        query, key, angles = take_rotation(query, key)
        shape, tokens = self._cache.shapes[layer], self._batch.slots.shape[0]
        # A kernel takes bare addresses, so nothing else would notice a tensor of another shape.
        sizes = (1, shape.heads, tokens, shape.key_dim), (1, shape.kv_heads, tokens, shape.key_dim)
        if (query.shape, key.shape) != sizes or value.shape != (1, shape.kv_heads, tokens, shape.value_dim):
            raise ValueError(f"layer {layer} attends with other shapes than it did at load")
        dtype = shape.dtype
        heads = _dense(query, dtype), _dense(key, dtype), _dense(value, dtype)
        batch, layer_options = self._batch.for_layer(shape), AttentionOptions.of(shape, options, angles)
        output = self._kernel(*heads, self._cache, layer, batch, self._plans, layer_options)
        return output if value.dtype is dtype else output.to(value.dtype)


def _dense(heads: Tensor, dtype: torch.dtype) -> Tensor:
    return heads if heads.dtype is dtype and heads.stride(3) == 1 else heads.to(dtype).contiguous()

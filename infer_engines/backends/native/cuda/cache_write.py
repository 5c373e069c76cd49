"""Writes a step's keys and values to the KV cache, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.attention.interface import AttentionOptions
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.attention.metadata import BatchMetadata


def store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: KVCache,
    layer: int,
    batch: BatchMetadata,
    options: AttentionOptions,
) -> Tensor:
    """The first launch of an `AttentionKernel`. Gives the queries with which to attend."""
    shape = cache.shapes[layer]
    store_kernel[query.shape[2], shape.kv_heads](
        *(key, *key.stride()[1:3], value, *value.stride()[1:3], cache.addresses, layer, batch.slots),
        KV_HEADS=shape.kv_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        KEY_WIDTH=triton.next_power_of_2(shape.key_dim),
        VALUE_WIDTH=triton.next_power_of_2(shape.value_dim),
    )
    return query


@triton.jit(do_not_specialize=["layer"])
def store_kernel(
    key, key_head_stride, key_token_stride, value, value_head_stride, value_token_stride, addresses, layer, slots,
    KV_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cache = tl.multiple_of(tl.load(addresses + layer).to(key.dtype), 16)
    entry = cache + (tl.load(slots + token).to(tl.int64) * KV_HEADS + head) * (KEY_DIM + VALUE_DIM)
    key_at, value_at = tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
    keys = tl.load(key + token * key_token_stride + head * key_head_stride + key_at, key_at < KEY_DIM)
    tl.store(entry + key_at, keys, key_at < KEY_DIM)
    values = tl.load(value + token * value_token_stride + head * value_head_stride + value_at, value_at < VALUE_DIM)
    tl.store(entry + KEY_DIM + value_at, values, value_at < VALUE_DIM)

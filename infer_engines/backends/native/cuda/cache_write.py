"""One Triton launch that writes a step's keys and values to the KV cache, and applies the rotary embedding."""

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
    shape, tokens, angles = cache.shapes[layer], query.shape[2], options.angles
    out = query.new_empty(1, tokens, shape.heads, shape.key_dim).transpose(1, 2) if angles else query
    store_kernel[tokens, shape.kv_heads](
        *(query, *query.stride()[1:3], key, *key.stride()[1:3], value, *value.stride()[1:3], out),
        *(*(angles or (None, None)), cache.addresses, layer, batch.slots),
        KV_HEADS=shape.kv_heads,
        GROUP=shape.heads // shape.kv_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        ROTATED=angles.cos.shape[2] if angles else 0,
        GROUP_WIDTH=triton.next_power_of_2(shape.heads // shape.kv_heads),
        KEY_WIDTH=triton.next_power_of_2(shape.key_dim),
        VALUE_WIDTH=triton.next_power_of_2(shape.value_dim),
        enable_fp_fusion=False,  # a fused multiply-add would skip one of the model's roundings
    )
    return out


@triton.jit(do_not_specialize=["layer"])
def store_kernel(
    query, query_head_stride, query_token_stride, key, key_head_stride, key_token_stride,
    value, value_head_stride, value_token_stride, out, cosines, sines, addresses, layer, slots,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROTATED: tl.constexpr,
    GROUP_WIDTH: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
):  # fmt: skip
    """One program takes one token's key and value of one KV head, and the queries that read it."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cache = tl.multiple_of(tl.load(addresses + layer).to(key.dtype), 16)
    entry = cache + (tl.load(slots + token).to(tl.int64) * KV_HEADS + kv_head) * (KEY_DIM + VALUE_DIM)
    key_at, value_at = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)
    key += token * key_token_stride + kv_head * key_head_stride
    if ROTATED > 0:
        cos = tl.load(cosines + token * ROTATED + key_at, key_at < ROTATED, 1.0).to(tl.float32)
        sin = tl.load(sines + token * ROTATED + key_at, key_at < ROTATED, 0.0).to(tl.float32)
        keys = _rotated(key, key_at, key_at < KEY_DIM, cos, sin, ROTATED)
        member = tl.arange(0, GROUP_WIDTH)[:, None]
        head, is_real = kv_head * GROUP + member, (member < GROUP) & (key_at < KEY_DIM)
        queries = _rotated(
            query + token * query_token_stride + head * query_head_stride, key_at, is_real, cos, sin, ROTATED
        )
        tl.store(out + (token * KV_HEADS * GROUP + head) * KEY_DIM + key_at, queries, is_real)
    else:
        keys = tl.load(key + key_at, key_at < KEY_DIM)
    tl.store(entry + key_at, keys, key_at < KEY_DIM)
    values = tl.load(value + token * value_token_stride + kv_head * value_head_stride + value_at, value_at < VALUE_DIM)
    tl.store(entry + KEY_DIM + value_at, values, value_at < VALUE_DIM)


@triton.jit
def _rotated(heads, at, is_real, cos, sin, ROTATED: tl.constexpr):
    """As `rotate_halves`, which rounds both products and their sum."""
    x = tl.load(heads + at, is_real, 0.0)
    second = tl.load(heads + at + ROTATED // 2, is_real & (at < ROTATED // 2), 0.0).to(tl.float32)
    first = tl.load(heads + at - ROTATED // 2, is_real & (at >= ROTATED // 2) & (at < ROTATED), 0.0).to(tl.float32)
    straight, crossed = (x.to(tl.float32) * cos).to(x.dtype), ((first - second) * sin).to(x.dtype)
    return (straight.to(tl.float32) + crossed.to(tl.float32)).to(x.dtype)

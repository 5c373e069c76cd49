"""Paged attention in Triton. Prefill and decode share one launch, after one that stores the step's keys and values."""

import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.attention.interface import AttentionOptions
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import BatchMetadata
from infer_engines.backends.native.cuda.cache_write import store

_SMALLEST_DOT = 16
_STAGES = 2


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: KVCache,
    layer: int,
    batch: BatchMetadata,
    options: AttentionOptions,
) -> Tensor:
    """An `AttentionKernel`."""
    shape, tokens = cache.shapes[layer], query.shape[2]
    out = query.new_empty(1, tokens, shape.heads, shape.value_dim)
    query = store(query, key, value, cache, layer, batch, options)
    attend_kernel[len(batch.tiles) // 3, shape.kv_heads](
        *(query, *query.stride()[1:3], out, cache.addresses, layer, batch.positions, batch.tiles, batch.tables),
        *(*options.window, float(options.scale), float(options.softcap), options.sinks),
        **_widths(shape),
        **_tiling(shape, batch.tile_tokens),
        CAPS=bool(options.softcap),
        num_stages=_STAGES,
    )
    return out


def _widths(shape: LayerShape) -> dict[str, int]:
    dims = {"KV_HEADS": shape.kv_heads, "KEY_DIM": shape.key_dim, "VALUE_DIM": shape.value_dim}
    return dims | {"KEY_WIDTH": _padded(shape.key_dim), "VALUE_WIDTH": _padded(shape.value_dim)}


def _tiling(shape: LayerShape, tile_tokens: int) -> dict[str, int]:
    """Wide heads take fewer keys at a time, so that those in flight fit in shared memory."""
    group, key_bytes = shape.heads // shape.kv_heads, _padded(shape.key_dim) * shape.dtype.itemsize
    keys = min(max((16 << 10) // key_bytes, _SMALLEST_DOT), 64)
    return {"GROUP": group, "ROWS": _padded(tile_tokens * group), "KEYS": keys, "PAGE": BLOCK_SIZE}


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _SMALLEST_DOT)


@triton.jit(do_not_specialize=["layer", "window", "chunk"])
def attend_kernel(
    query, head_stride, token_stride, out, addresses, layer, positions, tiles, tables,
    window, chunk, scale, softcap, sinks,
    KV_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PAGE: tl.constexpr, CAPS: tl.constexpr,
):  # fmt: skip
    """One program takes all the queries of one tile's tokens that read one KV head."""
    tile, kv_head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    table, first_token, tokens = tables + tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if tokens == 0:  # a graph's padding
        return
    cache = tl.multiple_of(tl.load(addresses + layer).to(query.dtype), 16)
    key_at, value_at = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]

    row = tl.arange(0, ROWS)
    offset = tl.minimum(row // GROUP, tokens - 1)  # spare rows repeat the last token
    token, head = (first_token + offset).to(tl.int64), kv_head * GROUP + row % GROUP
    first_position = tl.load(positions + first_token)
    end = first_position + tokens
    queries = tl.load(query + (token * token_stride + head * head_stride)[:, None] + key_at, key_at < KEY_DIM, 0.0)

    most = tl.full((ROWS,), -1e30, tl.float32)  # finite, because a window can hide all of `KEYS` from a row
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head)
        most = tl.maximum(most, sink)
        mass = tl.exp(sink - most)
    weighted = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    visible = tl.minimum(window, (first_position + offset) % chunk + 1)  # keys, of which a row's own is the last
    for start in range(first_position - tl.minimum(window - 1, first_position % chunk), end, KEYS):
        position = tl.minimum(start + tl.arange(0, KEYS), end - 1)  # a slot that is not written yet may hold NaN
        slot = tl.load(table + position // PAGE).to(tl.int64) * PAGE + position % PAGE
        entry = cache + ((slot * KV_HEADS + kv_head) * (KEY_DIM + VALUE_DIM))[:, None]
        keys = tl.load(entry + key_at, key_at < KEY_DIM, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale  # [ROWS, KEYS]
        if CAPS:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distance = (first_position + offset)[:, None] - (start + tl.arange(0, KEYS))[None, :]
        scores = tl.where((distance >= 0) & (distance < visible[:, None]), scores, float("-inf"))

        new_most = tl.maximum(most, tl.max(scores, 1))
        shrink, weights = tl.exp(most - new_most), tl.exp(scores - new_most[:, None])
        values = tl.load(entry + KEY_DIM + value_at, value_at < VALUE_DIM, 0.0)
        weighted = weighted * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        most, mass = new_most, mass * shrink + tl.sum(weights, 1)

    target = out + ((token * KV_HEADS * GROUP + head) * VALUE_DIM)[:, None] + value_at
    is_real = (row < tokens * GROUP)[:, None] & (value_at < VALUE_DIM)
    tl.store(target, (weighted / mass[:, None]).to(out.dtype.element_ty), is_real)

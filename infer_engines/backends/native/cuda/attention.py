"""Paged attention in Triton. One launch computes the segments of a step's plan, and a second merges their results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.attention.interface import AttentionOptions, Plans
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import BatchMetadata
from infer_engines.backends.native.attention.splits import PARTS_EACH, SPLIT, most_parts
from infer_engines.backends.native.cuda.attention_plan import first_key, make_plan
from infer_engines.backends.native.cuda.cache_write import store

_SMALLEST_DOT = 16
_MERGED_TOGETHER = 16  # parts
# A grid is fixed in a graph. Programs without a segment end at once, and those with several take them in turn.
_MOST_PROGRAMS = 4096
_MOST_PROGRAMS_FOR_A_TILE = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: KVCache,
    layer: int,
    batch: BatchMetadata,
    plans: Plans,
    options: AttentionOptions,
) -> Tensor:
    """An `AttentionKernel`."""
    shape, tokens, tiles = cache.shapes[layer], query.shape[2], len(batch.tiles) // 3
    query = store(query, key, value, cache, layer, batch, options)
    tiling = _tiling(shape, batch.tile_tokens)
    most_tokens = tiling["ROWS"] // tiling["GROUP"]
    if (kind := (shape.is_windowed, options.window, most_tokens)) not in plans:
        plans[kind] = make_plan(batch, options.window, most_tokens)
    plan = plans[kind]

    out = query.new_empty(1, tokens, shape.heads, shape.value_dim)
    parts = query.new_empty(most_parts(tiles), shape.heads, shape.value_dim, dtype=torch.float32)
    log_masses = parts.new_empty(parts.shape[:2])
    attend_kernel[shape.kv_heads, _programs_for_a_head(shape, batch)](
        *(query, *query.stride()[1:3], out, parts, log_masses, cache.addresses, layer),
        *(batch.positions, batch.tiles, batch.tables, *plan),
        *(*options.window, float(options.scale), float(options.softcap), options.sinks),
        **tiling,
        CAPS=bool(options.softcap),
    )
    merge_kernel[tiles, shape.heads](
        *(out, parts, log_masses, batch.tiles, plan.first_parts, plan.part_counts),
        HEADS=shape.heads,
        VALUE_DIM=shape.value_dim,
        VALUE_WIDTH=_padded(shape.value_dim),
        PARTS_EACH=PARTS_EACH,
        TOGETHER=_MERGED_TOGETHER,
        num_warps=2,
    )
    return out


def _programs_for_a_head(shape: LayerShape, batch: BatchMetadata) -> int:
    tiles = len(batch.tiles) // 3
    likely_segments = tiles + len(batch.tables) * BLOCK_SIZE // SPLIT
    return min(likely_segments, -(-min(tiles * _MOST_PROGRAMS_FOR_A_TILE, _MOST_PROGRAMS) // shape.kv_heads))


def _tiling(shape: LayerShape, tile_tokens: int) -> dict[str, int]:
    """Wide heads take fewer keys at a time, so that those in flight fit in shared memory and in registers."""
    group, key_width, value_width = shape.heads // shape.kv_heads, _padded(shape.key_dim), _padded(shape.value_dim)
    if shape.dtype.itemsize == 2:  # Hopper's tensor cores take 64 rows at once
        rows, keys, warps, stages = 64, 8192 // key_width, 4 if value_width <= 128 else 8, 3
    else:  # without tensor cores, spare rows cost time, and the operands need registers too
        rows, keys, warps, stages = 32, 2048 // key_width, 8, 3 if key_width <= 128 else 1
    rows, keys = _padded(max(tile_tokens * group, rows)), min(max(keys, _SMALLEST_DOT), 64)
    dims = {"KV_HEADS": shape.kv_heads, "GROUP": group, "KEY_DIM": shape.key_dim, "VALUE_DIM": shape.value_dim}
    widths = {"KEY_WIDTH": key_width, "VALUE_WIDTH": value_width, "ROWS": rows, "KEYS": keys, "PAGE": BLOCK_SIZE}
    return dims | widths | {"num_warps": warps, "num_stages": stages}


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _SMALLEST_DOT)


@triton.jit(do_not_specialize=["layer", "window", "chunk"])
def attend_kernel(
    query, head_stride, token_stride, out, parts, log_masses, addresses, layer, positions, tiles, tables,
    segment_count, segments, first_parts, part_counts, window, chunk, scale, softcap, sinks,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PAGE: tl.constexpr, CAPS: tl.constexpr,
):  # fmt: skip
    """A program takes all the queries of a segment's tokens that read one KV head."""
    kv_head = tl.program_id(0)
    for index in range(tl.program_id(1), tl.load(segment_count), tl.num_programs(1)):
        segment = segments + 5 * index
        tile, tokens, part = tl.load(segment), tl.load(segment + 1), tl.load(segment + 4)
        start, end = tl.load(segment + 2), tl.load(segment + 3)
        table, first_token = tables + tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
        cache = tl.multiple_of(tl.load(addresses + layer).to(query.dtype), 16)
        key_at, value_at = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]

        row = tl.arange(0, ROWS)
        is_real, offset = row < tokens * GROUP, tl.minimum(row // GROUP, tokens - 1)
        token, head = (first_token + offset).to(tl.int64), kv_head * GROUP + row % GROUP
        source = query + (token * token_stride + head * head_stride)[:, None] + key_at
        queries = tl.load(source, is_real[:, None] & (key_at < KEY_DIM), 0.0)
        position = tl.load(positions + token)
        first_seen, last_seen = first_key(position, window, chunk), tl.minimum(position, end - 1)

        most = tl.full((ROWS,), -1e30, tl.float32)  # finite, because a window can hide all of `KEYS` from a row
        mass = tl.zeros((ROWS,), tl.float32)
        if sinks is not None:
            sink = tl.where(part == 0, tl.load(sinks + head), float("-inf"))
            most = tl.maximum(most, sink)
            mass = tl.exp(sink - most)
        weighted = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
        for first in range(start, end, KEYS):
            at = first + tl.arange(0, KEYS)
            is_key = at < end  # a slot that is not written yet may hold NaN
            slot = tl.load(table + at // PAGE, is_key, 0).to(tl.int64) * PAGE + at % PAGE
            entry = cache + ((slot * KV_HEADS + kv_head) * (KEY_DIM + VALUE_DIM))[:, None]
            keys = tl.load(entry + key_at, is_key[:, None] & (key_at < KEY_DIM), 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale  # [ROWS, KEYS]
            if CAPS:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
            is_seen = (at[None, :] >= first_seen[:, None]) & (at[None, :] <= last_seen[:, None])
            scores = tl.where(is_seen, scores, float("-inf"))

            new_most = tl.maximum(most, tl.max(scores, 1))
            shrink, weights = tl.exp(most - new_most), tl.exp(scores - new_most[:, None])
            values = tl.load(entry + KEY_DIM + value_at, is_key[:, None] & (value_at < VALUE_DIM), 0.0)
            weighted = weighted * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
            most, mass = new_most, mass * shrink + tl.sum(weights, 1)

        result, is_stored = weighted / mass[:, None], is_real[:, None] & (value_at < VALUE_DIM)
        if tl.load(part_counts + tile) == 1:
            target = out + ((token * KV_HEADS * GROUP + head) * VALUE_DIM)[:, None] + value_at
            tl.store(target, result.to(out.dtype.element_ty), is_stored)
        else:  # each of its tokens is a tile
            place = (tl.load(first_parts + tile + offset) + part) * KV_HEADS * GROUP + head
            tl.store(parts + (place * VALUE_DIM)[:, None] + value_at, result, is_stored)
            tl.store(log_masses + place, most + tl.log(mass), is_real)


@triton.jit
def merge_kernel(
    out, parts, log_masses, tiles, first_parts, part_counts,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PARTS_EACH: tl.constexpr, TOGETHER: tl.constexpr,
):  # fmt: skip
    """A program weights one query's parts by their shares of its whole softmax."""
    tile, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(part_counts + tile)
    if count > 1:
        place, every = tl.load(first_parts + tile) * HEADS + head, tl.arange(0, PARTS_EACH)
        all_logs = tl.load(log_masses + place + every * HEADS, every < count, float("-inf"))
        most, value_at = tl.max(all_logs), tl.arange(0, VALUE_WIDTH)
        weighted = tl.zeros((TOGETHER, VALUE_WIDTH), tl.float32)
        for first in range(0, count, TOGETHER):
            part = (first + tl.arange(0, TOGETHER))[:, None]
            logs = tl.load(log_masses + place + part * HEADS, part < count, float("-inf"))
            source = parts + (place + part * HEADS) * VALUE_DIM + value_at[None, :]
            weighted += tl.exp(logs - most) * tl.load(source, (part < count) & (value_at[None, :] < VALUE_DIM), 0.0)
        result = tl.sum(weighted, 0) / tl.sum(tl.exp(all_logs - most))
        target = out + (tl.load(tiles + 3 * tile + 1).to(tl.int64) * HEADS + head) * VALUE_DIM + value_at
        tl.store(target, result.to(out.dtype.element_ty), value_at < VALUE_DIM)

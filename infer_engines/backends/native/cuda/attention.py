"""Paged attention in Triton. One launch computes the segments of a step's plan, and a second merges their results.

In the batch-invariant form, a query's result is defined by its position alone: each split of its keys is summed from
nothing, and the splits are joined from the first to the last. One program may do all of that, as in a prefill, or each
split may have its own. Both ways do the same arithmetic.
"""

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
from infer_engines.backends.native.runner import TILE_QUERIES

_SMALLEST_DOT = 16
_MERGED_TOGETHER = 16  # parts
# A grid is fixed in a graph. Programs without a segment end at once, and those with several take them in turn.
_MOST_PROGRAMS = 4096
_MOST_PROGRAMS_FOR_A_TILE = 256
_LOWEST = tl.constexpr(-1e30)  # the largest of no scores. It is finite, because a window can hide many keys from a row


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: KVCache,
    layer: int,
    batch: BatchMetadata,
    plans: Plans,
    options: AttentionOptions,
    *,
    invariant: bool = False,
) -> Tensor:
    """An `AttentionKernel`."""
    shape, tokens, tiles = cache.shapes[layer], query.shape[2], len(batch.tiles) // 3
    query, group = store(query, key, value, cache, layer, batch, options), shape.heads // shape.kv_heads
    # With the rows of the largest tile, prefill and decode run the same machine code.
    tiling = _tiling(shape, max(batch.tile_tokens * group, TILE_QUERIES if invariant else 0))
    most_tokens = tiling["ROWS"] // group
    if (kind := (shape.is_windowed, options.window, most_tokens)) not in plans:
        plans[kind] = make_plan(batch, options.window, most_tokens, invariant)
    plan = plans[kind]

    out = query.new_empty(1, tokens, shape.heads, shape.value_dim)
    parts = query.new_empty(most_parts(tiles), shape.heads, shape.value_dim, dtype=torch.float32)
    masses = parts.new_empty(*parts.shape[:2], 2)
    attend_kernel[shape.kv_heads, _programs_for_a_head(shape, batch)](
        *(query, *query.stride()[1:3], out, parts, masses, cache.addresses, layer),
        *(batch.positions, batch.tiles, batch.tables, *plan),
        *(*options.window, float(options.scale), float(options.softcap), options.sinks),
        **tiling,
        CAPS=bool(options.softcap),
        FIXED_SPLIT=SPLIT if invariant else None,
        enable_fp_fusion=not invariant,  # the compiler may fuse one copy of a loop's body, and not another
    )
    merged = out, parts, masses, batch.tiles, plan.first_parts, plan.part_counts
    sizes = {"HEADS": shape.heads, "VALUE_DIM": shape.value_dim, "VALUE_WIDTH": _padded(shape.value_dim)}
    if invariant:
        merge_in_order_kernel[tiles, shape.heads](*merged, **sizes, num_warps=1, enable_fp_fusion=False)
    else:
        merge_kernel[tiles, shape.heads](
            *merged, **sizes, PARTS_EACH=PARTS_EACH, TOGETHER=_MERGED_TOGETHER, num_warps=2
        )
    return out


def _programs_for_a_head(shape: LayerShape, batch: BatchMetadata) -> int:
    tiles = len(batch.tiles) // 3
    likely_segments = tiles + len(batch.tables) * BLOCK_SIZE // SPLIT
    return min(likely_segments, -(-min(tiles * _MOST_PROGRAMS_FOR_A_TILE, _MOST_PROGRAMS) // shape.kv_heads))


def _tiling(shape: LayerShape, queries: int) -> dict[str, int]:
    """Wide heads take fewer keys at a time, so that those in flight fit in shared memory and in registers."""
    group, key_width, value_width = shape.heads // shape.kv_heads, _padded(shape.key_dim), _padded(shape.value_dim)
    if shape.dtype.itemsize == 2:  # Hopper's tensor cores take 64 rows at once
        rows, keys, warps, stages = 64, 8192 // key_width, 4 if value_width <= 128 else 8, 3
    else:  # without tensor cores, spare rows cost time, and the operands need registers too
        rows, keys, warps, stages = 32, 2048 // key_width, 8, 3 if key_width <= 128 else 1
    rows, keys = _padded(max(queries, rows)), min(max(keys, _SMALLEST_DOT), 64)
    dims = {"KV_HEADS": shape.kv_heads, "GROUP": group, "KEY_DIM": shape.key_dim, "VALUE_DIM": shape.value_dim}
    widths = {"KEY_WIDTH": key_width, "VALUE_WIDTH": value_width, "ROWS": rows, "KEYS": keys, "PAGE": BLOCK_SIZE}
    return dims | widths | {"num_warps": warps, "num_stages": stages}


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _SMALLEST_DOT)


@triton.jit(do_not_specialize=["layer", "window", "chunk"])
def attend_kernel(
    query, head_stride, token_stride, out, parts, masses, addresses, layer, positions, tiles, tables,
    segment_count, segments, first_parts, part_counts, window, chunk, scale, softcap, sinks,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PAGE: tl.constexpr, CAPS: tl.constexpr, FIXED_SPLIT: tl.constexpr,
):  # fmt: skip
    """A program takes all the queries of a segment's tokens that read one KV head."""
    kv_head = tl.program_id(0)
    for index in range(tl.program_id(1), tl.load(segment_count), tl.num_programs(1)):
        segment = segments + 5 * index
        tile, tokens, part = tl.load(segment), tl.load(segment + 1), tl.load(segment + 4)
        start, end = tl.load(segment + 2), tl.load(segment + 3)
        table, first_token = tables + tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
        cache = tl.multiple_of(tl.load(addresses + layer).to(query.dtype), 16) + kv_head * (KEY_DIM + VALUE_DIM)
        key_at, value_at = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]

        row = tl.arange(0, ROWS)
        is_real, offset = row < tokens * GROUP, tl.minimum(row // GROUP, tokens - 1)
        token, head = (first_token + offset).to(tl.int64), kv_head * GROUP + row % GROUP
        source = query + (token * token_stride + head * head_stride)[:, None] + key_at
        queries = tl.load(source, is_real[:, None] & (key_at < KEY_DIM), 0.0)
        position = tl.load(positions + token)
        first_seen, last_seen = first_key(position, window, chunk), tl.minimum(position, end - 1)

        most, mass, weighted = _no_keys(ROWS, VALUE_WIDTH)
        if sinks is not None:
            sink = tl.where(part == 0, tl.load(sinks + head), float("-inf"))
            most = tl.maximum(most, sink)
            mass = tl.exp(sink - most)
        if FIXED_SPLIT is None:
            most, mass, weighted = _add_keys(
                most, mass, weighted, queries, first_seen, last_seen, cache, table, start, None, end, scale, softcap,
                KV_HEADS, KEY_DIM, VALUE_DIM, KEYS, PAGE, CAPS,
            )  # fmt: skip
        else:  # keys that a row does not see add zeros, so its tile may begin earlier and end later
            for cut in range(start // FIXED_SPLIT * FIXED_SPLIT, end, FIXED_SPLIT):
                begin, stop = tl.maximum(cut, start // KEYS * KEYS), tl.minimum(cut + FIXED_SPLIT, end)
                its_most, its_mass, its_weighted = _no_keys(ROWS, VALUE_WIDTH)
                its_most, its_mass, its_weighted = _add_keys(
                    its_most, its_mass, its_weighted, queries, first_seen, last_seen, cache, table, begin, start, stop,
                    scale, softcap, KV_HEADS, KEY_DIM, VALUE_DIM, KEYS, PAGE, CAPS,
                )  # fmt: skip
                most, mass, weighted = _joined(most, mass, weighted, its_most, its_mass, its_weighted)

        is_stored = is_real[:, None] & (value_at < VALUE_DIM)
        if tl.load(part_counts + tile) == 1:
            target = out + ((token * KV_HEADS * GROUP + head) * VALUE_DIM)[:, None] + value_at
            tl.store(target, (weighted / mass[:, None]).to(out.dtype.element_ty), is_stored)
        else:  # each of its tokens is a tile
            place = (tl.load(first_parts + tile + offset) + part) * KV_HEADS * GROUP + head
            tl.store(parts + (place * VALUE_DIM)[:, None] + value_at, weighted, is_stored)
            tl.store(masses + 2 * place, most, is_real)
            tl.store(masses + 2 * place + 1, mass, is_real)


@triton.jit
def _no_keys(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """A softmax under way has its largest score, and relative to that, its denominator and its weighted values."""
    return tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def _add_keys(
    most, mass, weighted, queries, first_seen, last_seen, cache, table, begin, start, end, scale, softcap,
    KV_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, PAGE: tl.constexpr, CAPS: tl.constexpr,
):  # fmt: skip
    """It takes `KEYS` at a time from `begin` on, up to `end`, and reads none before `start`."""
    key_at, value_at = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, weighted.shape[1])[None, :]
    for first in range(begin, end, KEYS):
        at = first + tl.arange(0, KEYS)
        is_key = at < end  # a slot that is not written yet may hold NaN
        if start is not None:  # and so may one that the window has passed
            is_key &= at >= start
        slot = tl.load(table + at // PAGE, is_key, 0).to(tl.int64) * PAGE + at % PAGE
        entry = cache + (slot * KV_HEADS * (KEY_DIM + VALUE_DIM))[:, None]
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
    return most, mass, weighted


@triton.jit
def _joined(most, mass, weighted, next_most, next_mass, next_weighted):
    """The softmax over the keys of both. If one has none, this is exactly the other."""
    new_most = tl.maximum(most, next_most)
    share, next_share = tl.exp(most - new_most), tl.exp(next_most - new_most)
    weighted = weighted * share[:, None] + next_weighted * next_share[:, None]
    return new_most, mass * share + next_mass * next_share, weighted


@triton.jit
def merge_kernel(
    out, parts, masses, tiles, first_parts, part_counts,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    PARTS_EACH: tl.constexpr, TOGETHER: tl.constexpr,
):  # fmt: skip
    """A program weights one query's parts by their shares of its whole softmax."""
    tile, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(part_counts + tile)
    if count > 1:
        place, every = tl.load(first_parts + tile) * HEADS + head, tl.arange(0, PARTS_EACH)
        all_most = tl.load(masses + 2 * (place + every * HEADS), every < count, float("-inf"))
        all_masses = tl.load(masses + 2 * (place + every * HEADS) + 1, every < count, 0.0)
        most, value_at = tl.max(all_most), tl.arange(0, VALUE_WIDTH)
        weighted = tl.zeros((TOGETHER, VALUE_WIDTH), tl.float32)
        for first in range(0, count, TOGETHER):
            part = (first + tl.arange(0, TOGETHER))[:, None]
            shares = tl.exp(tl.load(masses + 2 * (place + part * HEADS), part < count, float("-inf")) - most)
            source = parts + (place + part * HEADS) * VALUE_DIM + value_at[None, :]
            weighted += shares * tl.load(source, (part < count) & (value_at[None, :] < VALUE_DIM), 0.0)
        result = tl.sum(weighted, 0) / tl.sum(tl.exp(all_most - most) * all_masses)
        target = out + (tl.load(tiles + 3 * tile + 1).to(tl.int64) * HEADS + head) * VALUE_DIM + value_at
        tl.store(target, result.to(out.dtype.element_ty), value_at < VALUE_DIM)


@triton.jit
def merge_in_order_kernel(
    out, parts, masses, tiles, first_parts, part_counts,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_WIDTH: tl.constexpr,
):  # fmt: skip
    """A program joins one query's parts as `attend_kernel` joins the splits of a segment."""
    tile, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(part_counts + tile)
    if count > 1:
        first, value_at = tl.load(first_parts + tile) + tl.arange(0, 1), tl.arange(0, VALUE_WIDTH)[None, :]
        most, mass, weighted = _no_keys(1, VALUE_WIDTH)
        for part in tl.range(count, loop_unroll_factor=4):  # so that several loads are in flight
            place = (first + part) * HEADS + head
            its_most, its_mass = tl.load(masses + 2 * place), tl.load(masses + 2 * place + 1)
            its_weighted = tl.load(parts + (place * VALUE_DIM)[:, None] + value_at, value_at < VALUE_DIM, 0.0)
            most, mass, weighted = _joined(most, mass, weighted, its_most, its_mass, its_weighted)
        target = out + (tl.load(tiles + 3 * tile + 1).to(tl.int64) * HEADS + head) * VALUE_DIM + value_at
        tl.store(target, (weighted / mass[:, None]).to(out.dtype.element_ty), value_at < VALUE_DIM)

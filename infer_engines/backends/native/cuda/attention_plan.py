"""Cuts a step's attention into segments, each a few neighbouring tokens and one run of keys that they all read.

A prefill tile is one segment. The keys of a token that decodes are cut at multiples of `SPLIT`, and where it parts
from the neighbours with which it shares blocks. The plan is made on the device, so each replay of a graph makes it.

A batch-invariant plan cuts only at multiples of `SPLIT`, and only a token's first segment may hold several splits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE
from infer_engines.backends.native.attention.metadata import BatchMetadata
from infer_engines.backends.native.attention.splits import PARTS_EACH, PARTS_IN_ALL, SPLIT, most_parts
from infer_engines.backends.native.window import Window

_LEAST_SHARED = 64  # keys. To share fewer saves less than another partial result costs
_SPAN = 1024  # integers that a program looks at together. Tiles share keys only within one such stretch of tiles


class Plan(NamedTuple):
    """All are int32. A part is what one segment gives one token, and a token with only one needs no merge."""

    segment_count: Tensor  # [1]
    segments: Tensor  # [most, 5]: its first tile, its number of tokens, its first key, its end, which part it gives
    first_parts: Tensor  # [tiles], into the workspace
    part_counts: Tensor  # [tiles]


def make_plan(batch: BatchMetadata, window: Window, most_tokens: int, invariant: bool) -> Plan:
    """`most_tokens` that decode fit in one segment."""
    tiles = len(batch.tiles) // 3
    decoding, longest, segment_count, parts_taken = batch.tiles.new_zeros(4, 4)[:, :1]  # each aligned to 16 bytes
    shared, first_parts, part_counts = (batch.tiles.new_empty(tiles) for _ in range(3))
    plan = Plan(segment_count, batch.tiles.new_empty(tiles + most_parts(tiles), 5), first_parts, part_counts)
    compare_tables_kernel[(tiles,)](
        *(batch.tiles, batch.tables, batch.positions, *window, shared, decoding, longest),
        PAGE=BLOCK_SIZE,
        SPAN=_SPAN,
    )
    cut_segments_kernel[(tiles,)](
        *(batch.tiles, batch.positions, *window, most_tokens, shared, decoding, longest, parts_taken, *plan),
        SPLIT=SPLIT,
        LEAST_SHARED=_LEAST_SHARED,
        PARTS_EACH=PARTS_EACH,
        PARTS_IN_ALL=PARTS_IN_ALL,
        SPAN=_SPAN,
        INVARIANT=invariant,
    )
    return plan


@triton.jit
def first_key(position, window, chunk):
    return position - tl.minimum(window - 1, position % chunk)


@triton.jit(do_not_specialize=["window", "chunk"])
def compare_tables_kernel(
    tiles, tables, positions, window, chunk, shared, decoding, longest, PAGE: tl.constexpr, SPAN: tl.constexpr
):
    """Finds the position up to which each tile reads the same keys as the one before it, if both decode."""
    index = tl.program_id(0)
    tile, until = tiles + 3 * index, 0
    if tl.load(tile + 2) == 1:
        token = tl.load(tile + 1)
        position = tl.load(positions + token)
        start = first_key(position, window, chunk)
        tl.atomic_add(decoding, 1)
        tl.atomic_max(longest, position + 1 - start)
        if tl.load(tile - 1, index % SPAN > 0, 0) == 1:
            other_position = tl.load(positions + tl.load(tile - 2))
            if (tl.load(tile - 2) == token - 1) & (first_key(other_position, window, chunk) == start):
                table, other_table = tables + tl.load(tile), tables + tl.load(tile - 3)
                end = tl.minimum(position, other_position) // PAGE  # so each has a last segment of its own
                for first in range(start // PAGE, end, SPAN):
                    at = first + tl.arange(0, SPAN)
                    differs = tl.load(table + at, at < end, 0) != tl.load(other_table + at, at < end, 0)
                    end = tl.min(tl.where(differs, at, end))
                until = end * PAGE
    tl.store(shared + index, until)


@triton.jit(do_not_specialize=["window", "chunk", "most_tokens"])
def cut_segments_kernel(
    tiles, positions, window, chunk, most_tokens, shared, decoding, longest, parts_taken,
    segment_count, segments, first_parts, part_counts,
    SPLIT: tl.constexpr, LEAST_SHARED: tl.constexpr,
    PARTS_EACH: tl.constexpr, PARTS_IN_ALL: tl.constexpr, SPAN: tl.constexpr, INVARIANT: tl.constexpr,
):  # fmt: skip
    """Each tile walks down the tree of prefixes. The tiles of one branch have come the same way, so they agree."""
    index = tl.program_id(0)
    tokens, parts = tl.load(tiles + 3 * index + 2), 0
    if tokens > 0:
        position = tl.load(positions + tl.load(tiles + 3 * index + 1))
        start, end = first_key(position, window, chunk), position + tokens
        others = index // SPAN * SPAN + tl.arange(0, SPAN)
        shared_until = tl.load(shared + others, others < tl.num_programs(0), 0)
        # The tokens divide the workspace evenly. A window may begin inside a split, and so reach one more.
        allowed = tl.minimum(PARTS_IN_ALL // tl.maximum(tl.load(decoding), 1), PARTS_EACH)
        if INVARIANT:  # if the splits would not fit, each first part takes all those up to `joined_until`
            split, splits, levels = SPLIT, allowed - 1, tl.where(allowed > 1, allowed, 0)
            joined_until = start // SPLIT + tl.maximum(tl.cdiv(tl.load(longest), SPLIT) - splits, 0)
            shared_until = tl.where(shared_until // SPLIT > joined_until, shared_until // SPLIT * SPLIT, 0)
        else:  # if they would not fit, all get longer ones
            levels, joined_until = allowed // 4, 0
            splits = allowed - levels - 1
            split = SPLIT * tl.cdiv(tl.maximum(tl.load(longest), 1), SPLIT * tl.maximum(splits, 1))
        is_whole = (tokens > 1) | (splits < 1)

        while start < end:
            begins_branch = (shared_until < start + LEAST_SHARED) | (levels <= 0)
            first = tl.max(tl.where(begins_branch & (others <= index), others, 0))
            last = tl.min(tl.where(begins_branch & (others > index), others, index // SPAN * SPAN + SPAN)) - 1
            stop = tl.min(tl.where((others > first) & (others <= last), shared_until, end))
            first_split = tl.maximum(start // split, joined_until)
            count = tl.where(is_whole, 1, tl.maximum(tl.cdiv(stop, split) - first_split, 1))
            if (index - first) % most_tokens == 0:
                at = tl.arange(0, PARTS_EACH)
                segment, cut = segments + 5 * (tl.atomic_add(segment_count, count) + at), (first_split + at) * split
                tl.store(segment, index, at < count)
                tl.store(segment + 1, tl.maximum(tokens, tl.minimum(last + 1 - index, most_tokens)), at < count)
                tl.store(segment + 2, tl.where(at == 0, start, cut), at < count)
                tl.store(segment + 3, tl.where(at == count - 1, stop, cut + split), at < count)
                tl.store(segment + 4, parts + at, at < count)
            start, parts, levels = stop, parts + count, levels - 1
    tl.store(first_parts + index, tl.atomic_add(parts_taken, tl.where(parts > 1, parts, 0)))
    tl.store(part_counts + index, parts)

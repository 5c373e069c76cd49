"""A step's spans as one array of integers, which goes to the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.block_tables import BlockTables
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.scheduler import Span

Integers = NDArray[np.int64]

_ALIGNMENT = 4  # integers. Triton compiles a kernel again for each way in which its pointers are aligned


@dataclass(frozen=True, slots=True)
class BatchMetadata:
    """All are int32. A tile is a few neighbouring tokens of one span, which a kernel takes together.

    In a padded batch, the last tiles may have no tokens.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rotary_positions: Tensor  # [tokens]: what the model is told, which differs after some models' images
    slots: Tensor  # [tokens], into the cache
    logit_rows: Tensor  # the tokens whose logits are wanted
    tiles: Tensor  # [tiles * 3]: where its table starts in `tables`, its first token, and its number of tokens
    tables: Tensor  # the blocks of each span, and of others
    tile_tokens: int  # at most
    windowed: "BatchMetadata | None" = None  # with the slots and tiles of the layers that have a window

    def feed_(self, drawn: Tensor | None) -> "BatchMetadata":
        """A negative id stands for one that the host has not read yet: it is an index into the last step's `drawn`."""
        if drawn is not None:
            ids = self.token_ids
            torch.where(ids < 0, drawn[ids.clamp(max=0)], ids, out=ids)
        return self

    def for_layer(self, shape: LayerShape) -> "BatchMetadata":
        if not shape.is_windowed:
            return self
        assert self.windowed is not None
        return self.windowed


class Bucket(NamedTuple):
    """The sizes to which a step is padded for a graph."""

    tokens: int
    spans: int  # at most, and as many rows of logits
    tile_tokens: int

    @property
    def tiles(self) -> int:
        """Each span may end in a short one, and so may the padding."""
        return min(self.tokens, self.tokens // self.tile_tokens + self.spans + 1)


class Packer:
    def __init__(self, cache: KVCache, tile_tokens: int) -> None:
        self._cache = cache
        self._tile_tokens = tile_tokens
        self._pools = (False, True) if cache.window else (False,)  # whether each is that of the windows
        self._tables = BlockTables(cache.device)

    def pack(self, spans: Sequence[Span]) -> BatchMetadata:
        tile_tokens = 1 if all(span.end - span.start == 1 for span in spans) else self._tile_tokens
        sections = self._sections(spans, tile_tokens)
        return self._send(sections, [*map(len, sections)], tile_tokens)

    def _sections(self, spans: Sequence[Span], tile_tokens: int) -> list[Integers]:
        """Ids, positions, rotary positions and rows of logits, and then the slots and the tiles in each pool."""
        sequences = [span.sequence for span in spans]
        starts = _integers([span.start for span in spans])
        lengths = _integers([span.end for span in spans]) - starts
        rows = lengths.cumsum() - lengths  # of each span's first token
        span_of = np.arange(len(spans)).repeat(lengths)  # [tokens]
        offsets = np.arange(len(span_of)) - rows[span_of]
        positions = starts[span_of] + offsets

        token_ids = _integers([span.sequence.token_ids[span.start] for span in spans])[span_of]
        for index in (lengths > 1).nonzero()[0].tolist():
            span = spans[index]
            token_ids[rows[index] : rows[index] + lengths[index]] = span.sequence.token_ids[span.start : span.end]
        shifts = _integers([each.images.rotary_shift if each.images else 0 for each in sequences])
        logit_rows = (positions >= _integers([span.logits_from for span in spans])[span_of]).nonzero()[0]
        sections = [token_ids, positions, positions + shifts[span_of], logit_rows]

        firsts = (offsets % tile_tokens == 0).nonzero()[0]  # [tiles]
        sizes = np.minimum(lengths[span_of] - offsets, tile_tokens)[firsts]
        tables = [each.blocks for each in sequences]
        if self._cache.window:
            tables += [each.window_blocks for each in sequences]
        for table_of in self._tables.update(tables).reshape(-1, len(spans))[:, span_of]:
            blocks = self._tables.on_host[table_of + positions // BLOCK_SIZE]
            sections += [blocks * BLOCK_SIZE + positions % BLOCK_SIZE, np.array([table_of[firsts], firsts, sizes]).T]
        return [section.ravel() for section in sections]

    def _send(
        self, sections: list[Integers], sizes: list[int], tile_tokens: int, buffer: Tensor | None = None
    ) -> BatchMetadata:
        """Each section is filled up to its size with zeros."""
        *starts, total = accumulate(map(_aligned, sizes), initial=0)
        whole = np.zeros(total, np.int32)  # never reused, as its copy may still be waiting when the next is packed
        for section, start in zip(sections, starts, strict=True):
            whole[start : start + len(section)] = section
        sent = devices.send(whole, self._cache.device)
        if buffer is not None:
            sent = buffer[:total].copy_(sent)
        ids, positions, rotary, rows, slots, tiles, *window = (
            sent[start : start + size] for start, size in zip(starts, sizes, strict=True)
        )
        batch = BatchMetadata(ids, positions, rotary, slots, rows, tiles, self._tables.on_device, tile_tokens)
        return replace(batch, windowed=replace(batch, slots=window[0], tiles=window[1])) if window else batch


class GraphPacker(Packer):
    """Every step of a bucket lies at the same addresses."""

    def __init__(self, cache: KVCache, buckets: Sequence[Bucket], max_model_len: int) -> None:
        super().__init__(cache, max(bucket.tile_tokens for bucket in buckets))
        rows = (max(bucket.spans for bucket in buckets) + 1) * len(self._pools)
        longest = max(max_model_len, *(bucket.tokens for bucket in buckets))
        self._tables = BlockTables(cache.device, rows, longest // BLOCK_SIZE + 1)
        size = max(sum(map(_aligned, self._sizes(bucket))) for bucket in buckets)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=cache.device)

    def pad(self, spans: Sequence[Span], bucket: Bucket) -> BatchMetadata:
        """The padding is one more sequence, which has only the cache's spare block."""
        tokens, tables = sum([span.end - span.start for span in spans]), self._tables.on_device
        if count := bucket.tokens - tokens:
            padding = scheduler.Sequence([0] * count, count)
            for is_windowed in self._pools:
                padding.table(is_windowed).extend([self._cache.spare_block(is_windowed)] * -(-count // BLOCK_SIZE))
            spans = [*spans, Span(padding, 0, count, count, [])]
        sections = self._sections(spans, bucket.tile_tokens)
        assert self._tables.on_device is tables, "the graphs would read the old tables"
        sections[2][tokens:] = 0  # the model may have fewer positions
        return self._send(sections, self._sizes(bucket), bucket.tile_tokens, self._buffer)

    def _sizes(self, bucket: Bucket) -> list[int]:
        return [*[bucket.tokens] * 3, bucket.spans, *[bucket.tokens, 3 * bucket.tiles] * len(self._pools)]


def _integers(values: list[int]) -> Integers:
    return np.fromiter(values, np.int64, len(values))  # `np.array` would first inspect each


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT

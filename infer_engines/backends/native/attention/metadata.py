"""A step's spans as one array of integers, which goes to the device in one copy."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, LayerShape
from infer_engines.backends.native.scheduler import Span

_ALIGNMENT = 4  # integers. Triton compiles a kernel again for each way in which its pointers are aligned


@dataclass(frozen=True, slots=True)
class BatchMetadata:
    """All are int32. A tile is a few neighbouring tokens of one span, which a kernel takes together."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rotary_positions: Tensor  # [tokens]: what the model is told, which differs after some models' images
    slots: Tensor  # [tokens], into the cache
    logit_rows: Tensor  # the tokens whose logits are wanted
    tiles: Tensor  # [tiles * 3]: where its table starts in `tables`, its first token, and its number of tokens
    tables: Tensor  # each span's blocks, laid end to end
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


def pack(spans: Sequence[Span], tile_tokens: int, device: torch.device, buffer: Tensor | None = None) -> BatchMetadata:
    """In a `buffer`, the same numbers of tokens, logits and tiles always lie at the same addresses."""
    sections = token_ids, positions, rotary, logit_rows, tables = [array("i") for _ in range(5)]
    for span in spans:
        first, length = len(token_ids), span.end - span.start
        token_ids.fromlist(span.sequence.token_ids[span.start : span.end])
        positions.extend(range(span.start, span.end))
        shift = span.sequence.images.rotary_shift if span.sequence.images else 0
        rotary.extend(range(span.start + shift, span.end + shift))
        logit_rows.extend(range(first + span.logits_from - span.start, first + length))
    for is_windowed in (False, True) if spans[0].sequence.window_blocks else (False,):
        sections[-1:-1] = _slots_and_tiles(spans, is_windowed, tile_tokens, tables)

    whole, places = array("i"), []
    for section in sections:
        places.append(slice(len(whole), len(whole) + len(section)))
        whole += section + array("i", [0] * (-len(section) % _ALIGNMENT))
    sent = devices.send(torch.frombuffer(whole, dtype=torch.int32), device)
    if buffer is not None:
        buffer[: len(sent)] = sent
        sent, places[-1] = buffer, slice(places[-1].start, None)
    ids_at, positions_at, rotary_at, rows_at, slots_at, tiles_at, *window, tables_at = (sent[place] for place in places)
    widest = 1 if len(token_ids) == len(spans) else tile_tokens
    batch = BatchMetadata(ids_at, positions_at, rotary_at, slots_at, rows_at, tiles_at, tables_at, widest)
    return replace(batch, windowed=replace(batch, slots=window[0], tiles=window[1])) if window else batch


def _slots_and_tiles(
    spans: Sequence[Span], is_windowed: bool, tile_tokens: int, tables: "array[int]"
) -> "tuple[array[int], array[int]]":
    """In one pool of blocks. It adds each span's table to `tables`."""
    slots, tiles = array("i"), array("i")
    for span in spans:
        blocks, first, length = span.sequence.table(is_windowed), len(slots), span.end - span.start
        for at in range(span.start, span.end):
            slots.append(blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE)
        for offset in range(0, length, tile_tokens):
            tiles.fromlist([len(tables), first + offset, min(tile_tokens, length - offset)])
        tables.fromlist(blocks)
    return slots, tiles


def buffer_for_decoding(sequences: int, blocks_each: int, device: torch.device) -> Tensor:
    return torch.zeros(sequences * (12 + blocks_each) + 9 * _ALIGNMENT, dtype=torch.int32, device=device)

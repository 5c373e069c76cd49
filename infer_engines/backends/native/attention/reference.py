"""Paged attention in plain PyTorch: the reference for the kernels, and what runs where they cannot.

A step's attention is cut into segments, each a set of queries and one run of keys that they all read. A prefix that
many decoding sequences share becomes a single segment, so it is read once. Segments of about the same shape are then
bucketed, so that a layer needs a few padded calls. Last, each query's partial results are merged.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.backends.native.attention.interface import AttentionOptions
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache
from infer_engines.backends.native.attention.metadata import BatchMetadata
from infer_engines.backends.native.scheduler import Span
from infer_engines.backends.native.window import Window

Indices = NDArray[np.int64]

# Bounds on one segment and one bucket, and so on the size of masks and scores.
_MAX_ROWS = 256
_MAX_KEYS = 2048
_MAX_BUCKET_COST = 1 << 19
# Costs are in query-key pairs: fetching a key is worth a few, and one more call is worth a few thousand.
_FETCH_COST = 4
_CALL_COST = 4000


@dataclass(slots=True)
class Segment:
    rows: Sequence[int]  # of the step's packed tokens
    blocks: list[int]  # the whole block table of any sequence among them
    start: int  # key positions
    end: int

    @property
    def keys(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class LayerKind:
    heads: int
    kv_heads: int
    window: Window
    is_windowed: bool  # its blocks are those of the windows' pool
    dtype: torch.dtype


@dataclass(slots=True)
class Bucket:
    """The query heads that share a KV head count as further rows, so keys are never repeated for them."""

    segments: int
    queries: Tensor  # [segments * rows * group * kv_heads], into the step's [tokens * heads]
    slots: Tensor  # [segments * keys], into the cache
    mask: Tensor | None  # [segments, 1, rows * group, keys], added to the scores


@dataclass(slots=True)
class Plan:
    """The index tensors of a step. It is built once, and used by every layer of the same kind."""

    buckets: list[Bucket]
    parts: Tensor  # [tokens * heads, most parts]: each query's results among the buckets', laid end to end
    absent: Tensor  # the same shape: -inf where a query has fewer parts


class ReferenceAttention:
    def __init__(self, spans: Sequence[Span], batch: BatchMetadata, cache: KVCache) -> None:
        self._spans = spans
        self._layers = zip(cache.shapes, cache.layers, strict=True)  # by order of call, as a model may reuse a layer
        self._plans: dict[LayerKind, Plan] = {}
        self._positions = [position for span in spans for position in range(span.start, span.end)]
        self._batch = batch

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        _, heads, tokens, key_dim = query.shape
        shape, cache = next(self._layers)
        slots = self._batch.for_layer(shape).slots.long()
        cache.index_copy_(0, slots, torch.cat([key[0], value[0]], -1).transpose(0, 1).to(cache.dtype))
        window, scale, softcap, sinks, _ = AttentionOptions.of(shape, options)
        plan = self._plan(LayerKind(heads, key.shape[1], window, shape.is_windowed, cache.dtype))
        queries = query[0].transpose(0, 1).reshape(-1, key_dim).to(cache.dtype)  # [tokens * heads, dim]
        results = [_attend_bucket(bucket, queries, cache, scale, softcap) for bucket in plan.buckets]
        return _merge(plan, sinks, *zip(*results, strict=True)).view(1, tokens, heads, -1).to(value.dtype)

    def _plan(self, kind: LayerKind) -> Plan:
        if kind not in self._plans:
            segments = find_segments(self._spans, self._positions, BLOCK_SIZE, kind.window, kind.is_windowed)
            self._plans[kind] = build_plan(segments, self._positions, kind, self._batch.slots.device)
        return self._plans[kind]


def find_segments(
    spans: Sequence[Span], positions: Sequence[int], block_size: int, window: Window, is_windowed: bool = False
) -> list[Segment]:
    """Every key that a query may see is in exactly one of its segments."""
    segments = []
    decoding = []
    row = 0
    for span in spans:
        length, table = span.end - span.start, span.sequence.table(is_windowed)
        if length == 1:
            decoding.append(Segment([row], table, 0, span.end))
        else:
            for first in range(0, length, _MAX_ROWS):
                last = min(first + _MAX_ROWS, length)
                segments.append(Segment(range(row + first, row + last), table, 0, span.start + last))
        row += length
    segments += _prefix_tree(decoding, block_size)

    pieces = []
    for segment in segments:
        earliest = window.first_key(min(positions[row] for row in segment.rows))
        for start in range(max(segment.start, earliest), segment.end, _MAX_KEYS):
            pieces.append(Segment(segment.rows, segment.blocks, start, min(start + _MAX_KEYS, segment.end)))
    return pieces


def _prefix_tree(decoding: list[Segment], block_size: int) -> Iterator[Segment]:
    """One segment for each run of blocks that the same sequences share."""
    pending = [(0, decoding)]
    while pending:
        depth, members = pending.pop()
        branches = defaultdict(list)
        for member in members:
            if depth * block_size < member.end:
                branches[member.blocks[depth]].append(member)
        for branch in branches.values():
            tables = [member.blocks for member in branch]
            # What the least and the greatest table have in common, all have.
            least, greatest = min(tables), max(tables)
            shared = depth + 1 if len(branch) > 1 else len(least)
            while shared < min(len(least), len(greatest)) and least[shared] == greatest[shared]:
                shared += 1
            end = min(shared * block_size, max(member.end for member in branch))
            yield Segment([member.rows[0] for member in branch], least, depth * block_size, end)
            if len(branch) > 1:
                pending.append((shared, branch))


def bucketed(segments: list[Segment]) -> list[list[Segment]]:
    """Largest first, a bucket grows until its padding would cost more than another call."""
    buckets: list[list[Segment]] = []
    rows = keys = useful = 0
    for segment in sorted(segments, key=lambda segment: (len(segment.rows).bit_length(), segment.keys), reverse=True):
        own = _cost(len(segment.rows), segment.keys)
        rows, keys, useful = max(rows, len(segment.rows)), max(keys, segment.keys), useful + own
        if buckets and (len(buckets[-1]) + 1) * _cost(rows, keys) <= min(useful + _CALL_COST, _MAX_BUCKET_COST):
            buckets[-1].append(segment)
        else:
            buckets.append([segment])
            rows, keys, useful = len(segment.rows), segment.keys, own
    return buckets


def _cost(rows: int, keys: int) -> int:
    return (rows + _FETCH_COST) * keys


def build_plan(segments: list[Segment], positions: Sequence[int], kind: LayerKind, device: torch.device) -> Plan:
    # Padding always repeats real rows and slots. A masked NaN from somebody else's slot would still spread.
    group = kind.heads // kind.kv_heads
    head_order = np.arange(kind.heads).reshape(kind.kv_heads, group).T.ravel()
    position_of = np.asarray(positions)
    visible = np.minimum(kind.window.sliding, position_of % kind.window.chunk + 1)
    buckets, owners = [], []
    for members in bucketed(segments):
        rows, is_real = _padded([segment.rows for segment in members])
        slots, key_positions = _keys(members)
        distance = position_of[rows][:, :, None] - key_positions[:, None, :]  # [segments, rows, keys]
        hidden = (distance < 0) | (distance >= visible[rows][:, :, None])
        queries = (rows[:, :, None] * kind.heads + head_order).ravel()
        mask = _mask(hidden, group, kind.dtype, device) if hidden.any() else None
        buckets.append(Bucket(len(members), devices.send(queries, device), devices.send(slots.ravel(), device), mask))
        owners.append(np.where(is_real, rows, -1).ravel())

    parts, is_real = _parts(np.concatenate(owners), len(positions))  # [tokens, most parts]
    parts = parts[:, None, :] * kind.heads + np.argsort(head_order)[None, :, None]
    absent = np.where(is_real, 0, -np.inf).astype(np.float32).repeat(kind.heads, axis=0)
    return Plan(buckets, devices.send(parts.reshape(absent.shape), device), devices.send(absent, device))


def _padded(lists: Sequence[Sequence[int]]) -> tuple[Indices, NDArray[np.bool_]]:
    lengths = np.array([len(items) for items in lists])
    width = int(lengths.max())
    table = np.array([[*items, *[items[0]] * (width - len(items))] for items in lists], dtype=np.int64)
    return table, np.arange(width) < lengths[:, None]


def _keys(segments: list[Segment]) -> tuple[Indices, Indices]:
    """Cache slots and positions, each [segments, keys]. Padding has a position past every query's."""
    starts = np.array([[segment.start] for segment in segments])
    ends = np.array([[segment.end] for segment in segments])
    positions = starts + np.arange((ends - starts).max())
    is_real = positions < ends
    read = np.where(is_real, positions, starts)
    tables, _ = _padded([s.blocks[s.start // BLOCK_SIZE : (s.end - 1) // BLOCK_SIZE + 1] for s in segments])
    blocks = np.take_along_axis(tables, read // BLOCK_SIZE - starts // BLOCK_SIZE, axis=1)
    return blocks * BLOCK_SIZE + read % BLOCK_SIZE, np.where(is_real, positions, np.iinfo(np.int32).max)


def _mask(hidden: NDArray[np.bool_], group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Finite, because a window can hide a whole segment from some of its rows.
    mask = torch.zeros(hidden.shape, dtype=dtype, device=device)
    mask.masked_fill_(devices.send(hidden, device), torch.finfo(dtype).min)
    segments, rows, keys = hidden.shape
    return mask[:, None, :, None].expand(segments, 1, rows, group, keys).reshape(segments, 1, rows * group, keys)


def _parts(owners: Indices, tokens: int) -> tuple[Indices, NDArray[np.bool_]]:
    """Inverts `owners`, the token that each row of results belongs to, or -1."""
    by_token = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    counts = np.bincount(owners[by_token], minlength=tokens)
    ranks = np.arange(counts.max())
    is_real = ranks < counts[:, None]
    return by_token[(counts.cumsum() - counts)[:, None] + ranks * is_real], is_real


def has_fused_attention(device: torch.device) -> bool:
    """Whether torch has an attention kernel here that takes a mask and also returns the softmax's denominator."""
    return device.type == "cpu"


def _attend_bucket(
    bucket: Bucket, queries: Tensor, cache: Tensor, scale: float, softcap: float
) -> tuple[Tensor, Tensor]:
    """Outputs, [len(bucket.queries), dim], and the log of each one's softmax denominator."""
    kv_heads, key_dim = cache.shape[1], queries.shape[1]
    query = queries.index_select(0, bucket.queries).view(bucket.segments, -1, kv_heads, key_dim).transpose(1, 2)
    stored = cache.index_select(0, bucket.slots).view(bucket.segments, -1, *cache.shape[1:]).transpose(1, 2)
    key, value = stored[..., :key_dim], stored[..., key_dim:]  # [segments, kv_heads, keys, dim]
    if not softcap and has_fused_attention(cache.device) and key.shape == value.shape:
        output, log_mass = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(  # noqa: SLF001
            query, key, value, attn_mask=bucket.mask, scale=scale
        )
    else:
        output, log_mass = _plain_attention(query, key, value, bucket.mask, scale, softcap)
    return output.transpose(1, 2).reshape(-1, value.shape[-1]), log_mass.transpose(1, 2).reshape(-1)


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, softcap: float
) -> tuple[Tensor, Tensor]:
    scores = (query.float() * scale) @ key.float().mT
    if softcap:
        scores = (scores / softcap).tanh_() * softcap
    if mask is not None:
        scores += mask
    return scores.softmax(-1) @ value.float(), scores.logsumexp(-1)


def _merge(plan: Plan, sinks: Tensor | None, outputs: Sequence[Tensor], log_masses: Sequence[Tensor]) -> Tensor:
    """Weights each query's partial outputs by their share of its whole softmax: [tokens * heads, dim]."""
    output = torch.cat(list(outputs)) if len(outputs) > 1 else outputs[0]
    parts = output.index_select(0, plan.parts.view(-1))
    if plan.parts.shape[1] == 1 and sinks is None:
        return parts
    masses = torch.cat(list(log_masses)).take(plan.parts) + plan.absent
    if sinks is not None:  # one more part, whose output is zero
        masses = torch.cat([masses, sinks.repeat(len(masses) // len(sinks))[:, None]], 1)
    shares = masses.softmax(-1)[:, : plan.parts.shape[1]]
    return (parts.view(*shares.shape, -1) * shares[..., None]).sum(1)

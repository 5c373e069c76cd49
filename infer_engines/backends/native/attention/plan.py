"""The index tensors that carry out a step's segments. Built once a step, and used by every layer of the same kind."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.attention.segments import Segment, bucketed

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class LayerKind:
    heads: int
    kv_heads: int
    window: int | None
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
    buckets: list[Bucket]
    parts: Tensor  # [tokens * heads, most parts]: each query's results among the buckets', laid end to end
    absent: Tensor  # the same shape: -inf where a query has fewer parts


def build_plan(
    segments: list[Segment], positions: Sequence[int], block_size: int, kind: LayerKind, device: torch.device
) -> Plan:
    # Padding always repeats real rows and slots. A masked NaN from somebody else's slot would still spread.
    group = kind.heads // kind.kv_heads
    head_order = np.arange(kind.heads).reshape(kind.kv_heads, group).T.ravel()
    position_of = np.asarray(positions)
    buckets, owners = [], []
    for members in bucketed(segments):
        rows, is_real = _padded([segment.rows for segment in members])
        slots, key_positions = _keys(members, block_size)
        distance = position_of[rows][:, :, None] - key_positions[:, None, :]  # [segments, rows, keys]
        hidden = (distance < 0) | (distance >= kind.window) if kind.window else distance < 0
        queries = (rows[:, :, None] * kind.heads + head_order).ravel()
        mask = _mask(hidden, group, kind.dtype, device) if hidden.any() else None
        buckets.append(Bucket(len(members), _on(device, queries), _on(device, slots.ravel()), mask))
        owners.append(np.where(is_real, rows, -1).ravel())

    parts, is_real = _parts(np.concatenate(owners), len(positions))  # [tokens, most parts]
    parts = parts[:, None, :] * kind.heads + np.argsort(head_order)[None, :, None]
    absent = np.where(is_real, 0, -np.inf).astype(np.float32).repeat(kind.heads, axis=0)
    return Plan(buckets, _on(device, parts.reshape(absent.shape)), _on(device, absent))


def _padded(lists: Sequence[Sequence[int]]) -> tuple[Indices, NDArray[np.bool_]]:
    lengths = np.array([len(items) for items in lists])
    width = int(lengths.max())
    table = np.array([[*items, *[items[0]] * (width - len(items))] for items in lists], dtype=np.int64)
    return table, np.arange(width) < lengths[:, None]


def _keys(segments: list[Segment], block_size: int) -> tuple[Indices, Indices]:
    """Cache slots and positions, each [segments, keys]. Padding has a position past every query's."""
    starts = np.array([[segment.start] for segment in segments])
    ends = np.array([[segment.end] for segment in segments])
    positions = starts + np.arange((ends - starts).max())
    is_real = positions < ends
    read = np.where(is_real, positions, starts)
    tables, _ = _padded([s.blocks[s.start // block_size : (s.end - 1) // block_size + 1] for s in segments])
    blocks = np.take_along_axis(tables, read // block_size - starts // block_size, axis=1)
    return blocks * block_size + read % block_size, np.where(is_real, positions, np.iinfo(np.int32).max)


def _mask(hidden: NDArray[np.bool_], group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Finite, because a window can hide a whole segment from some of its rows.
    mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(
        _on(device, hidden), torch.finfo(dtype).min
    )
    segments, rows, keys = hidden.shape
    return mask[:, None, :, None].expand(segments, 1, rows, group, keys).reshape(segments, 1, rows * group, keys)


def _parts(owners: Indices, tokens: int) -> tuple[Indices, NDArray[np.bool_]]:
    """Inverts `owners`, the token that each row of results belongs to, or -1."""
    by_token = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    counts = np.bincount(owners[by_token], minlength=tokens)
    ranks = np.arange(counts.max())
    is_real = ranks < counts[:, None]
    return by_token[(counts.cumsum() - counts)[:, None] + ranks * is_real], is_real


def _on(device: torch.device, array: NDArray[np.generic]) -> Tensor:
    return devices.send(array, device)

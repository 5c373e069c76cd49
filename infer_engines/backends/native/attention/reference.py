"""Gathers each segment's keys from the pages, attends to them, and merges each query's parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.attention.metadata import PackedSpans
from infer_engines.backends.native.attention.plan import Bucket, LayerKind, Plan, build_plan
from infer_engines.backends.native.attention.segments import find_segments
from infer_engines.backends.native.scheduler import Span


class PlainAttender:
    def __init__(self, spans: Sequence[Span], packed: PackedSpans, cache: KVCache) -> None:
        self._spans = spans
        self._block_size = cache.block_size
        self._layers = iter(cache.layers)  # by order of call, which holds even where a model reuses a layer
        self._plans: dict[LayerKind, Plan] = {}
        self._positions = [position for span in spans for position in range(span.start, span.end)]
        self._slots = packed.slots.long()

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        _, heads, tokens, key_dim = query.shape
        cache = next(self._layers)
        cache.index_copy_(0, self._slots, torch.cat([key[0], value[0]], -1).transpose(0, 1).to(cache.dtype))
        plan = self._plan(LayerKind(heads, key.shape[1], options.get("sliding_window"), cache.dtype))
        queries = query[0].transpose(0, 1).reshape(-1, key_dim).to(cache.dtype)  # [tokens * heads, dim]
        scale = options.get("scaling") or key_dim**-0.5
        results = [_attend_bucket(bucket, queries, cache, scale, options.get("softcap")) for bucket in plan.buckets]
        return _merge(plan, *zip(*results, strict=True)).view(1, tokens, heads, -1).to(value.dtype)

    def _plan(self, kind: LayerKind) -> Plan:
        if kind not in self._plans:
            segments = find_segments(self._spans, self._positions, self._block_size, kind.window)
            self._plans[kind] = build_plan(segments, self._positions, self._block_size, kind, self._slots.device)
        return self._plans[kind]


def has_fused_attention(device: torch.device) -> bool:
    """Whether torch has an attention kernel here that takes a mask and also returns the softmax's denominator."""
    return device.type == "cpu"


def _attend_bucket(
    bucket: Bucket, queries: Tensor, cache: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Outputs, [len(bucket.queries), dim], and the log of each one's softmax denominator."""
    kv_heads, key_dim = cache.shape[1], queries.shape[1]
    query = queries.index_select(0, bucket.queries).view(bucket.segments, -1, kv_heads, key_dim).transpose(1, 2)
    stored = cache.index_select(0, bucket.slots).view(bucket.segments, -1, *cache.shape[1:]).transpose(1, 2)
    key, value = stored[..., :key_dim], stored[..., key_dim:]  # [segments, kv_heads, keys, dim]
    if softcap is None and has_fused_attention(cache.device) and key.shape == value.shape:
        output, log_mass = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            query, key, value, attn_mask=bucket.mask, scale=scale
        )
    else:
        output, log_mass = _plain_attention(query, key, value, bucket.mask, scale, softcap)
    return output.transpose(1, 2).reshape(-1, value.shape[-1]), log_mass.transpose(1, 2).reshape(-1)


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    scores = (query.float() * scale) @ key.float().mT
    if softcap is not None:
        scores = (scores / softcap).tanh_() * softcap
    if mask is not None:
        scores += mask
    return scores.softmax(-1) @ value.float(), scores.logsumexp(-1)


def _merge(plan: Plan, outputs: Sequence[Tensor], log_masses: Sequence[Tensor]) -> Tensor:
    """Weights each query's partial outputs by their share of its whole softmax: [tokens * heads, dim]."""
    output = torch.cat(list(outputs)) if len(outputs) > 1 else outputs[0]
    parts = output.index_select(0, plan.parts.view(-1))
    if plan.parts.shape[1] == 1:
        return parts
    shares = (torch.cat(list(log_masses)).take(plan.parts) + plan.absent).softmax(-1)
    return (parts.view(*shares.shape, -1) * shares[..., None]).sum(1)

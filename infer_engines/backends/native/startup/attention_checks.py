"""What each layer asks of its attention, and whether a kernel gives that."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.interface import AttentionKernel
from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import pack
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Span
from infer_engines.backends.native.startup.verdicts import MismatchError, NotNativeError, matmul_precision

_BLOCKS = 10
_TOLERANCES = {"float32": 1e-4, "tf32": 0.0125, "16 bits": 0.05}  # of the spread of the values
_KNOWN_TENSORS = {"position_ids", "cache_position", "logits_to_keep"}


class ShapeProbe:
    """Stands in for attention, to learn what each layer asks of it."""

    def __init__(self, config: Any) -> None:
        self.shapes: list[LayerShape] = []
        self._config = config

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if unknown := {name for name, option in options.items() if isinstance(option, Tensor)} - _KNOWN_TENSORS:
            raise NotNativeError(f"passes {', '.join(sorted(unknown))} to its attention")
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise NotNativeError("has attention that is not causal")
        # The short self-test would never reach the edge of a window that only the model's mask knows of.
        if "sliding_window" not in options and self._config_has_window(getattr(module, "layer_idx", 0)):
            raise NotNativeError("does not tell its attention function of its sliding window")
        sizes = query.shape[1], key.shape[1], key.shape[-1], value.shape[-1]
        self.shapes.append(LayerShape(*sizes, value.dtype, options.get("softcap")))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])

    def _config_has_window(self, layer: int) -> bool:
        if layer_types := getattr(self._config, "layer_types", None):
            return bool(layer_types[layer] == "sliding_attention")
        return bool(getattr(self._config, "sliding_window", None))


def _small_cache(shapes: Sequence[LayerShape], device: torch.device) -> KVCache:
    cache = KVCache(shapes, _BLOCKS, device)
    cache.allocate()
    return cache


def compare_attention(kernel: AttentionKernel, shape: LayerShape, device: torch.device) -> None:
    """On random numbers, which reach what a short sequence does not: many pages, a window's edge and the cap."""
    outputs = [
        torch.cat([*_attend_to_random(Runner(_small_cache([shape], device), each), shape)], 1).float()
        for each in (kernel, None)
    ]
    gaps = (outputs[0] - outputs[1]).std(-1) / outputs[1].std(-1)
    if not gaps.max() < _TOLERANCES[matmul_precision(device, shape.dtype)]:
        raise MismatchError("its attention differs from plain PyTorch's")


def _attend_to_random(runner: Runner, shape: LayerShape) -> Iterator[Tensor]:
    generator, device = torch.Generator().manual_seed(0), runner.cache.device
    sizes = (shape.heads, shape.key_dim), (shape.kv_heads, shape.key_dim), (shape.kv_heads, shape.value_dim)
    parent = scheduler.Sequence([0] * 90, 0, blocks=[7, 3, 5, 1, 9, 2])
    fork = scheduler.Sequence([0] * 90, 0, blocks=[7, 3, 4])  # on the parent's first two blocks
    for window, pieces in [
        (None, [(parent, 0, 70), (fork, 32, 37)]),
        (21, [(fork, 37, 38), (parent, 70, 89)]),
        (None, [(parent, 89, 90), (fork, 38, 39)]),
    ]:
        spans = [Span(sequence, start, end, end, []) for sequence, start, end in pieces]
        batch = pack(spans, runner.tile_tokens, device)
        query, key, value = (
            torch.randn(1, len(batch.slots), *size, generator=generator, device="cpu")
            .to(device, shape.dtype)
            .transpose(1, 2)
            for size in sizes
        )
        options = {"sliding_window": window, "softcap": shape.softcap and 2.0}
        yield runner.attention(spans, batch).attend(nn.Identity(), query, key, value, options)

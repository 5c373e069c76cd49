"""What each layer asks of its attention, and whether a kernel gives that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.interface import AttentionKernel, window_of
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.attention.splits import SPLIT
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Span
from infer_engines.backends.native.startup.verdicts import MismatchError, NotNativeError, matmul_precision
from infer_engines.backends.native.window import FULL

_BLOCKS = 10
_TOLERANCES = {"float32": 1e-4, "tf32": 0.0125, "16 bits": 0.05}  # of the spread of the values
_KNOWN_TENSORS = {"position_ids", "cache_position", "logits_to_keep", "s_aux"}


class ShapeProbe:
    """Stands in for attention, to learn what each layer asks of it."""

    def __init__(self, config: Any, max_model_len: int) -> None:
        self.shapes: list[LayerShape] = []
        self._config = config
        self._max_model_len = max_model_len

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if unknown := {name for name, option in options.items() if isinstance(option, Tensor)} - _KNOWN_TENSORS:
            raise NotNativeError(f"passes {', '.join(sorted(unknown))} to its attention")
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise NotNativeError("has attention that is not causal")
        # The short self-test would never reach the edge of a window that only the model's mask knows of.
        layer_type = self._layer_type(getattr(module, "layer_idx", 0))
        if layer_type == "sliding_attention" and "sliding_window" not in options:
            raise NotNativeError("does not tell its attention function of its sliding window")
        if layer_type == "chunked_attention" and not options["attention_chunk_size"]:
            raise NotNativeError("does not tell its attention function of its chunks")
        # Nor would it reach the length at which this scale, which goes by the index in the row, leaves 1.
        if getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", False):
            raise NotNativeError("scales its queries by the length of its cache (attn_temperature_tuning)")
        sizes = query.shape[1], key.shape[1], key.shape[-1], value.shape[-1]
        has_sinks, window = options.get("s_aux") is not None, window_of(options)
        window = window if window.size < self._max_model_len else FULL  # or no sequence would pass a block
        self.shapes.append(LayerShape(*sizes, value.dtype, options.get("softcap"), has_sinks, window))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])

    def _layer_type(self, layer: int) -> str:
        if layer_types := getattr(self._config, "layer_types", None):
            return str(layer_types[layer])
        return "sliding_attention" if getattr(self._config, "sliding_window", None) else "full_attention"


def _small_cache(shapes: Sequence[LayerShape], device: torch.device) -> KVCache:
    cache = KVCache(shapes, _BLOCKS, device)
    cache.allocate()
    return cache


def compare_attention(kernel: AttentionKernel, shape: LayerShape, device: torch.device) -> None:
    """On random numbers, which reach what a short sequence does not: splits, prefixes, windows, the cap and sinks."""
    shape = replace(shape, window=FULL)  # which keeps every key, so that each step can try another window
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
    group = _long_group()
    # As large as the scores' whole mass, so that a sink which is left out or another head's shows.
    sinks = (3 + torch.randn(shape.heads, generator=generator, device="cpu")).to(device) if shape.has_sinks else None
    for window, pieces in [
        ({}, [(parent, 0, 50), (fork, 32, 37)]),
        ({"sliding_window": 21}, [(fork, 37, 38), (parent, 50, 69)]),
        ({"attention_chunk_size": 37}, [(fork, 38, 39), (parent, 69, 89)]),
        ({}, [(parent, 89, 90), (fork, 39, 40)]),
        ({}, [*((each, each.computed, each.computed + 1) for each in group), (fork, 40, 48)]),
        ({"sliding_window": 2 * SPLIT - 99}, [(each, each.computed + 1, each.computed + 2) for each in group]),
    ]:
        spans = [Span(sequence, start, end, end, []) for sequence, start, end in pieces]
        batch = runner.packer.pack(spans)
        query, key, value = (
            torch.randn(1, len(batch.slots), *size, generator=generator, device="cpu")
            .to(device, shape.dtype)
            .transpose(1, 2)
            for size in sizes
        )
        options = window | {"softcap": shape.softcap and 2.0, "s_aux": sinks}
        yield runner.attention(spans, batch).attend(nn.Identity(), query, key, value, options)


def _long_group() -> list[scheduler.Sequence]:
    """Two samples of a prompt, and one that shares less. They repeat the parent's blocks, which spares a prefill."""
    third = SPLIT // BLOCK_SIZE // 3
    system = [7] * third
    prompt = system + [3] * 3 * third
    tables = prompt + [5] * 3 * third + [0], prompt + [1] * 3 * third + [6], system + [9] * 3 * third + [8]
    return [
        scheduler.Sequence([0] * len(table) * BLOCK_SIZE, 0, blocks=table, computed=(len(table) - 1) * BLOCK_SIZE)
        for table in tables
    ]

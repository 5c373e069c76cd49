"""Short runs at load, which show whether paged attention and a choice of kernels give the model's own numbers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn

from infer_engines.backends.base import ModelInfo
from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.interface import AttentionKernel, use_paged_attention_
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import pack
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.runner import Runner, forward, inference_on
from infer_engines.backends.native.scheduler import Scheduler, Span
from infer_engines.models.info import fixed_rope_length
from infer_engines.models.local import LocalModel

OLDEST_TRANSFORMERS = "4.53"  # earlier ones build a mask for every attention function, or cannot register one
LENGTH = BLOCK_SIZE + 4

_BLOCKS = 10
_DECODED = 4
# Of the spread of the values. Rounding stays far below these; a wrong position or a leak between sequences does not.
_LOGIT_TOLERANCES = {"float32": 1e-3, "tf32": 0.04, "16 bits": 0.15}
_ATTENTION_TOLERANCES = {"float32": 1e-4, "tf32": 0.0125, "16 bits": 0.05}
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_KNOWN_TENSORS = {"position_ids", "cache_position", "logits_to_keep"}


class NotNativeError(Exception):
    """Says why, as the end of a sentence about the model."""


def inspect_model(model: LocalModel, info: ModelInfo) -> list[LayerShape]:
    """The shape of each layer's keys and values, if paged attention gives this model's own logits."""
    view = model.view()
    _check_declarations(view, info)
    probe = _ShapeProbe(view.config.get_text_config())
    with inference_on(model.device):
        try:
            positions = torch.arange(2, device=model.device)
            forward(use_paged_attention_(view), probe, torch.zeros_like(positions), positions, positions[1:])
            if not probe.shapes:
                raise NotNativeError("never calls a registered attention function")
            compare_logits(Runner(small_cache(probe.shapes, model.device)), view, model, info)
        except MismatchError as error:
            raise NotNativeError("gives other logits with paged attention than with its own") from error
        except (TypeError, KeyError, AttributeError, IndexError, ValueError, RuntimeError) as error:
            raise NotNativeError(f"fails with paged attention ({type(error).__name__}: {error})") from error
    return probe.shapes


def _check_declarations(view: Any, info: ModelInfo) -> None:
    config = view.config.get_text_config()
    if Version(version := transformers.__version__) < Version(OLDEST_TRANSFORMERS):
        raise NotNativeError(f"needs transformers {OLDEST_TRANSFORMERS} or later for paged attention, not {version}")
    if info.is_encoder_decoder:
        raise NotNativeError("is an encoder-decoder model")
    if getattr(view, "_is_stateful", False):
        raise NotNativeError("has state-space or recurrent layers")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise NotNativeError(f"has layers of type {', '.join(sorted(others))}")
    if not getattr(view, "_supports_attention_backend", False):
        raise NotNativeError("does not take a custom attention function in this version of transformers")
    if (fixed := fixed_rope_length(config)) and info.max_model_len > fixed:
        raise NotNativeError(f"changes its rotary embedding past {fixed} tokens, and max_model_len is above that")


class _ShapeProbe:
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


class MismatchError(Exception):
    pass


def small_cache(shapes: Sequence[LayerShape], device: torch.device) -> KVCache:
    cache = KVCache(shapes, _BLOCKS, device)
    cache.allocate()
    return cache


def matmul_precision(device: torch.device, dtype: torch.dtype) -> str:
    """What torch rounds a matmul's operands to, which a trainer may have lowered for the whole process.

    It is measured, because several switches and environment variables set it, and a device may ignore them all.
    """
    if dtype != torch.float32:
        return "16 bits"
    x, weight = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    exact = x.double() @ weight.double().T
    error = (nn.functional.linear(x.to(device), weight.to(device)).cpu() - exact).norm() / exact.norm()
    # It is 3e-7 in float32, 3e-4 in TF32, or 8e-4 if that truncates, and 2e-3 in bfloat16.
    return "float32" if error < 1e-5 else "tf32" if error < 1.5e-3 else "16 bits"


def compare_logits(runner: Runner, view: Any, model: LocalModel, info: ModelInfo) -> None:
    """A short sequence must give the logits that it gives alone: behind another, in two chunks, and then decoding."""
    length = min(LENGTH, info.max_model_len)
    spread = [step * (info.vocab_size // 2) // (2 * length) for step in range(2 * length)]
    token_ids, neighbour = spread[1::2], spread[::2]
    queue = Scheduler(BlockAllocator(runner.cache.num_blocks, BLOCK_SIZE), 2, max_batch_tokens=length + length // 2)
    queue.add(first := scheduler.Sequence(neighbour, logits_from=length - 1))
    queue.add(second := scheduler.Sequence(token_ids[: max(length - _DECODED, length // 2 + 1)], logits_from=0))
    steps = [runner.run(view, queue.schedule().spans)[1:].clone()]
    queue.remove(first)
    while second.computed < length:
        if second.computed == len(second.token_ids):
            second.token_ids.append(token_ids[second.computed])
        steps.append(runner.run(view, queue.schedule().spans).clone())

    input_ids = torch.tensor([token_ids], device=model.device)
    plain = model.view()(
        input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, return_dict=True
    )
    tolerance = _LOGIT_TOLERANCES[matmul_precision(model.device, model.dtype)]
    steps[2:] = [torch.cat(steps[2:])] if steps[2:] else []
    for ours, theirs in zip(steps, plain.logits[0].float().split(list(map(len, steps))), strict=True):
        # The median, because in 16 bits a tie between experts can send one token another way.
        gap = ((ours - theirs).nan_to_num().std(-1) / theirs.nan_to_num().std(-1)).median()
        if gap > tolerance or (ours.isnan().any() and not theirs.isnan().any()):
            raise MismatchError("its logits are not the model's own")


def compare_attention(kernel: AttentionKernel, shape: LayerShape, device: torch.device) -> None:
    """On random numbers, which reach what a short sequence does not: many pages, a window's edge and the cap."""
    outputs = [
        torch.cat([*_attend_to_random(Runner(small_cache([shape], device), each), shape)], 1).float()
        for each in (kernel, None)
    ]
    gaps = (outputs[0] - outputs[1]).std(-1) / outputs[1].std(-1)
    if not gaps.max() < _ATTENTION_TOLERANCES[matmul_precision(device, shape.dtype)]:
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

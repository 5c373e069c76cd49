"""Finds out whether the native engine can run a model, by asking it and then by trying it."""

from typing import Any

import torch
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.backends.base import ModelInfo
from infer_engines.backends.native.attention import KVCache, LayerShape
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.runner import forward, run_spans, use_paged_attention_
from infer_engines.backends.native.scheduler import Scheduler, Sequence
from infer_engines.models.info import fixed_rope_length
from infer_engines.models.local import LocalModel

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_KNOWN_TENSORS = {"position_ids", "cache_position", "logits_to_keep"}
# Of the spread of the logits. Rounding stays far below these; a wrong position or a leak between sequences does not.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.15


class NotNativeError(Exception):
    """Says why, as the end of a sentence about the model."""


def inspect_model(model: LocalModel, info: ModelInfo) -> list[LayerShape]:
    """The shape of each layer's keys and values, if paged attention gives this model's own logits."""
    view = model.view()
    _check_declarations(view, info)
    recorder = _Recorder(view.config.get_text_config())
    with torch.inference_mode(), devices.activate(model.device):
        try:
            forward(use_paged_attention_(view), recorder, [0, 0], [0, 1], [1])
            if not recorder.shapes:
                raise NotNativeError("never calls a registered attention function")
            _compare_with_plain_forward(view, model, recorder.shapes, info)
        except (TypeError, KeyError, AttributeError, IndexError, ValueError, RuntimeError) as error:
            raise NotNativeError(f"fails with paged attention ({type(error).__name__}: {error})") from error
    return recorder.shapes


def _check_declarations(view: Any, info: ModelInfo) -> None:
    config = view.config.get_text_config()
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


class _Recorder:
    """Stands in for attention, to learn what each layer asks of it."""

    def __init__(self, config: Any) -> None:
        self.shapes: list[LayerShape] = []
        self._config = config

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if unknown := {name for name, option in options.items() if isinstance(option, Tensor)} - _KNOWN_TENSORS:
            raise NotNativeError(f"passes {', '.join(sorted(unknown))} to its attention")
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise NotNativeError("has attention that is not causal")
        # A short trial would never reach the edge of a window that only the model's mask knows of.
        if "sliding_window" not in options and self._config_has_window(getattr(module, "layer_idx", 0)):
            raise NotNativeError("does not tell its attention function of its sliding window")
        self.shapes.append(LayerShape(key.shape[1], key.shape[-1], value.shape[-1], value.dtype))
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])

    def _config_has_window(self, layer: int) -> bool:
        if layer_types := getattr(self._config, "layer_types", None):
            return bool(layer_types[layer] == "sliding_attention")
        return bool(getattr(self._config, "sliding_window", None))


def _compare_with_plain_forward(view: Any, model: LocalModel, shapes: list[LayerShape], info: ModelInfo) -> None:
    """A short sequence, packed behind another and split over two steps, must give the logits that it gives alone."""
    length = min(12, info.max_model_len)
    spread = [step * (info.vocab_size // 2) // (2 * length) for step in range(2 * length)]
    token_ids, neighbour = spread[1::2], spread[::2]
    allocator = BlockAllocator(num_blocks=4, block_size=length)
    cache = KVCache(shapes, allocator.num_blocks, allocator.block_size, model.device)
    scheduler = Scheduler(allocator, max_num_seqs=2, max_batch_tokens=length + length // 2)
    scheduler.add(first := Sequence(neighbour, logits_from=length - 1))
    scheduler.add(Sequence(token_ids, logits_from=0))
    early = run_spans(view, cache, scheduler.schedule().spans)[1:]
    scheduler.remove(first)
    late = run_spans(view, cache, scheduler.schedule().spans)

    input_ids = torch.tensor([token_ids], device=model.device)
    plain = model.view()(
        input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, return_dict=True
    )
    tolerance = _FLOAT32_TOLERANCE if model.dtype == torch.float32 else _HALF_TOLERANCE
    for ours, theirs in zip((early, late), plain.logits[0].float().split([len(early), len(late)]), strict=True):
        # The median, because in 16 bits a tie between experts can send one token another way.
        gap = ((ours - theirs).nan_to_num().std(-1) / theirs.nan_to_num().std(-1)).median()
        if gap > tolerance or (ours.isnan().any() and not theirs.isnan().any()):
            raise NotNativeError("gives other logits with paged attention than with its own")

"""Finds out whether the native engine can run a model, by asking it and then by trying it."""

from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.backends.base import ModelInfo
from infer_engines.backends.native.attention.interface import use_paged_attention_
from infer_engines.backends.native.attention.kv_cache import LayerShape
from infer_engines.backends.native.runner import Runner, forward, inference_on
from infer_engines.backends.native.startup import self_test
from infer_engines.models.info import fixed_rope_length
from infer_engines.models.local import LocalModel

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
            self_test.compare_logits(Runner(self_test.small_cache(probe.shapes, model.device)), view, model, info)
        except self_test.MismatchError as error:
            raise NotNativeError("gives other logits with paged attention than with its own") from error
        except (TypeError, KeyError, AttributeError, IndexError, ValueError, RuntimeError) as error:
            raise NotNativeError(f"fails with paged attention ({type(error).__name__}: {error})") from error
    return probe.shapes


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

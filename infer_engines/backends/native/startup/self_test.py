"""Short runs at load, which show whether paged attention and a choice of kernels give the model's own numbers."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from packaging.version import Version

from infer_engines.backends.base import ModelInfo
from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.interface import use_paged_attention_
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.runner import Runner, forward, inference_on
from infer_engines.backends.native.scheduler import Scheduler
from infer_engines.backends.native.startup.attention_checks import ShapeProbe
from infer_engines.backends.native.startup.verdicts import MismatchError, NotNativeError, matmul_precision
from infer_engines.models.info import fixed_rope_length
from infer_engines.models.local import LocalModel

OLDEST_TRANSFORMERS = "4.53"  # earlier ones build a mask for every attention function, or cannot register one
LENGTH = BLOCK_SIZE + 4

_BLOCKS = 10
_DECODED = 4
# Of the spread of the values. Rounding stays far below these; a wrong position or a leak between sequences does not.
_LOGIT_TOLERANCES = {"float32": 1e-3, "tf32": 0.04, "16 bits": 0.15}
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


def inspect_model(model: LocalModel, info: ModelInfo) -> list[LayerShape]:
    """The shape of each layer's keys and values, if paged attention gives this model's own logits."""
    view = model.view()
    _check_declarations(view, info)
    probe = ShapeProbe(view.config.get_text_config())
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


def small_cache(shapes: Sequence[LayerShape], device: torch.device) -> KVCache:
    cache = KVCache(shapes, _BLOCKS, device)
    cache.allocate()
    return cache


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

"""Short runs at load, which show whether paged attention and a choice of kernels give the model's own numbers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

from infer_engines.backends.base import ModelInfo
from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.runner import Runner, forward, inference_on, prepare_for_batches_, scheduler_for
from infer_engines.backends.native.startup.attention_checks import ShapeProbe
from infer_engines.backends.native.startup.verdicts import MismatchError, NotNativeError, matmul_precision
from infer_engines.backends.native.state.cache import StateCache
from infer_engines.backends.native.state.layout import StateLayout, find_layout
from infer_engines.models.info import fixed_rope_length
from infer_engines.models.local import LocalModel

OLDEST_TRANSFORMERS = "4.53"  # earlier ones build a mask for every attention function, or cannot register one
LENGTH = BLOCK_SIZE + 4

_BLOCKS = 10
_STATES = 8
_DECODED = 5
# Of the spread of the values. Rounding stays far below these; a wrong position or a leak between sequences does not.
_LOGIT_TOLERANCES = {"float32": 1e-3, "tf32": 0.04, "16 bits": 0.15}
_PAGED_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "attention",
    "hybrid",
    "hybrid_sliding",
}


def inspect_model(model: LocalModel, info: ModelInfo) -> tuple[list[LayerShape], StateLayout | None]:
    """Each paged layer's shape and what else a sequence keeps, if the engine gives this model's own logits."""
    view = model.view()
    _check_declarations(view, info)
    probe = ShapeProbe(view.config.get_text_config(), info.max_model_len)
    with inference_on(model.device):
        try:
            states = find_layout(model.view(), model.dtype)
            _check_layers(view, states)
            runner = Runner(small_cache([], states, model.device))
            queue = scheduler_for(runner.cache, 1, 2)
            queue.add(scheduler.Sequence([0, 0], logits_from=1))
            positions = torch.arange(2, device=model.device)
            with runner.advancing_states(queue.schedule().spans):
                prepare_for_batches_(view, states, lambda view: None)
                forward(view, probe, torch.zeros_like(positions), positions, positions[1:])
            if len(probe.shapes) < (len(states.paged_layers) if states else 1):
                raise NotNativeError("never calls a registered attention function")
            compare_logits(Runner(small_cache(probe.shapes, states, model.device)), view, model, info)
        except MismatchError as error:
            raise NotNativeError("gives other logits with paged attention than with its own") from error
        except (TypeError, LookupError, AttributeError, AssertionError, ImportError, ValueError, RuntimeError) as error:
            raise NotNativeError(f"fails with paged attention ({type(error).__name__}: {error})") from error
    return probe.shapes, states


def _check_declarations(view: Any, info: ModelInfo) -> None:
    if Version(version := transformers.__version__) < Version(OLDEST_TRANSFORMERS):
        raise NotNativeError(f"needs transformers {OLDEST_TRANSFORMERS} or later for paged attention, not {version}")
    if info.is_encoder_decoder:
        raise NotNativeError("is an encoder-decoder model")
    if (fixed := fixed_rope_length(view.config.get_text_config())) and info.max_model_len > fixed:
        raise NotNativeError(f"changes its rotary embedding past {fixed} tokens, and max_model_len is above that")


def _check_layers(view: Any, states: StateLayout | None) -> None:
    """A short sequence would not show what an unknown kind of attention does to a long one."""
    if not all(mixer.tensors for mixer in states.recurrent) if states else getattr(view, "_is_stateful", False):
        raise NotNativeError("keeps a state outside the layers of transformers' cache")
    layer_types = getattr(view.config.get_text_config(), "layer_types", None) or ()
    paged = {kind for index, kind in enumerate(layer_types) if states is None or index in states.paged_layers}
    if others := paged - _PAGED_LAYER_TYPES:
        raise NotNativeError(f"has layers of type {', '.join(sorted(others))}")
    if states is None and not getattr(view, "_supports_attention_backend", False):
        raise NotNativeError("does not take a custom attention function in this version of transformers")


def small_cache(shapes: Sequence[LayerShape], states: StateLayout | None, device: torch.device) -> KVCache:
    cache = KVCache(shapes, _BLOCKS, device, StateCache(states, device, lambda blocks: _STATES) if states else None)
    cache.allocate()
    return cache


def compare_logits(runner: Runner, view: Any, model: LocalModel, info: ModelInfo) -> None:
    """Three short texts must give the logits that each gives in one plain pass."""
    texts, prompt = sample_texts(min(LENGTH, info.max_model_len), info.vocab_size)
    found = run_together(runner, view, texts, prompt)
    input_ids = torch.tensor(texts, device=model.device)
    plain = model.view()(
        input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, return_dict=True
    )
    tolerance = _LOGIT_TOLERANCES[matmul_precision(model.device, model.dtype)]
    for (text, _), by_position in found.items():
        ours, theirs = torch.stack([*by_position.values()]), plain.logits[text, [*by_position]].float()
        # The median, because in 16 bits a tie between experts can send one token another way.
        gap = ((ours - theirs).nan_to_num().std(-1) / theirs.nan_to_num().std(-1)).median()
        if gap > tolerance or (ours.isnan().any() and not theirs.isnan().any()):
            raise MismatchError("its logits are not the model's own")


def sample_texts(length: int, vocab_size: int) -> tuple[list[list[int]], int]:
    """Three texts, and the length of the prompt that the last two share."""
    prompt = max(length - _DECODED, length // 2 + 1)
    spread = [step * (vocab_size // 2) // (3 * length) for step in range(3 * length)]
    return [spread[::3], spread[1::3], spread[1::3][:prompt] + spread[2::3][prompt:]], prompt


def run_together(
    runner: Runner, view: Any, texts: list[list[int]], prompt: int
) -> dict[tuple[int, int | None], dict[int, Tensor]]:
    """The second text is prefilled in two chunks behind the first, the third forks from it, and then all decode.

    The logits come by text, by the start of their chunk or None for decoding, and by position.
    """
    shared, shorter = tuple(texts[1][:prompt]), max(prompt * 2 // 3, 1)
    sequences = [
        scheduler.Sequence(texts[0][:shorter], logits_from=0),
        scheduler.Sequence([*shared], logits_from=0, prompt=shared),
        scheduler.Sequence([*shared], logits_from=prompt - 1, prompt=shared),
    ]
    queue = scheduler_for(runner.cache, len(sequences), max_batch_tokens=max(shorter + prompt // 2, 3))
    for sequence in sequences:
        queue.add(sequence)
    found: dict[tuple[int, int | None], dict[int, Tensor]] = defaultdict(dict)
    while sequences[1].computed < len(texts[1]):
        step = queue.schedule()
        runner.cache.copy_blocks(step)
        rows = iter(runner.run(view, step.spans).clone())
        for span in step.spans:
            stage = sequences.index(span.sequence), span.start if span.end - span.start > 1 else None
            found[stage] |= {position: next(rows) for position in range(span.logits_from, span.end)}
        for sequence, text in zip(sequences, texts, strict=True):
            if sequence.computed == len(sequence.token_ids) < len(text):
                sequence.token_ids.append(text[sequence.computed])
            elif sequence.computed == len(text) and sequence is not sequences[1]:
                queue.remove(sequence)
    return {stage: logits for stage, logits in found.items() if logits}

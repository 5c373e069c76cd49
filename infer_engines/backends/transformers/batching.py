"""Decides which rows may share a call of `generate`, so that each gets the logits that it has alone.

A short trial finds a model that ignores its mask or its position ids, lets padding into its state, or mixes up the
states of its rows. It cannot find what begins after thousands of tokens, so a model with the means for that is never
padded.
"""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, LogitsProcessorList

from infer_engines import devices
from infer_engines.backends.base import ModelInfo
from infer_engines.backends.transformers.padding import model_inputs
from infer_engines.logs import logger
from infer_engines.weights.trees import install_

# These treat a long input as they do a short one. Another kind may group or select tokens by their column in the batch.
_UNIFORM_LAYERS = {
    *("full_attention", "sliding_attention", "attention", "mlp", "moe"),
    *("linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"),
}
# The same, for a config that lists no layer types.
_GROUPING_FIELDS = ("attention_chunk_size", "block_size", "global_block_size", "index_topk", "keep_window_size")
_SHORT, _LONG, _STEPS = 3, 20, 3  # tokens of a trial
# Gaps in 16 bits, of the spread of the logits. Another row's state shows far more than a little padding does.
_LEAKED, _MIXED_UP = 0.05, 0.15


class Batching:
    """Each trial runs when its answer is first needed, on a view of its own, which it may change."""

    def __init__(self, new_view: Callable[[], Any], info: ModelInfo) -> None:
        self._new_view = new_view
        self._info = info
        length = max(min(_LONG, info.max_model_len - _STEPS), _SHORT + 1)
        self._pad_id, *self._long = (step * (info.vocab_size // 2) // (length + 1) for step in range(1, length + 2))
        self._short, self._answer = self._long[-_SHORT:], self._long[:_STEPS]

    @cached_property
    def can_batch(self) -> bool:
        return self._decide(self._why_not_batched, "its samples run one at a time")

    @cached_property
    def can_pad(self) -> bool:
        return self._decide(self._why_not_padded, "only prompts of the same length share a batch")

    @cached_property
    def can_cache_beams(self) -> bool:
        return self._decide(self._why_beams_lose_state, "its beam search runs without a cache")

    def _decide(self, find_obstacle: Callable[[Any], str | None], otherwise: str) -> bool:
        view = self._new_view()
        try:
            with torch.inference_mode(), devices.activate(view.device):
                obstacle = find_obstacle(view)
        except (MemoryError, torch.OutOfMemoryError):
            raise  # it says nothing of the model, so the next batch tries again
        except Exception as error:  # each architecture has errors of its own
            obstacle = f"fails a trial ({type(error).__name__}: {error})"
        if obstacle:
            logger.info("%s %s, so %s.", self._info.name, obstacle, otherwise)
        return obstacle is None

    def _why_not_batched(self, view: Any) -> str | None:
        if _has_only_attention(view) or self._is_as_alone(view, [self._short, self._long[:_SHORT]], _MIXED_UP):
            return None
        return "gives other logits in a batch than alone"

    def _why_beams_lose_state(self, view: Any) -> str | None:
        if _has_only_attention(view) or self._is_as_alone(view, [self._short], _MIXED_UP, beams=2):
            return None
        return "has a state that does not follow its beam"

    def _why_not_padded(self, view: Any) -> str | None:
        config = view.config.get_text_config()
        if others := _layer_types(view) - _UNIFORM_LAYERS:
            return f"has layers of type {', '.join(sorted(others))}"
        for field in _GROUPING_FIELDS:
            if getattr(config, field, None):
                return f"groups or selects tokens by {field}"
        if type(view).__module__.startswith("transformers_modules."):
            return "runs code of its own, which may count padding as positions in a long input"
        counters = []
        if not self._info.is_encoder_decoder:  # an encoder is padded on the right, where a column is a position
            if view.dtype != torch.float32 and "position_ids" not in inspect.signature(view.forward).parameters:
                return "takes no position ids"  # rounding could hide the shift from the trial
            counters = _watch_cache_length_(view)
        passes = partial(self._is_as_alone, view, [self._short, self._long], _LEAKED)
        if not passes() or (_shift_biases_and_positions_(view) and not passes()):
            return "gives other logits with padding than without"
        return f"takes positions from the length of its cache, in {counters[0]}" if counters else None

    def _is_as_alone(self, view: Any, prompts: list[list[int]], in_16_bits: float, beams: int = 1) -> bool:
        alone, together = self._logits(view, prompts[:1], 1), self._logits(view, prompts, beams)
        gaps = (together - alone).std(-1) / alone.std(-1)
        if view.dtype == torch.float32:
            return bool(gaps.max() <= (1e-4 if view.device.type == "cpu" else 1e-2))  # an accelerator may use TF32
        # The median, because in 16 bits a tie between experts can send one token another way.
        return bool((gaps[-1] if beams > 1 else gaps.median()) <= in_16_bits)

    def _logits(self, view: Any, prompts: list[list[int]], beams: int) -> Tensor:
        """[steps, vocab] of the first prompt, as `generate` is made to give it the trial's answer."""
        steps: list[Tensor] = []

        def force_answer(input_ids: Tensor, logits: Tensor) -> Tensor:
            step, forced = len(steps), torch.full_like(logits, -1e4)
            if beams == 1:
                row, forced[:, self._answer[step]] = 0, 0
            else:  # the answer is the second beam after one token, and the first after two
                row = step % 2
                forced[row, self._answer[step]], forced[row, self._pad_id] = -1, -2 * row
            steps.append(logits[row].float().nan_to_num(nan=torch.nan, neginf=0))  # some models ban ids
            return forced

        start_id = self._pad_id if self._info.is_encoder_decoder else None
        decoded = prompts if start_id is None else [[start_id]] * len(prompts)
        config = GenerationConfig(max_new_tokens=_STEPS, num_beams=beams, do_sample=False, use_cache=True)
        config.update(pad_token_id=self._pad_id, decoder_start_token_id=start_id)
        inputs = model_inputs(view, prompts, decoded, self._pad_id)
        view.generate(**inputs, generation_config=config, logits_processor=LogitsProcessorList([force_answer]))
        return torch.stack(steps)


def _layer_types(view: Any) -> set[str]:
    return set(getattr(view.config.get_text_config(), "layer_types", None) or ())


def _has_only_attention(view: Any) -> bool:
    """Its only state is then keys and values, which transformers' own cache keeps for each row."""
    is_plain = getattr(view, "_supports_attention_backend", False) and not getattr(view, "_is_stateful", False)
    return is_plain and _layer_types(view) <= {"full_attention", "sliding_attention"}


def _shift_biases_and_positions_(view: nn.Module) -> bool:
    """Whether it has any. Until it is trained, a bias of zero or a table of rotations can hide what padding does."""
    generator = torch.Generator().manual_seed(0)
    found = {name: each for name, each in view.named_parameters() if name.endswith((".bias", "positions.weight"))}
    for name, tensor in found.items():
        install_(view, name, tensor + torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor) / 2)
    return bool(found)


def _watch_cache_length_(view: nn.Module) -> list[str]:
    """Fills with the attention modules that ask for the cache's length, which counts padding, as Llama 4's do."""
    counters: list[str] = []
    caches: list[Any] = []

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for cache in (value for value in (*args, *kwargs.values()) if isinstance(value, Cache)):

            def get_seq_length(*given: Any, cache: Any = cache, **named: Any) -> Any:
                counters.append(type(module).__name__)
                return type(cache).get_seq_length(cache, *given, **named)

            vars(cache)["get_seq_length"] = get_seq_length
            caches.append(cache)

    def leave(*_: object) -> None:
        while caches:
            vars(caches.pop()).pop("get_seq_length", None)

    for module in view.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(enter, with_kwargs=True)
            module.register_forward_hook(leave)
    return counters

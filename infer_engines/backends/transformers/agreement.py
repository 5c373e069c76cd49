"""Short trials of whether `generate` gives the logits of one forward pass, which are those that a trainer computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList

from infer_engines import devices
from infer_engines.backends.base import GenerateJob, Job, ModelInfo
from infer_engines.errors import UnsupportedError
from infer_engines.logs import logger

_LENGTH, _STEPS, _WINDOW = 20, 4, 8  # tokens of a trial
_WINDOW_FIELDS = ("sliding_window", "keep_window_size")
_POSITION_INPUTS = ("position_ids", "cache_position")


class Agreement:
    """Each trial has a view of its own, whose windows it narrows. `longest` is the most tokens that it may use."""

    def __init__(self, new_view: Callable[[], Any], info: ModelInfo, longest: int) -> None:
        self._new_view = new_view
        self._info = info
        self._length = min(_LENGTH, longest)
        self._applies = self._length > _STEPS + 1 and not info.is_encoder_decoder
        self._is_causal = True
        self._can_cache: bool | None = None if self._applies else True

    def run_trials(self) -> None:
        """At load, where an error is the architecture's own, and not a passing one that would cost the cache."""
        if not self._applies:
            return
        try:
            self._is_causal = self._agrees(_by_shorter_pass)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # it may need more than ids. If not, its requests will fail with the same error
            self._can_cache = True
            return
        try:
            self._can_cache = not self._is_causal or self._try_cache()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self._can_cache = self._give_up_cache(f"fails in generate ({type(error).__name__}: {error})")

    def check(self, job: Job) -> None:
        if not self._is_causal and (not isinstance(job, GenerateJob) or job.decoding.logprobs_mode):
            raise UnsupportedError(
                f"{self._info.name} lets later tokens change the logits of earlier ones, so no forward pass gives the "
                "logprobs of its samples: it can only generate without logprobs"
            )

    @property
    def can_cache(self) -> bool:
        if self._can_cache is None:
            self._can_cache = self._try_cache()
        return self._can_cache

    def _try_cache(self) -> bool:
        return self._agrees(_by_generate) or self._give_up_cache(
            "gives other logits in generate than in a forward pass"
        )

    def _give_up_cache(self, obstacle: str) -> bool:
        logger.warning("%s %s, so it runs without a cache, which is much slower.", self._info.name, obstacle)
        return False

    def _agrees(self, compute: Callable[[Any, Tensor], tuple[Tensor, slice]]) -> bool:
        view = self._new_view()
        _narrow_windows_(view, self._info.max_model_len)
        # Some ids repeat, as in any text, since a model that selects tokens then meets ties.
        ids = [(1 + step * step % 11) * (self._info.vocab_size // 2) // 12 for step in range(self._length)]
        with torch.inference_mode(), devices.activate(view.device), torch.autocast(view.device.type, enabled=False):
            input_ids = torch.tensor([ids], device=view.device)
            found, positions = compute(view, input_ids)
            ours, theirs = (_finite(logits) for logits in (found, _forward(view, input_ids)[positions]))
        gaps = (ours - theirs).std(-1) / theirs.std(-1)
        if view.dtype != torch.float32 or getattr(view, "is_quantized", False):
            return not gaps.median() > 0.15  # a tie between experts can send one token another way
        if view.device.type != "cpu":
            return not gaps.median() > 0.04  # it may use TF32
        return not gaps.max() > 1e-3


def forward_whole_sequences_(view: Any) -> None:
    """Has `generate` call the model as a trainer does: on all the ids, with no cache and no positions."""

    def prepare_inputs(input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> dict[str, Any]:
        kept = {name: value for name, value in kwargs.items() if isinstance(value, Tensor) or name == "logits_to_keep"}
        inputs = {name: value for name, value in kept.items() if name not in _POSITION_INPUTS}
        return inputs | {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "use_cache": False}

    view.prepare_inputs_for_generation = prepare_inputs


def _forward(view: Any, input_ids: Tensor) -> Tensor:
    logits: Tensor = view(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False).logits[0]
    return logits


def _by_shorter_pass(view: Any, input_ids: Tensor) -> tuple[Tensor, slice]:
    length = input_ids.shape[1] - _STEPS
    return _forward(view, input_ids[:, :length]), slice(length)


def _by_generate(view: Any, input_ids: Tensor) -> tuple[Tensor, slice]:
    prompt, steps = input_ids[:, :-_STEPS], []

    def force_next(so_far: Tensor, logits: Tensor) -> Tensor:
        steps.append(logits[0].clone())
        return torch.full_like(logits, -torch.inf).scatter_(1, input_ids[:, so_far.shape[1], None], 0.0)

    view.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        generation_config=GenerationConfig(max_new_tokens=_STEPS, do_sample=False, use_cache=True, pad_token_id=0),
        logits_processor=LogitsProcessorList([force_next]),
    )
    return torch.stack(steps), slice(-_STEPS - 1, -1)


def _finite(logits: Tensor) -> Tensor:
    """Some models ban ids, with the lowest number or with minus infinity."""
    return logits.float().masked_fill(logits < -1e4, 0)


def _narrow_windows_(view: nn.Module, max_model_len: int) -> None:
    """So that a short trial passes each window that a request can pass."""
    for module in view.modules():
        for fields in (vars(module), getattr(vars(module).get("config"), "__dict__", {})):
            for name in _WINDOW_FIELDS:
                if isinstance(fields.get(name), int) and _WINDOW < fields[name] < max_model_len:
                    fields[name] = _WINDOW

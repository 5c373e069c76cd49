"""Cached keys hold for one rotary embedding, and `longrope` and `dynamic` choose theirs by the length of the input."""

from typing import Any

from torch import nn

from infer_engines.backends.base import GenerateJob, ModelInfo
from infer_engines.errors import UnsupportedError
from infer_engines.models.info import dynamic_rope_length, longrope_lengths


class RopeLengths:
    """Which lengths of input get the same rotary embedding. A padded batch gets that of its longest row."""

    def __init__(self, config: Any, info: ModelInfo) -> None:
        self._dynamic = dynamic_rope_length(config) or info.max_model_len  # which no input is past
        self._ends = sorted({*longrope_lengths(config), self._dynamic})
        self._info = info

    @property
    def can_be_dynamic(self) -> bool:
        return self.is_dynamic(self._info.max_model_len)

    def is_dynamic(self, length: int) -> bool:
        """Whether an input of this length has an embedding of its own."""
        return length > self._dynamic

    def longest_like(self, length: int) -> int:
        """The longest input with the same embedding as one of this length."""
        return length if self.is_dynamic(length) else next(end for end in self._ends if end >= length)

    def are_alike(self, length: int, other: int) -> bool:
        return self.longest_like(length) == self.longest_like(other)

    def check_logprobs(self, job: GenerateJob) -> None:
        """A trainer's one pass over such an answer would give the logprob of no token but the last."""
        start = 1 if self._info.is_encoder_decoder else len(job.token_ids)
        if job.decoding.logprobs_mode and job.max_tokens > 1 and self.is_dynamic(start + job.max_tokens - 1):
            raise UnsupportedError(
                f"{self._info.name} changes its rotary embedding with every token past {self._dynamic}, so no one "
                f"pass gives the logprobs of up to {job.max_tokens} tokens after a prompt of {start}: keep the prompt "
                f"and max_tokens within {self._dynamic} tokens, or generate without logprobs and then call score"
            )


def reset_dynamic_rope_(view: nn.Module) -> None:
    """A view inherits the frequencies of the longest input that a trainer's module has seen."""
    for module in view.modules():
        for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
            layer_type = name.removesuffix("max_seq_len_cached")
            original = getattr(module, f"{layer_type}original_inv_freq", None)
            if original is not None and getattr(module, name) > module.original_max_seq_len:
                grown = getattr(module, f"{layer_type}inv_freq")
                setattr(module, f"{layer_type}inv_freq", original.to(grown.device))
                setattr(module, name, module.original_max_seq_len)

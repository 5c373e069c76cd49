"""The model that `load_engine` is asked for, and what is known of it once it is loaded."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from infer_engines import checks

if TYPE_CHECKING:
    import torch
    from transformers import GenerationConfig, PreTrainedTokenizerBase

    from infer_engines.images.vision import Vision


@dataclass(frozen=True)
class ModelRequest:
    """The arguments of `load_engine` that every backend takes."""

    model: str | os.PathLike[str] | torch.nn.Module
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None
    dtype: str | torch.dtype
    device: str | torch.device
    max_model_len: int | None
    share_weights: bool | None
    trust_remote_code: bool
    merge_lora: bool | None = None
    memory_share: float | None = None  # of each of its accelerators, for a replica
    deterministic: bool = False  # then a LoRA is kept apart by default

    def __post_init__(self) -> None:
        if self.max_model_len is not None:
            checks.integer("max_model_len", self.max_model_len, low=2)
        for name in ("share_weights", "merge_lora"):
            if getattr(self, name) is not None:
                checks.flag(name, getattr(self, name))
        checks.flag("trust_remote_code", self.trust_remote_code)

    @property
    def is_live(self) -> bool:
        return not isinstance(self.model, str | os.PathLike)


@dataclass(frozen=True)
class ModelInfo:
    """What the engine must know about a loaded model."""

    name: str
    tokenizer: PreTrainedTokenizerBase
    generation_config: GenerationConfig
    vocab_size: int
    max_model_len: int
    is_encoder_decoder: bool
    unsampleable_ids: tuple[int, ...]  # vocabulary padding and media placeholders
    vision: Vision | None = None
    why_no_vision: str = "it has no vision encoder"

"""Lays rows of ids out as the batch that `generate` takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def model_inputs(
    model: Any, prompts: Sequence[Sequence[int]], decoded: Sequence[Sequence[int]], pad_id: int
) -> dict[str, Tensor]:
    """`decoded` is what the decoder has so far, which includes the prompt unless an encoder reads that."""
    inputs = _padded(decoded, pad_id, model.device, left=True)
    if model.config.is_encoder_decoder:
        return _padded(prompts, pad_id, model.device, left=False) | {"decoder_input_ids": inputs["input_ids"]}
    return inputs


def _padded(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device, *, left: bool) -> dict[str, Tensor]:
    width = max(map(len, rows))

    def pad(row: Sequence[int], filler: int) -> list[int]:
        padding = [filler] * (width - len(row))
        return [*padding, *row] if left else [*row, *padding]

    return {
        "input_ids": torch.tensor([pad(row, pad_id) for row in rows], device=device),
        "attention_mask": torch.tensor([pad([1] * len(row), 0) for row in rows], device=device),
    }

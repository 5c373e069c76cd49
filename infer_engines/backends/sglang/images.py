"""A prompt's images as a processor's output, which SGLang takes without touching our ids or pixels."""

from collections.abc import Sequence
from typing import Any

import torch

from infer_engines.images.vision import PreparedImage, Vision

# For other families it expands the ids again, or needs an attention mask that only some of its kernels have.
MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl")


def image_data(vision: Vision, token_ids: list[int], images: Sequence[PreparedImage]) -> list[dict[str, Any]]:
    input_ids = torch.tensor([token_ids], device="cpu")
    inputs = vision.model_inputs(input_ids, [images])
    return [{"format": "processor_output", "input_ids": input_ids, **{name: inputs[name] for name in images[0].inputs}}]

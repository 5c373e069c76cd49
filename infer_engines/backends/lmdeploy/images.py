"""A job's images as the PyTorch engine's models take them. Each family has a form of its own."""

from typing import Any

from infer_engines.backends.base import Job, ModelInfo
from infer_engines.backends.external.checkpoint import Checkpoint

_MODEL_TYPES = ("llava", "qwen2_vl", "qwen2_5_vl")


def why_refused(checkpoint: Checkpoint, config: Any) -> str | None:
    if checkpoint.info.vision is None:
        return checkpoint.info.why_no_vision
    if checkpoint.layout.skeleton.config.model_type not in _MODEL_TYPES:
        return f"it takes them for the model types {', '.join(_MODEL_TYPES)}"
    if getattr(config, "language_model_only", False) or getattr(config, "disable_vision_encoder", False):
        return "its vision encoder is turned off"
    return None


def multimodal(info: ModelInfo, job: Job) -> list[dict[str, Any]] | None:
    if not (job.images and info.vision):
        return None
    return [
        {**image.inputs, "offset": start, "image_tokens": len(image.body), "image_token_id": info.vision.placeholder_id}
        for image, start in zip(job.images, info.vision.starts(job.token_ids, job.images), strict=True)
    ]

"""How much of an accelerator another library's engine may take, in the terms of that library's own option."""

from infer_engines import devices
from infer_engines.backends.base import ModelRequest
from infer_engines.backends.external.checkpoint import Checkpoint


def share_of_total(request: ModelRequest, *, beside_trainer: float, alone: float) -> float | None:
    """None leaves it to the library, whose default is about `alone`."""
    if request.memory_share is None:
        return beside_trainer if request.is_live else None
    return alone * request.memory_share if request.memory_share < 1 else None


def share_of_free(
    request: ModelRequest, checkpoint: Checkpoint, *, beside_trainer: float, alone: float, weight_bytes: int = 0
) -> float | None:
    """For a library that takes a share of what is free, after it has loaded `weight_bytes`."""
    if request.memory_share in (None, 1):
        return share_of_total(request, beside_trainer=beside_trainer, alone=alone)
    ours = devices.free_bytes_within(checkpoint.device, request.memory_share) - weight_bytes
    return alone * max(ours, 1) / max(devices.free_bytes(checkpoint.device) - weight_bytes, 1)

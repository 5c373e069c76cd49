"""The part of a backend that does not depend on whose engine is under it."""

import torch
from torch import nn

from infer_engines.backends.base import Adapter, Backend
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.errors import BackendUnavailableError, UnsupportedError
from infer_engines.patching import patches
from infer_engines.weights.layout import Layout


class ExternalBackend(Backend):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.info = checkpoint.info
        self.folded = set()
        self.first_update, checkpoint.first_update = checkpoint.first_update, None
        self._checkpoint = checkpoint

    @property
    def shares_weights(self) -> bool:
        return False

    def layout(self) -> Layout:
        return self._checkpoint.layout

    def follows(self, module: nn.Module) -> bool:
        return False

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        raise UnsupportedError(f"the {self.name} backend cannot read its weights back")

    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int | None:
        return None

    def close(self) -> None:
        self._checkpoint.scratch.cleanup()


def apply_patches(*names: str) -> None:
    """They stay on after the engine has closed, since another may be using them."""
    try:
        patches.apply(*names)
    except patches.PatchError as error:
        raise BackendUnavailableError(str(error)) from error

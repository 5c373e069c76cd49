"""The part of a backend that does not depend on whose engine is under it."""

from infer_engines.backends.base import Backend
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.errors import BackendUnavailableError
from infer_engines.patching import patches
from infer_engines.weights.layout import Layout


class ExternalBackend(Backend):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.info = checkpoint.info
        self.first_update, checkpoint.first_update = checkpoint.first_update, None
        self._checkpoint = checkpoint

    def layout(self) -> Layout:
        return self._checkpoint.layout

    def close(self) -> None:
        self._checkpoint.scratch.cleanup()


def apply_patches(*names: str) -> None:
    """They stay on after the engine has closed, since another may be using them."""
    try:
        patches.apply(*names)
    except patches.PatchError as error:
        raise BackendUnavailableError(str(error)) from error

"""The part of a backend that does not depend on whose engine is under it."""

import contextlib
from collections.abc import Iterator

from infer_engines.backends.base import Backend
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.errors import BackendUnavailableError, EngineError, SwiftliteError
from infer_engines.patching import patches
from infer_engines.protocol import Capability
from infer_engines.weights.layout import Layout

USUALLY_LACKING = {
    Capability.ADAPTERS: "the native backend does, and this one can only merge one into its weights",
    Capability.BEAM_SEARCH: "",
    Capability.WEIGHT_READ_BACK: "",
}


class ExternalBackend(Backend):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.info = checkpoint.info
        self.first_update, checkpoint.first_update = checkpoint.first_update, None
        self._checkpoint = checkpoint

    def layout(self) -> Layout:
        return self._checkpoint.layout

    def close(self) -> None:
        self._checkpoint.scratch.cleanup()

    def _support_all_but(self, lacking: dict[Capability, str]) -> None:
        self.lacking = {Capability.ROUTED_EXPERTS: "only the native backend records them"} | lacking
        self.capabilities = frozenset(Capability).difference(self.lacking)


def apply_patches(*names: str) -> None:
    """They stay on after the engine has closed, since another may be using them."""
    try:
        patches.apply(*names)
    except patches.PatchError as error:
        raise BackendUnavailableError(str(error)) from error


@contextlib.contextmanager
def starting(library: str, *also: type[BaseException]) -> Iterator[None]:
    """Whatever the library raises in the block becomes an `EngineError`."""
    caught: tuple[type[BaseException], ...] = (Exception, *also)
    try:
        yield
    except SwiftliteError:
        raise
    except caught as error:
        raise EngineError(f"{library} could not start: {type(error).__name__}: {error}") from error

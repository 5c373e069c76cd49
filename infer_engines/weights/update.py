"""One weight update, which leaves the engine wholly new, wholly old, or refusing to generate."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from infer_engines.backends.base import Backend
from infer_engines.errors import SwiftliteError, WeightSyncError
from infer_engines.loop import EngineLoop
from infer_engines.protocol import SyncReport
from infer_engines.weights.modules import slots, unwrap
from infer_engines.weights.validation import Validator


class Update:
    """A module or a dict is checked whole before anything is written. An iterator can only be checked as it goes."""

    def __init__(self, backend: Backend, loop: EngineLoop, source: object, *, partial: bool) -> None:
        if isinstance(source, str | bytes | Tensor) or not isinstance(source, nn.Module | Iterable):
            raise WeightSyncError(
                f"weights come from a module, a state_dict or (name, tensor) pairs, not a {type(source).__name__}"
            )
        self._backend = backend
        self._loop = loop
        self._source = source
        self._is_own_module = isinstance(source, nn.Module) and backend.follows(unwrap(source))
        self._specs = backend.weight_specs()
        self._copied = 0
        rereadable = isinstance(source, nn.Module | Mapping | list | tuple)
        if rereadable and not self._is_own_module:
            for _ in Validator(self._specs, partial=partial).check(self._read()):
                pass
        self._validator = Validator(self._specs, partial=partial, scan_values=not rereadable)

    def apply(self, version: int) -> None:
        """Call with the loop paused. The source is read on this thread, where a collective gather must run."""
        was_torn = self._loop.torn
        try:
            if not self._is_own_module:
                self._copied = self._backend.write_weights(self._checked())
        except SwiftliteError:
            raise
        except Exception as error:
            raise WeightSyncError(f"the update failed with {type(error).__name__}: {error}") from error

        def commit() -> None:
            self._backend.refresh()
            self._loop.weight_version = version
            self._loop.torn = was_torn and bool(self._validator.missing)

        self._loop.call(commit)

    def report(self, seconds: float) -> SyncReport:
        owners = {spec.owner for spec in self._specs.values() if not spec.derived}
        tensors = len(owners if self._is_own_module else self._validator.accepted)
        skipped, missing = tuple(self._validator.skipped), tuple(self._validator.missing)
        return SyncReport(self._loop.weight_version, tensors, self._copied, seconds, skipped, missing)

    def _read(self) -> Iterable[object]:
        if isinstance(self._source, nn.Module):
            return ((slot.name, slot.value()) for slot in slots(self._source))
        return self._source.items() if isinstance(self._source, Mapping) else self._source

    def _checked(self) -> Iterator[tuple[str, Tensor]]:
        for pair in self._validator.check(self._read()):
            self._loop.check_open()
            self._loop.torn = True
            yield pair

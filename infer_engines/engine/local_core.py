"""The core that holds the weights itself. An update leaves them wholly new, wholly old, or refusing to generate."""

from collections.abc import Collection, Iterable, Iterator

from torch import nn

from infer_engines.backends.base import Backend
from infer_engines.engine.adapters import Adapters
from infer_engines.engine.core import EngineCore, UpdateOptions
from infer_engines.errors import WeightSyncError
from infer_engines.logs import Notices
from infer_engines.lora import Adapter, AdapterWeights, Weight
from infer_engines.protocol import EngineStats
from infer_engines.weights.fingerprints import BaseFingerprint
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.writer import write_all
from infer_engines.weights.validation import Validator


class LocalCore(EngineCore):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, Adapters(backend))
        self._call = self.loop.thread.call
        self._notices = Notices()

    def describe(self) -> str:
        return f"on {self.backend.name}, weights v{self.weights.version}"

    def stats(self) -> EngineStats:
        return self.loop.stats()

    def weight_version(self) -> int:
        return self.weights.version

    def sent_adapters(self) -> list[str]:
        return list(self.adapters.sent)

    def check_ready(self) -> None:
        self.check_alive()
        self.weights.check_ready()

    def write(
        self, weights: Iterator[Weight], source: Source, validator: Validator, options: UpdateOptions
    ) -> tuple[int, int]:
        with self.weights_lock, self.loop.paused(options.in_flight):
            lacking = self.weights.lacking
            copied = write_all(self.backend.weight_writer(), self._tracked(weights, frozenset(validator.layout.specs)))
            self.weights.merged.difference_update(validator.repeated)
            source.finish()
            return self._call(lambda: self._commit(options.version, lacking.intersection(validator.missing))), copied

    def update_shared(self, module: nn.Module, options: UpdateOptions) -> int | None:
        if not self.backend.follows(module):
            return None
        with self.weights_lock, self.loop.paused(options.in_flight):
            return self._call(lambda: self._commit(options.version, lacking=frozenset()))

    def check_base(self, replaced: Collection[str], base: BaseFingerprint | None) -> None:
        """One tensor is enough to catch another checkpoint, or a base that PiSSA or a merge has changed."""
        if self.weights.lacking:
            return
        self.weights.check_is_base(replaced)
        if base is None:
            return
        ours = self._call(lambda: self.backend.base_fingerprint(base.name, base.dtype))
        if ours is None:
            self._notices.log(
                "This engine's weights cannot be read back, so nothing shows that they are the base that the adapter "
                "was trained on. check_parity(engine, model, adapter_request=...) does."
            )
        elif base.fingerprint != ours:
            raise WeightSyncError(
                f"the adapter was trained on another base than the engine's (see {base.name}): "
                'send that first, with update_weights(gather_weights(model, part="base"))'
            )

    def install_adapter(self, name: str, weights: AdapterWeights, options: UpdateOptions, team: int | None) -> int:
        with self.weights_lock, self.loop.paused(options.in_flight):
            adapter = self.adapters.sent.setdefault(name, Adapter(weights))

            def commit() -> int:
                adapter.weights = weights
                self.backend.refresh(adapter)
                return self._set_version(options.version)

            return self._call(commit)

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        with self.weights_lock:
            return self._call(lambda: self.backend.fingerprints(adapter))

    def sleep(self, *, discard: bool) -> None:
        def fall_asleep() -> None:
            self.weights.asleep = True
            if discard:
                self.weights.lacking = frozenset(self.backend.layout().specs)
                self.weights.why_lacking = "sleep(level=2) discarded the weights"
            self.backend.sleep(discard=discard)

        with self.weights_lock, self.loop.paused("wait"):
            self._call(fall_asleep)

    def wake_up(self) -> None:
        def wake() -> None:
            if self.weights.asleep:
                self.backend.wake_up()
                self.weights.asleep = False

        with self.weights_lock:
            self._call(wake)

    def flush_cache(self) -> None:
        self._call(self.backend.flush_cache)

    def _tracked(self, weights: Iterable[Weight], everything: frozenset[str]) -> Iterator[Weight]:
        """From the first tensor that the backend takes until the commit, the engine is neither old nor new."""
        state = self.weights
        for weight in weights:
            self.loop.thread.check_open()
            state.lacking, state.why_lacking = everything, "the last weight update failed part-way"
            yield weight
            state.merged |= self.backend.take_merged()
            (state.merged.add if weight.adapted else state.merged.discard)(weight.name)

    def _commit(self, version: int | None, lacking: frozenset[str]) -> int:
        self.backend.refresh()
        self.weights.lacking = lacking
        self.weights.why_lacking = f"{len(lacking)} tensors have not been sent since the engine lost its weights"
        return self._set_version(version)

    def _set_version(self, version: int | None) -> int:
        self.weights.version = self.weights.version + 1 if version is None else version
        self.backend.set_weight_version(self.weights.version)
        return self.weights.version

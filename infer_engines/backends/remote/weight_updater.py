"""Reads and checks a source as any engine does, and leaves the writing, the version and the state to the host."""

import itertools
from collections.abc import Collection, Iterator

from infer_engines.backends.base import Adapter
from infer_engines.backends.remote.adapters import HostedAdapters
from infer_engines.backends.remote.backend import RemoteBackend
from infer_engines.backends.remote.weight_writer import sending
from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.weight_updater import BaseMark, WeightKeeper
from infer_engines.protocol import InFlight
from infer_engines.weights.lora import AdapterWeights, Weight
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.serialization import dtype_name, pack_adapter
from infer_engines.weights.validation import Validator


class RemoteKeeper(WeightKeeper):
    """It pauses our own loop too, since a request may be in flight before the host has heard of it."""

    _backend: RemoteBackend

    def __init__(self, backend: RemoteBackend, loop: EngineLoop) -> None:
        super().__init__(backend, loop)
        self.adapters = HostedAdapters(backend, backend.link)
        self._link, self._route = backend.link, backend.route

    def check_base(self, replaced: Collection[str], mark: BaseMark | None) -> None:
        told = mark and [mark.name, dtype_name(mark.dtype), mark.fingerprint]
        self._link.call("admin/check_base", {"replaced": [*replaced], "mark": told})

    def install(
        self, name: str, weights: AdapterWeights, in_flight: InFlight, version: int | None, team: int | None = None
    ) -> int:
        terms = {"adapter": name, "in_flight": in_flight, "version": version, "team": team}
        with self._lock, self._loop.paused(in_flight), sending(self._link, self._route, terms) as update:
            update.send_packed(pack_adapter(weights))
            return int(update.commit()["version"])

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        return self._backend.fingerprints(adapter)

    def sleep(self, *, discard: bool) -> None:
        with self._lock, self._loop.paused("wait"):
            self._backend.sleep(discard=discard)

    def wake_up(self) -> None:
        self._backend.wake_up()

    def _write(
        self, weights: Iterator[Weight], source: Source, validator: Validator, in_flight: InFlight, version: int | None
    ) -> tuple[int, int]:
        with self._loop.paused(in_flight):
            weights = _up_to_the_first_gather(weights, source)
            terms = {"partial": validator.partial, "in_flight": in_flight, "version": version, "team": source.team}
            with sending(self._link, self._route, terms | {"collective": self._route.collective}) as update:
                update.send_weights(weights, validator.layout)
                source.finish()
                outcome = update.commit(validator.repeated)
        return outcome["version"], outcome["bytes"]


def _up_to_the_first_gather(weights: Iterator[Weight], source: Source) -> Iterator[Weight]:
    """The same weights, begun. The ranks have then met, and a source that fails at once has not paused the host."""
    ahead = [*itertools.islice(weights, 1)]
    while source.sharded and source.team is None and (weight := next(weights, None)):
        ahead.append(weight)
    return itertools.chain((ahead.pop(0) for _ in range(len(ahead))), weights)

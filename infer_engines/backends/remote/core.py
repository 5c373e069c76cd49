"""The core of an engine whose weights are on a server, which alone knows the load, the version and the state."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace

from infer_engines.backends.remote.adapters import NEEDS_ADMIN_KEY, HostedAdapters, call_with
from infer_engines.backends.remote.backend import RemoteBackend
from infer_engines.backends.remote.transport import Message, error_from
from infer_engines.backends.remote.weight_writer import sending
from infer_engines.engine.commands import result_of
from infer_engines.engine.core import EngineCore, UpdateOptions
from infer_engines.errors import UnsupportedError
from infer_engines.lora import Adapter, AdapterWeights, Weight
from infer_engines.protocol import EngineStats
from infer_engines.weights.fingerprints import BaseFingerprint
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.serialization import dtype_name, pack_adapter
from infer_engines.weights.validation import Validator


class RemoteCore(EngineCore):
    """A change pauses our own loop too, since a request may be in flight before the server has heard of it."""

    def __init__(self, backend: RemoteBackend) -> None:
        super().__init__(backend, HostedAdapters(backend, backend.link), polls=False)
        self._link, self._route, self._courier = backend.link, backend.route, backend.courier
        loop = self.loop
        loop.thread.call(lambda: backend.courier.start(loop.deliver, lambda: loop.abort(None)))

    @property
    def server_id(self) -> str | None:
        return self._link.instance

    def describe(self) -> str:
        return f"at {self._link.place}"

    def stats(self) -> EngineStats:
        stats, covered = result_of(self.loop.thread.call(self._courier.count))
        return replace(stats, waiting=stats.waiting + self.loop.sequences_outside(covered))

    def weight_version(self) -> int:
        return int(self._state()["version"])

    def sent_adapters(self) -> list[str]:
        return list(self._state()["adapters"])

    def check_ready(self) -> None:
        if reported := self._state()["unready"]:
            raise error_from(reported)

    def write(
        self, weights: Iterator[Weight], source: Source, validator: Validator, options: UpdateOptions
    ) -> tuple[int, int]:
        with self.weights_lock, self.loop.paused(options.in_flight):
            weights = _up_to_the_first_gather(weights, source)
            terms = asdict(options) | {"team": source.team, "collective": self._route.collective}
            with sending(self._link, self._route, terms) as update:
                update.send_weights(weights, validator.layout)
                source.finish()
                outcome = update.commit(validator.repeated)
        return outcome["version"], outcome["bytes"]

    def check_base(self, replaced: Collection[str], base: BaseFingerprint | None) -> None:
        told = base and [base.name, dtype_name(base.dtype), base.fingerprint]
        self._link.call("admin/check_base", {"replaced": [*replaced], "mark": told})

    def install_adapter(self, name: str, weights: AdapterWeights, options: UpdateOptions, team: int | None) -> int:
        terms = asdict(options) | {"adapter": name, "team": team}
        with self.weights_lock, self.loop.paused(options.in_flight), sending(self._link, self._route, terms) as update:
            update.send_packed(pack_adapter(weights))
            return int(update.commit()["version"])

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        return dict(call_with(self._link, "admin/fingerprints", {}, adapter)["fingerprints"])

    def sleep(self, *, discard: bool) -> None:
        with self.weights_lock, self.loop.paused("wait"):
            self._link.call("admin/sleep", {"level": 2 if discard else 1})

    def wake_up(self) -> None:
        self._link.call("admin/wake_up")

    def flush_cache(self) -> None:
        self.loop.thread.check_open()
        if not self._link.may_administer:
            raise UnsupportedError(f"the remote backend does not support flush_cache: {NEEDS_ADMIN_KEY}")
        self._link.call("admin/flush_cache")

    def _state(self) -> Message:
        self.loop.thread.check_open()
        return self._link.call("engine/state")


def _up_to_the_first_gather(weights: Iterator[Weight], source: Source) -> Iterator[Weight]:
    """The same weights, begun. The ranks have then met, and a source that fails at once has not paused the host."""
    ahead = [*itertools.islice(weights, 1)]
    while source.sharded and source.team is None and (weight := next(weights, None)):
        ahead.append(weight)
    return itertools.chain((ahead.pop(0) for _ in range(len(ahead))), weights)

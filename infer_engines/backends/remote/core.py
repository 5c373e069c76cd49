"""The usual front, less what only the host can know: the load, the version, and whether it is fit to generate."""

from collections.abc import Sequence
from dataclasses import replace

from infer_engines.backends.base import Output
from infer_engines.backends.remote.adapters import NEEDS_ADMIN_KEY
from infer_engines.backends.remote.backend import RemoteBackend
from infer_engines.backends.remote.transport import Message, error_from
from infer_engines.backends.remote.weight_updater import RemoteKeeper
from infer_engines.engine.engine import Engine
from infer_engines.engine.loop import EngineLoop, result_of
from infer_engines.errors import UnsupportedError
from infer_engines.protocol import EngineStats


class RemoteLoop(EngineLoop):
    """Outputs arrive as commands, so it never polls, and sees them in order with aborts and pauses."""

    _backend: RemoteBackend

    def __init__(self, backend: RemoteBackend) -> None:
        super().__init__(backend)
        self.call(lambda: backend.courier.start(self._deliver, lambda: self.abort(None)))

    def stats(self) -> EngineStats:
        stats, covered = result_of(self.call(self._backend.courier.count))
        unsent = self.call(lambda: sum(task.sequences for task in self._tasks.values() if task.job.id not in covered))
        return replace(stats, waiting=stats.waiting + unsent)

    def _deliver(self, outputs: Sequence[Output]) -> None:
        def take() -> None:
            try:
                self._take(outputs)
            except BaseException as error:
                self._fail_started(error)

        self._post(take)

    def _step(self) -> bool:
        self._backend.step()
        return False


class RemoteEngine(Engine):
    _backend: RemoteBackend

    def __repr__(self) -> str:
        return f"<InferEngine {self.info.name} at {self._backend.link.place}>"

    @property
    def instance(self) -> str | None:
        """Names the host's process. Versions start again in the next one."""
        return self._backend.link.instance

    @property
    def weight_version(self) -> int:
        return int(self._state()["version"])

    @property
    def sent_adapters(self) -> list[str]:
        return list(self._state()["adapters"])

    def check_ready(self) -> None:
        if reported := self._state()["unready"]:
            raise error_from(reported)

    def flush_cache(self) -> None:
        self._loop.check_open()
        if not self._backend.link.may_administer:
            raise UnsupportedError(f"the remote backend does not support flush_cache: {NEEDS_ADMIN_KEY}")
        self._backend.flush_cache()

    def _start(self) -> tuple[RemoteLoop, RemoteKeeper]:
        loop = RemoteLoop(self._backend)
        return loop, RemoteKeeper(self._backend, loop)

    def _state(self) -> Message:
        self._loop.check_open()
        return self._backend.link.call("engine/state")

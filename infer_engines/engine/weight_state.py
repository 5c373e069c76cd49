"""Which weights and adapters an engine holds, and whether they are fit to generate with."""

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from infer_engines import checks
from infer_engines.backends.base import Backend, Job
from infer_engines.errors import EngineError, InvalidRequestError, UnsupportedError, WeightSyncError, name_choices
from infer_engines.lora import BASE, Adapter, AdapterWeights
from infer_engines.requests import AdapterRequest
from infer_engines.weights.checkpoints import load_adapter
from infer_engines.weights.layout import Layout
from infer_engines.weights.validation import checked_copy

MAX_READ_ADAPTERS = 8  # kept between calls. One that is in flight stays alive with its request.
POLICY = AdapterRequest("policy")  # the name of the default adapter
BASE_MODEL = AdapterRequest("base")  # unless an adapter has been sent under that name


@dataclass
class WeightState:
    """Changed only while the loop is paused."""

    version: int = 0
    asleep: bool = False
    merged: set[str] = field(default_factory=set)  # tensors that are not the base's, since an adapter is merged in
    lacking: frozenset[str] = frozenset()  # tensors that must be sent again
    why_lacking: str = ""
    default_adapter: Adapter | None = None  # for a request that names none
    base_fingerprints: dict[str, int] = field(default_factory=dict)  # of the weights that came with it
    is_stepping: bool = False  # an optimiser is writing to the shared tensors
    is_constant: bool = False  # the caller vouches that nothing writes to the shared tensors
    is_refreshed: bool = False  # the backend's caches, since it began to

    def adapter_for(self, requested: Adapter | None, backend: Backend) -> Adapter | None:
        """The one that the backend runs. Only a trainer's own module has LoRA layers that `BASE` must turn off."""
        if requested is BASE and backend.shared_module is None:
            return None
        return requested or self.default_adapter

    def lose(self, names: frozenset[str], why: str) -> None:
        self.lacking, self.why_lacking, self.base_fingerprints = names, why, {}

    def check_ready(self) -> None:
        if self.asleep:
            raise EngineError("the engine is asleep: call wake_up() first")
        if self.lacking:
            raise WeightSyncError(f"{self.why_lacking}: send a complete update before generating")

    def check(self, job: Job) -> None:
        self.check_ready()
        if self.is_stepping:
            raise EngineError(
                "an optimiser is stepping the tensors that this engine shares: load it with share_weights=False to "
                "generate meanwhile, or call update_weights(model) if that step has failed"
            )
        if job.adapter is not None and job.adapter is not self.default_adapter:
            self.check_is_base(replaced=job.adapter.weights.replaced)

    def check_is_base(self, replaced: Iterable[str]) -> None:
        """For an adapter that brings its own values for the tensors in `replaced`."""
        if merged := self.merged.difference(replaced):
            raise UnsupportedError(
                f"the engine's weights have an adapter merged in (see {min(merged)}), so it no longer has the base "
                "model: load the engine from that, or send it with "
                'update_weights(gather_weights(model, part="base"))'
            )


class Adapters:
    """Those that were sent to the engine by name, and those that it has read from a path."""

    def __init__(self, backend: Backend) -> None:
        self.sent: dict[str, Adapter] = {}
        self._backend = backend
        self._read: OrderedDict[str, tuple[object, Adapter]] = OrderedDict()  # by path, least recently used first
        self._lock = threading.Lock()

    def find(self, request: object) -> Adapter:
        if not isinstance(request, AdapterRequest):
            raise checks.refusal("adapter_request", "an AdapterRequest", request)
        if request.path is None:
            if request.name not in self.sent:
                if request == BASE_MODEL:
                    return BASE
                hint = name_choices(request.name, self.sent) if self.sent else "give its path"
                raise InvalidRequestError(f"update_weights has sent no adapter {request.name!r}: {hint}")
            return self.sent[request.name]
        check_not_sent(request.name, self.sent)
        with self._lock:
            return self._from_path(os.fspath(request.path))

    def checked_copy(self, adapter: AdapterWeights, layout: Layout) -> AdapterWeights:
        self._backend.check_adapter(copied := checked_copy(adapter, layout))
        return copied

    def clear(self) -> None:
        self.sent, self._read = {}, OrderedDict()

    def _from_path(self, path: str) -> Adapter:
        if path.startswith((".", "/", "~")) and not Path(path).is_dir():
            raise WeightSyncError(f"there is no adapter folder {path!r}")
        stamp, adapter = self._read.pop(path, (None, None))
        if (current := adapter_stamp(path)) != stamp or adapter is None:  # a trainer may save to the same folder again
            layout = self._backend.layout()
            adapter = Adapter(self.checked_copy(load_adapter(path, layout.skeleton), layout))
        self._read[path] = current, adapter
        while len(self._read) > MAX_READ_ADAPTERS:
            self._read.popitem(last=False)
        return adapter


def check_not_sent(name: str, sent: Container[str]) -> None:
    """For a request that has a path."""
    if name in sent:
        raise InvalidRequestError(
            f"update_weights has sent an adapter {name!r}: leave the path out, or use another name"
        )


def adapter_stamp(path: str | os.PathLike[str]) -> int:
    """It changes whenever the adapter is saved again."""
    stats = []
    for file in sorted(Path(path).glob("adapter_*")):
        with contextlib.suppress(FileNotFoundError):  # a save is under way
            stats.append(file.stat())
    return hash(tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats))

"""The backend of an engine that lives on a server."""

import tempfile
from collections.abc import Collection

from infer_engines.backends.base import Backend, Job, ModelInfo, ModelRequest, Output
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.adapters import NEEDS_ADMIN_KEY
from infer_engines.backends.remote.client import Client
from infer_engines.backends.remote.jobs import Batcher
from infer_engines.backends.remote.transport import Transport
from infer_engines.models.serialization import model_from
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.layout import Layout, WeightSpec

_FOR_ADMINS = (Capability.WEIGHT_UPDATE, Capability.WEIGHT_READ_BACK, Capability.SLEEP)


class RemoteBackend(Backend):
    """Only `add`, `step`, `cancel` and `close` run on the engine's thread, and none of them waits for the server."""

    name = "remote"

    def __init__(self, transport: Transport, server: messages.Description, request: ModelRequest) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="swiftlite-")
        try:
            self.info, skeleton = model_from(server.model, request, self._scratch.name)
        except BaseException:
            self._scratch.cleanup()
            raise
        self.transport, self.max_num_seqs = transport, server.max_num_seqs
        self.lacking = _lacking(server, self.info, transport)
        self.capabilities = frozenset(Capability).difference(self.lacking)
        self.config_layout = Layout(skeleton)  # the server's dtypes and ties may differ
        self._batcher = Batcher(server.max_message_bytes, seeded=Capability.SEED in self.capabilities)
        self.client = Client(transport, self._batcher, max_jobs=max(2 * self.max_num_seqs, 64))

    def check(self, job: Job) -> None:
        """Only that its settings can travel. The server does the rest, when it gets the job."""
        self._batcher.settings_of(job)

    def check_update(self, names: Collection[str] | None) -> None:
        self.transport.call(messages.CHECK_UPDATE, messages.CheckUpdate(names=None if names is None else [*names]))

    def add(self, job: Job) -> None:
        self.client.add(job)

    def step(self) -> list[Output]:
        """Outputs do not come from here: the client delivers them."""
        self.client.flush()
        return []

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self.client.cancel(job_id, index)

    def layout(self) -> Layout:
        """Asked anew each time, since anybody's update can untie two tensors."""
        specs = self.transport.call(messages.LAYOUT, messages.Request()).specs
        return self.config_layout.with_specs({name: WeightSpec(**vars(spec)) for name, spec in specs.items()})

    def stats(self) -> EngineStats:
        return self.client.ask_stats().result()[0]

    def close(self) -> None:
        self.client.close()
        self._scratch.cleanup()


def _lacking(server: messages.Description, info: ModelInfo, transport: Transport) -> dict[Capability, str]:
    lacking = {} if transport.may_administer else dict.fromkeys(_FOR_ADMINS, NEEDS_ADMIN_KEY)
    for capability in Capability:
        if capability not in server.capabilities:
            reasons = [f"nor does the server's {server.backend} backend", server.lacking.get(capability)]
            lacking[capability] = ": ".join(filter(None, reasons))
    if info.vision is None:
        lacking[Capability.IMAGES] = info.why_no_vision
    return lacking

"""The backend of an engine that lives elsewhere."""

import tempfile
from collections.abc import Collection
from typing import Any

from infer_engines.backends.base import Backend, Job, ModelInfo, Output
from infer_engines.backends.remote.adapters import NEEDS_ADMIN_KEY
from infer_engines.backends.remote.client import Courier
from infer_engines.backends.remote.jobs import Batcher
from infer_engines.backends.remote.transport import Link, Message
from infer_engines.backends.remote.weight_writer import Route
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer.serialization import specs_from

_FOR_ADMINS = (Capability.WEIGHT_UPDATE, Capability.WEIGHT_READ_BACK, Capability.SLEEP)


class RemoteBackend(Backend):
    """Only `add`, `step`, `cancel` and `close` run on the engine's thread, and none of them waits for the host."""

    name = "remote"

    def __init__(
        self,
        link: Link,
        route: Route,
        host: Message,
        info: ModelInfo,
        skeleton: Any,
        scratch: tempfile.TemporaryDirectory[str],
    ) -> None:
        self.link, self.route, self.info = link, route, info
        self.max_num_seqs = host["max_num_seqs"]
        self.lacking = _lacking(host, info, link)
        self.capabilities = frozenset(Capability).difference(self.lacking)
        self._layout = Layout(skeleton)
        self._scratch = scratch
        batcher = Batcher(host["max_message_bytes"], seeded=Capability.SEED in self.capabilities)
        self.courier = Courier(link, batcher, max_jobs=max(2 * self.max_num_seqs, 64))

    def check(self, job: Job) -> None:
        """The host does, when it gets the job."""

    def check_update(self, names: Collection[str] | None) -> None:
        self.link.call("admin/check_update", {"names": None if names is None else [*names]})

    def add(self, job: Job) -> None:
        self.courier.add(job)

    def step(self) -> list[Output]:
        """Outputs do not come from here: the courier delivers them."""
        self.courier.flush()
        return []

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self.courier.cancel(job_id, index)

    def layout(self) -> Layout:
        """Asked anew each time, since anybody's update can untie two tensors."""
        return self._layout.with_specs(specs_from(self.link.call("admin/layout")["specs"]))

    def stats(self) -> EngineStats:
        return EngineStats(**self.link.call("engine/stats"))

    def close(self) -> None:
        self.courier.close()
        self._scratch.cleanup()


def _lacking(host: Message, info: ModelInfo, link: Link) -> dict[Capability, str]:
    lacking = {} if link.may_administer else dict.fromkeys(_FOR_ADMINS, NEEDS_ADMIN_KEY)
    for capability in Capability:
        if capability not in host["capabilities"]:
            reasons = [f"nor does the server's {host['backend']} backend", host["lacking"].get(capability)]
            lacking[capability] = ": ".join(filter(None, reasons))
    if info.vision is None:
        lacking[Capability.IMAGES] = info.why_no_vision
    return lacking

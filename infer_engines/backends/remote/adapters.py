"""Adapters live on the host. One that is read from a path here is uploaded when the host turns out to lack it."""

import hashlib
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from infer_engines import checks
from infer_engines.backends.base import Backend
from infer_engines.backends.remote.transport import Link, Message, UploadLostError
from infer_engines.engine.adapters import Adapters, check_not_sent
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.lora import Adapter, AdapterWeights
from infer_engines.requests import AdapterRequest
from infer_engines.weights.transfer.serialization import pack_adapter

NEEDS_ADMIN_KEY = "it needs admin_key=, and a server that was started with --admin_key"

_UPLOAD_ATTEMPTS = 4  # other clients' uploads can push ours out before it is used


@dataclass(eq=False)
class HostedAdapter(Adapter):
    name: str
    upload: str | None = None  # the key of `weights`. Without one they are empty, and the host knows the name


def upload_key(packed: bytes) -> str:
    """By content, so that the ranks of a trainer share one copy on the host, and so its batches."""
    return hashlib.sha256(packed).hexdigest()


def reference_to(adapter: Adapter | None) -> Message | None:
    assert isinstance(adapter, HostedAdapter | None)
    return None if adapter is None else {"name": adapter.name, "upload": adapter.upload}


def call_with(link: Link, operation: str, message: Message, adapter: Adapter | None) -> Message:
    message = {**message, "adapter": reference_to(adapter)}
    for _ in range(_UPLOAD_ATTEMPTS):
        try:
            return link.call(operation, message, patient=False)
        except UploadLostError:
            assert adapter is not None
            link.call("admin/upload", pack_adapter(adapter.weights))
    return link.call(operation, message, patient=False)


class HostedAdapters(Adapters):
    """A name is looked up by the host, so one that it does not know fails the request and not the call."""

    def __init__(self, backend: Backend, link: Link) -> None:
        super().__init__(backend)
        self._link = link
        self._keys: WeakKeyDictionary[Adapter, str] = WeakKeyDictionary()

    def find(self, request: object) -> Adapter:
        if not isinstance(request, AdapterRequest):
            raise checks.refusal("adapter_request", "an AdapterRequest", request)
        if request.path is None:
            return HostedAdapter(AdapterWeights({}, {}), request.name)
        if not self._link.may_administer:
            raise UnsupportedError(f"the remote backend cannot upload an adapter from a path: {NEEDS_ADMIN_KEY}")
        try:
            read = super().find(request)
        except WeightSyncError:
            check_not_sent(request.name, self._link.call("engine/state")["adapters"])  # the better explanation
            raise
        if read not in self._keys:
            self._keys[read] = upload_key(pack_adapter(read.weights))
        return HostedAdapter(read.weights, request.name, self._keys[read])

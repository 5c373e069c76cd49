"""Adapters live on the server. One that is read from a path here is uploaded when the server turns out to lack it."""

import hashlib
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from infer_engines import checks
from infer_engines.backends.base import Backend
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.errors import UploadLostError
from infer_engines.backends.remote.http import HttpTransport
from infer_engines.backends.remote.messages import Operation, ReplyT, RequestT
from infer_engines.engine.weight_state import Adapters, check_not_sent
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.lora import Adapter, AdapterWeights
from infer_engines.requests import AdapterRequest
from infer_engines.weights.transfer.serialization import pack_adapter

NEEDS_ADMIN_KEY = "it needs admin_key=, and a server that was started with --admin_key"

_UPLOAD_ATTEMPTS = 4  # other clients' uploads can push ours out before it is used


@dataclass(eq=False)
class RemoteAdapter(Adapter):
    reference: messages.AdapterRef  # unless it has an upload, `weights` is empty


def upload_key(packed: bytes) -> str:
    """By content, so that the ranks of a trainer share one copy on the server, and so its batches."""
    return hashlib.sha256(packed).hexdigest()


def reference_to(adapter: Adapter | None) -> messages.AdapterRef | None:
    assert isinstance(adapter, RemoteAdapter | None)
    return None if adapter is None else adapter.reference


def call_with(
    transport: HttpTransport, operation: Operation[RequestT, ReplyT], request: RequestT, adapter: Adapter | None
) -> ReplyT:
    """For a request that refers to `adapter`."""
    for _ in range(_UPLOAD_ATTEMPTS):
        try:
            return transport.call(operation, request, retry=False)
        except UploadLostError:
            assert adapter is not None
            transport.call(messages.UPLOAD, pack_adapter(adapter.weights))
    return transport.call(operation, request, retry=False)


class RemoteAdapters(Adapters):
    """A name is looked up by the server, so one that it does not know fails the request and not the call."""

    def __init__(self, backend: Backend, transport: HttpTransport) -> None:
        super().__init__(backend)
        self._transport = transport
        self._keys: WeakKeyDictionary[Adapter, str] = WeakKeyDictionary()

    def find(self, request: object) -> Adapter:
        if not isinstance(request, AdapterRequest):
            raise checks.refusal("adapter_request", "an AdapterRequest", request)
        if request.path is None:
            return RemoteAdapter(AdapterWeights({}, {}), messages.AdapterRef(name=request.name))
        if not self._transport.may_administer:
            raise UnsupportedError(f"the remote backend cannot upload an adapter from a path: {NEEDS_ADMIN_KEY}")
        try:
            read = super().find(request)
        except WeightSyncError:
            sent = self._transport.call(messages.STATE, messages.Request()).adapters
            check_not_sent(request.name, sent)  # the better explanation
            raise
        if read not in self._keys:
            self._keys[read] = upload_key(pack_adapter(read.weights))
        return RemoteAdapter(read.weights, messages.AdapterRef(name=request.name, upload=self._keys[read]))

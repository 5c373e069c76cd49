"""What the server does for its remote clients, and what it keeps for them: sessions, updates, groups and adapters."""

import math
import secrets
import threading
import time
from collections import OrderedDict
from functools import cached_property

from infer_engines.backends.remote import messages
from infer_engines.backends.remote.adapters import upload_key
from infer_engines.backends.remote.errors import BusyError, ErrorInfo, GoneError, UploadLostError
from infer_engines.engine.weight_state import MAX_READ_ADAPTERS, adapter_stamp, check_not_sent
from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.lora import Adapter
from infer_engines.models.serialization import describe_model
from infer_engines.protocol import Capability
from infer_engines.requests import AdapterRequest
from infer_engines.weights.fingerprints import BaseFingerprint
from infer_engines.weights.transfer.broadcast import Group, Invitation
from infer_engines.weights.transfer.serialization import MAX_BUCKET_BYTES, MAX_HEADER_BYTES
from swiftlite.server.rpc.sessions import Session
from swiftlite.server.rpc.streams import StreamWriter
from swiftlite.server.rpc.updates import Update, checked_adapter
from swiftlite.server.service import Service

MAX_SESSIONS = 4096
_REMEMBERED_UPDATES = 64  # for a rank that comes after its team's has ended


class Operations:
    """Streams are opened on the event loop, and never block. The other calls may block, and come from any thread."""

    def __init__(self, service: Service) -> None:
        self.instance = secrets.token_hex(16)
        self._service, self._core = service, service.engine.core
        self._saved_adapters = {name: model.adapter for name, model in service.models.given.items()}
        self._sessions: dict[str, Session] = {}
        self._updates: list[Update] = []  # only the last may be running
        self._groups: dict[str, Group] = {}  # one for each client that broadcasts
        self._uploads: OrderedDict[str, Adapter] = OrderedDict()  # least recently used first
        self._uploads_lock = threading.Lock()

    def pulse(self) -> float:
        """It stands still while a step or a write is stuck, and a client should then get no heartbeat."""
        writing_since = self._updates[-1].writing_since if self._updates else None
        return min(self._core.loop.thread.pulse, writing_since or time.monotonic())

    @cached_property
    def max_bucket_bytes(self) -> int:
        """An adapter is never split, and may replace the two largest tensors whole."""
        sizes = sorted(4 * math.prod(spec.shape) for spec in self._core.backend.layout().specs.values())
        return MAX_BUCKET_BYTES + sum(sizes[-2:]) + MAX_HEADER_BYTES

    @cached_property
    def description(self) -> messages.Description:
        backend = self._core.backend
        return messages.Description(
            backend=backend.name,
            capabilities=sorted(backend.capabilities),
            lacking={str(capability): reason for capability, reason in backend.lacking.items()},
            max_num_seqs=backend.max_num_seqs,
            max_message_bytes=self._service.settings.max_body_bytes,
            merge_lora=self._core.merge_lora,
            features=messages.shown_to_clients(self._core.features),
            model=describe_model(backend.info, backend.layout().skeleton, self._service.models.base.name),
            prompting={name: model.prompting.settings() for name, model in self._service.models.all().items()},
        )

    def state(self) -> messages.State:
        unready = None
        try:
            self._core.check_ready()
        except SwiftliteError as error:
            unready = ErrorInfo.of(error)
        stamps = {name: adapter_stamp(each.path) for name, each in self._saved_adapters.items() if each and each.path}
        version, sent = self._core.weight_version(), self._core.sent_adapters()
        return messages.State(version=version, adapters=sent, unready=unready, adapter_stamps=stamps)

    def open_session(self) -> Session:
        if len(self._sessions) >= MAX_SESSIONS:
            raise BusyError(f"the server already has its limit of {MAX_SESSIONS} remote clients")
        session = Session(self._core, self._service.admission, on_close=self._sessions.pop)
        self._sessions[session.id] = session
        return session

    def session(self, session_id: str) -> Session:
        if (session := self._sessions.get(session_id)) is None:
            raise GoneError("the server has ended the session")
        return session

    def submit(self, request: messages.Submit) -> messages.Submitted:
        self.session(request.session).submit(request, self._adapter(request.adapter))
        return messages.Submitted(taken=len(request.jobs))

    def abort(self) -> None:
        """Clients hear first, or each would fill the room that this makes with the requests that it has queued."""
        self._core.require(Capability.ABORT, "abort")
        for session in [*self._sessions.values()]:
            session.put(messages.SessionEvent(event="abort"))
        self._core.loop.abort(None)

    def open_update(self, request: messages.BeginUpdate) -> StreamWriter:
        self._core.require(Capability.WEIGHT_UPDATE, "update_weights")
        if request.adapter == self._service.models.base.name:
            raise InvalidRequestError(f"{request.adapter!r} is the served model's own name: give the adapter another")
        if request.adapter and (request.partial or request.has_lora):
            raise InvalidRequestError("an adapter is sent whole, as one bucket")
        for update in self._updates:
            if request.team is not None and update.request.team == request.team:
                return update.follow()
        if self._updates and not self._updates[-1].outcome.done():
            raise BusyError("the server is taking another update")
        update = Update(self._core, request, self._groups, self.max_bucket_bytes)
        self._updates = [*self._updates[-_REMEMBERED_UPDATES:], update]
        return update.leader

    def update(self, update_id: str) -> Update:
        if (update := next((update for update in self._updates if update.id == update_id), None)) is None:
            raise GoneError("there is no such update")
        return update

    def join(self, invitation: Invitation, address: str) -> StreamWriter:
        """`address` is ours, as the client has reached it."""
        if invitation.group in self._groups:
            raise InvalidRequestError("the server is in that group already")
        self._groups[invitation.group] = Group(invitation, address)

        def leave() -> None:  # it may wait for a broadcast, which the event loop must not
            threading.Thread(target=self._groups.pop(invitation.group).close, name="swiftlite-broadcast").start()

        (membership := StreamWriter(on_close=leave)).put(messages.Reply())
        return membership

    def exchange(self, request: messages.Exchange) -> messages.Exchanged:
        if (group := self._groups.get(request.group)) is None:
            raise GoneError("the server has left the group")
        return messages.Exchanged(progress=group.exchange(request.entries))

    def check_adapter(self, packed: bytes) -> None:
        checked_adapter(self._core, packed)

    def upload(self, packed: bytes) -> None:
        weights, key = checked_adapter(self._core, packed), upload_key(packed)
        with self._uploads_lock:
            self._uploads.setdefault(key, Adapter(weights))
            while len(self._uploads) > MAX_READ_ADAPTERS:
                self._uploads.popitem(last=False)

    def layout(self) -> messages.TensorSpecs:
        specs = self._core.backend.layout().specs
        return messages.TensorSpecs(specs={name: messages.TensorSpec(**vars(spec)) for name, spec in specs.items()})

    def fingerprints(self, request: messages.WithAdapter) -> messages.Fingerprints:
        self._core.require(Capability.WEIGHT_READ_BACK, "reading weights back")
        return messages.Fingerprints(fingerprints=self._core.fingerprints(self._adapter(request.adapter)))

    def base_fingerprints(self) -> messages.Fingerprints:
        return messages.Fingerprints(fingerprints=self._core.base_fingerprints())

    def check_base(self, request: messages.CheckBase) -> None:
        if (base := request.base) and base.name not in self._core.backend.layout().specs:
            raise InvalidRequestError(f"the engine has no tensor {base.name!r}")
        self._core.check_base(request.replaced, BaseFingerprint(**vars(base)) if base else None)

    def _adapter(self, reference: messages.AdapterRef | None) -> Adapter | None:
        if reference is None:
            return self._core.find_adapter(None)
        name, key, sent = reference.name, reference.upload, self._core.sent_adapters()
        if key is None:
            saved = None if name in sent else self._saved_adapters.get(name)
            return self._core.find_adapter(saved or AdapterRequest(name))
        check_not_sent(name, sent)
        with self._uploads_lock:
            if key not in self._uploads:
                raise UploadLostError("the server does not have the adapter that was uploaded")
            self._uploads.move_to_end(key)
            return self._uploads[key]

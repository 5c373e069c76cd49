"""What a client can ask of an engine. Operations that begin with `admin/` change it, or read its weights."""

import inspect
import math
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, TypeVar

from infer_engines import checks
from infer_engines.backends.remote.adapters import upload_key
from infer_engines.backends.remote.transport import FORMAT, BusyError, GoneError, Message, UploadLostError, report_of
from infer_engines.engine.adapters import MAX_READ_ADAPTERS, check_not_sent
from infer_engines.engine.engine import Engine
from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.lora import Adapter
from infer_engines.models.serialization import describe_model
from infer_engines.protocol import Capability
from infer_engines.requests import AdapterRequest
from infer_engines.weights.fingerprints import BaseFingerprint
from infer_engines.weights.transfer import serialization
from swiftlite.server.rpc.sessions import Session
from swiftlite.server.rpc.stream_writer import Outlet
from swiftlite.server.rpc.updates import Commit, Terms, Update

T = TypeVar("T")

MAX_SESSIONS = 4096
_REMEMBERED_UPDATES = 64  # for a rank that comes after its team's has ended
_HEADER_BYTES = 16 << 20
_MAX_ITEMS = 1 << 20


class Host:
    """Any thread may call it. A call may block, but opening a feed does not."""

    def __init__(
        self, engine: Engine, name: str, max_message_bytes: int, saved_adapters: Mapping[str, AdapterRequest]
    ) -> None:
        self.instance = secrets.token_hex(16)
        self.calls: Mapping[str, Callable[..., Message | None]] = {
            "engine/describe": lambda: self._description,
            "engine/state": self._state,
            "engine/stats": lambda: asdict(engine.stats()),
            "engine/submit": self._submit,
            "engine/cancel": self._cancel,
            "engine/count": lambda session, mark: self.session(session).count(checks.integer("mark", mark, low=0)),
            "admin/abort": self._abort,
            "admin/sleep": engine.sleep,
            "admin/wake_up": engine.wake_up,
            "admin/flush_cache": engine.flush_cache,
            "admin/layout": lambda: {"specs": serialization.specs_message(engine.core.backend.layout())},
            "admin/fingerprints": self._fingerprints,
            "admin/check_update": self._check_update,
            "admin/check_base": self._check_base,
            "admin/announce": lambda update, manifest: self.update(update).hand_over(_items("manifest", manifest)),
            "admin/commit": lambda update, repeated=(): self.update(update).hand_over(Commit(_names(repeated))),
        }
        self._engine, self._name, self._max_message_bytes = engine, name, max_message_bytes
        self._saved_adapters = saved_adapters
        self._lock = threading.RLock()
        self._sessions: dict[str, Session] = {}
        self._updates: list[Update] = []  # only the last may be running
        self._uploads: OrderedDict[str, Adapter] = OrderedDict()  # least recently used first

    @property
    def pulse(self) -> float:
        """It stands still while a step or a write is stuck, and a client should then get no sign of life."""
        return min([self._engine.core.loop.thread.pulse, *(update.pulse for update in self._updates[-1:])])

    @cached_property
    def max_bucket_bytes(self) -> int:
        """A tensor is never split, and an adapter may replace the two largest whole."""
        sizes = sorted(4 * math.prod(spec.shape) for spec in self._engine.core.backend.layout().specs.values())
        return serialization.MAX_BUCKET_BYTES + sum(sizes[-2:]) + _HEADER_BYTES

    def call(self, operation: str, message: Message) -> Message:
        return _with_fields(self.calls[operation], message) or {}

    def open_session(self) -> Session:
        with self._lock:
            if len(self._sessions) >= MAX_SESSIONS:
                raise BusyError(f"the server already has its limit of {MAX_SESSIONS} remote clients")
            session = Session(self._engine, lambda closed: self._sessions.pop(closed.id, None))
            self._sessions[session.id] = session
        return session

    def open_update(self, message: Message, address: str) -> Outlet:
        """`address` is ours, as the client has reached it."""
        terms = _with_fields(Terms, message)
        self._engine.core.require(Capability.WEIGHT_UPDATE, "update_weights")
        with self._lock:
            for update in self._updates:
                if terms.team is not None and update.terms.team == terms.team:
                    return update.follow()
            if self._updates and self._updates[-1].outcome is None:
                raise BusyError("the server is taking another update")
            update = Update(self._engine, terms, address, self.max_bucket_bytes)
            update.start()
            self._updates = [*self._updates[-_REMEMBERED_UPDATES:], update]
        return update.leader

    def session(self, session_id: object) -> Session:
        if (session := self._sessions.get(checks.label("session", session_id))) is None:
            raise GoneError("the server has ended the session")
        return session

    def update(self, update_id: object) -> Update:
        if (update := next((update for update in self._updates if update.id == update_id), None)) is None:
            raise GoneError("there is no such update")
        update.check_running()
        return update

    def upload(self, packed: bytes) -> None:
        engine = self._engine
        engine.core.require(Capability.ADAPTERS, "adapter_request")
        weights = engine.core.adapters.checked_copy(serialization.unpack_adapter(packed), engine.core.backend.layout())
        key = upload_key(packed)
        with self._lock:
            self._uploads.setdefault(key, Adapter(weights))
            while len(self._uploads) > MAX_READ_ADAPTERS:
                self._uploads.popitem(last=False)

    @cached_property
    def _description(self) -> Message:
        backend = self._engine.core.backend
        return {
            "format": FORMAT,
            "instance": self.instance,
            "backend": backend.name,
            "capabilities": sorted(backend.capabilities),
            "lacking": dict(backend.lacking),
            "max_num_seqs": backend.max_num_seqs,
            "max_message_bytes": self._max_message_bytes,
            "model": asdict(describe_model(backend.info, backend.layout().skeleton, self._name)),
        }

    def _state(self) -> Message:
        unready = None
        try:
            self._engine.core.check_ready()
        except SwiftliteError as error:
            unready = report_of(error)
        return {
            "version": self._engine.weight_version,
            "adapters": self._engine.core.sent_adapters(),
            "unready": unready,
        }

    def _submit(self, session: object, jobs: object, images: object, adapter: object = None) -> Message:
        if not isinstance(images, Mapping):
            raise checks.refusal("images", "a dict of names and files", images)
        self.session(session).submit(taken := _items("jobs", jobs), images, self._adapter(adapter))
        return {"taken": len(taken)}

    def _cancel(self, session: object, jobs: object) -> None:
        for pair in _items("jobs", jobs):
            job_id, index = [*checks.sized("a job and a sample", pair, limit=2), None, None][:2]
            self.session(session).cancel(checks.integer("a job's id", job_id, low=0), index)

    def _abort(self) -> None:
        """Clients hear first, or each would fill the room that this makes with the requests that it has queued."""
        self._engine.core.require(Capability.ABORT, "abort")
        for session in [*self._sessions.values()]:
            session.put({"abort": True})
        self._engine.abort()

    def _fingerprints(self, adapter: object = None) -> Message:
        self._engine.core.require(Capability.WEIGHT_READ_BACK, "reading weights back")
        return {"fingerprints": self._engine.core.fingerprints(self._adapter(adapter))}

    def _check_update(self, names: object) -> None:
        self._engine.core.backend.check_update(None if names is None else _names(names))

    def _check_base(self, replaced: object, mark: object) -> None:
        if mark is not None:
            name, dtype, fingerprint = [*checks.sized("mark", mark, limit=3), None, None, None][:3]
            if (name := checks.label("a tensor's name", name)) not in self._engine.core.backend.layout().specs:
                raise InvalidRequestError(f"the engine has no tensor {name!r}")
            mark = BaseFingerprint(
                name, serialization.dtype_named(dtype), checks.integer("a fingerprint", fingerprint, -(2**63))
            )
        self._engine.core.check_base(_names(replaced), mark)

    def _adapter(self, reference: object) -> Adapter | None:
        if not isinstance(reference, Mapping | None):
            raise checks.refusal("adapter", "a dict with a name", reference)
        if reference is None:
            return self._engine.core.find_adapter(None)
        name, key = checks.label("an adapter's name", reference.get("name")), reference.get("upload")
        sent = self._engine.core.sent_adapters()
        if key is None:
            saved = None if name in sent else self._saved_adapters.get(name)
            return self._engine.core.find_adapter(saved or AdapterRequest(name))
        check_not_sent(name, sent)
        with self._lock:
            if checks.label("an adapter's upload", key) not in self._uploads:
                raise UploadLostError("the server does not have the adapter that was uploaded")
            self._uploads.move_to_end(key)
            return self._uploads[key]


def _with_fields(function: Callable[..., T], message: Message) -> T:
    try:
        inspect.signature(function).bind(**message)
    except TypeError as error:
        raise InvalidRequestError(f"the message does not fit the operation: {error}") from None
    return function(**message)


def _items(name: str, values: object) -> list[Any]:
    return checks.sized(name, values, _MAX_ITEMS)


def _names(values: object) -> list[str]:
    return [checks.label("a tensor's name", name) for name in _items("the names", values)]

"""An engine whose weights are on a server, which alone knows the load, the version and the state."""

import itertools
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TypeVar

from infer_engines.backends.base import Backend, Job, ModelInfo, ModelRequest, Output
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.adapters import NEEDS_ADMIN_KEY, RemoteAdapters, call_with, reference_to
from infer_engines.backends.remote.client import Client
from infer_engines.backends.remote.errors import TransportError
from infer_engines.backends.remote.http import HttpTransport
from infer_engines.backends.remote.jobs import Batcher
from infer_engines.backends.remote.weight_writer import RemoteWriter, ServerPeer
from infer_engines.engine.commands import EngineThread
from infer_engines.engine.core import EngineCore, UpdateOptions
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.lora import Adapter, AdapterWeights, Weight
from infer_engines.models.serialization import model_from
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.fingerprints import BaseFingerprint
from infer_engines.weights.layout import Layout, WeightSpec
from infer_engines.weights.sources import Source
from infer_engines.weights.transfer.sender import Sender
from infer_engines.weights.transfer.serialization import pack_adapter
from infer_engines.weights.transfer.writer import write_all
from infer_engines.weights.validation import Validator

T = TypeVar("T")

_FOR_ADMINS = (Capability.WEIGHT_UPDATE, Capability.WEIGHT_READ_BACK, Capability.SLEEP)


class RemoteBackend(Backend):
    """Only `add`, `step`, `cancel` and `close` run on the engine's thread, and none of them waits for the server."""

    name = "remote"

    def __init__(
        self, transport: HttpTransport, server: messages.Description, request: ModelRequest, sender: Sender
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="swiftlite-")
        try:
            self.info, skeleton = model_from(server.model, request, self._scratch.name)
        except BaseException:
            self._scratch.cleanup()
            raise
        self.transport, self.max_num_seqs, self.prompting = transport, server.max_num_seqs, server.prompting
        self.sender = sender
        self.lacking = _lacking(server, self.info, transport)
        self.capabilities = frozenset(Capability).difference(self.lacking)
        self.config_layout = Layout(skeleton)  # the server's dtypes and ties may differ
        self._accepted_adapter: object = None
        self._batcher = Batcher(server.max_message_bytes, seeded=Capability.SEED in self.capabilities)
        self.client = Client(transport, self._batcher, max_jobs=max(2 * self.max_num_seqs, 64))
        # Sends what changes the server, so that a call that Ctrl-C has left behind is not overtaken by the next.
        self.admin_thread = EngineThread(step=lambda: False, on_exit=lambda: None, name="swiftlite-admin")

    def check(self, job: Job) -> None:
        """Only that its settings can travel. The server does the rest, when it gets the job."""
        self._batcher.settings_of(job)

    def check_update(self, names: Collection[str] | None) -> None:
        self.transport.call(messages.CHECK_UPDATE, messages.CheckUpdate(names=None if names is None else [*names]))

    def check_adapter(self, adapter: AdapterWeights) -> None:
        """The server is asked once for each kind, since the question is as large as the adapter."""
        if (kind := tuple((name, tensor.shape) for name, tensor in adapter.tensors())) != self._accepted_adapter:
            self.transport.call(messages.CHECK_ADAPTER, pack_adapter(adapter))
            self._accepted_adapter = kind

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
        self.admin_thread.close()
        self.sender.close()
        self._scratch.cleanup()


def _lacking(server: messages.Description, info: ModelInfo, transport: HttpTransport) -> dict[Capability, str]:
    lacking = {} if transport.may_administer else dict.fromkeys(_FOR_ADMINS, NEEDS_ADMIN_KEY)
    for capability in Capability:
        if capability not in server.capabilities:
            reasons = [f"nor does the server's {server.backend} backend", server.lacking.get(capability)]
            lacking[capability] = ": ".join(filter(None, reasons))
    if info.vision is None:
        lacking[Capability.IMAGES] = info.why_no_vision
    return lacking


class RemoteCore(EngineCore):
    """A change pauses our own loop too, since a request may be in flight before the server has heard of it."""

    def __init__(self, backend: RemoteBackend) -> None:
        super().__init__(backend, RemoteAdapters(backend, backend.transport), polls=False)
        self._transport, self._client, self._sender = backend.transport, backend.client, backend.sender
        self._server = ServerPeer(backend.transport, backend.admin_thread)
        self.server_id = backend.transport.server_id
        self._config_layout, loop = backend.config_layout, self.loop
        loop.thread.call(lambda: backend.client.start(loop.deliver, lambda: loop.abort(None)))

    def describe(self) -> str:
        return f"at {self._transport.url}"

    def stats(self) -> EngineStats:
        stats, covered = self.loop.thread.call(self._client.ask_stats).result()
        return replace(stats, waiting=stats.waiting + self.loop.sequences_outside(covered))

    def weight_version(self) -> int:
        return self._state().version

    def sent_adapters(self) -> list[str]:
        return self._state().adapters

    def served_adapter_stamp(self, name: str) -> int | None:
        return self._state().adapter_stamps.get(name)

    def check_ready(self) -> None:
        if unready := self._state().unready:
            raise unready.exception()

    def base_fingerprints(self) -> dict[str, int]:
        return self._transport.call(messages.BASE_FINGERPRINTS, messages.Request()).fingerprints

    def write(
        self, weights: Iterator[Weight], source: Source, validator: Validator, options: UpdateOptions
    ) -> tuple[int, int]:
        def until_all_ranks_have_read(weights: Iterator[Weight]) -> Iterator[Weight]:
            yield from weights
            source.finish()

        def send() -> tuple[int, int]:
            begun, lora = _up_to_the_first_gather(weights, source), options.lora
            request, layout = self._begin(options, team=source.team), validator.layout
            writer = RemoteWriter(
                self._server, self._sender, request, layout, options.cancellation, validator.repeated, lora
            )
            copied = write_all(writer, until_all_ranks_have_read(begun), even_if_none=lora is not None)
            if writer.version is None:
                raise WeightSyncError("the source has no weights")
            return writer.version, copied

        return self._update(options, send)

    def check_base(self, replaced: Collection[str], base: BaseFingerprint | None) -> None:
        tensor = None if base is None else messages.BaseTensor(**base._asdict())
        self._transport.call(messages.CHECK_BASE, messages.CheckBase(replaced=[*replaced], base=tensor))

    def install_adapter(self, name: str, weights: AdapterWeights, options: UpdateOptions, team: int | None) -> int:
        request = self._begin(options, team=team, adapter=name)
        writer = RemoteWriter(self._server, self._sender, request, self._config_layout, options.cancellation)

        def send() -> int:
            try:
                writer.begin()
                writer.send(pack_adapter(weights))
                writer.commit()
            except BaseException:
                writer.abort()
                raise
            assert writer.version is not None
            return writer.version

        return self._update(options, send)

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        request = messages.WithAdapter(adapter=reference_to(adapter))
        return call_with(self._transport, messages.FINGERPRINTS, request, adapter).fingerprints

    def sleep(self, *, discard: bool) -> None:
        def send() -> None:
            self._transport.call(messages.SLEEP, messages.Sleep(level=2 if discard else 1))

        with self.weights_lock:
            self.loop.while_paused("wait", lambda: self._server.thread.call(send))

    def wake_up(self) -> None:
        self._server.thread.call(lambda: self._transport.call(messages.WAKE_UP, messages.Request()))

    def flush_cache(self) -> None:
        self.loop.thread.check_open()
        if not self._transport.may_administer:
            raise UnsupportedError(f"the remote backend does not support flush_cache: {NEEDS_ADMIN_KEY}")
        self._transport.call(messages.FLUSH_CACHE, messages.Request())

    def _state(self) -> messages.State:
        self.loop.thread.check_open()
        return self._transport.call(messages.STATE, messages.Request())

    def _begin(self, options: UpdateOptions, **fields: object) -> messages.BeginUpdate:
        fields |= {name: getattr(options, name) for name in ("partial", "in_flight", "version", "frequencies")}
        fields |= {"has_lora": options.lora is not None, "timeout": self._transport.timeout}
        return messages.BeginUpdate.parse(fields)

    def _update(self, options: UpdateOptions, send: Callable[[], T]) -> T:
        try:
            with self.weights_lock:
                self._server.thread.call(lambda: None)  # an interrupted `sleep` may still be on its way
                return self.loop.while_paused(options.in_flight, send, options.cancellation)
        except TransportError as error:
            state = "The server has wholly the old weights or the new, or refuses to generate"
            raise WeightSyncError(f"{error}. {state}: send the update again") from None


def _up_to_the_first_gather(weights: Iterator[Weight], source: Source) -> Iterator[Weight]:
    """The same weights, begun. The ranks have then met, so the source knows its team."""
    ahead = [*itertools.islice(weights, 1)]
    while source.sharded and source.team is None and (weight := next(weights, None)):
        ahead.append(weight)
    return itertools.chain((ahead.pop(0) for _ in range(len(ahead))), weights)

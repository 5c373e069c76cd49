"""The one `InferEngine`: it checks a call's arguments, and has its core do the work. The protocol documents it."""

import itertools
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any, Self, get_args

from infer_engines import checks
from infer_engines.engine.cancellation import Cancellation
from infer_engines.engine.core import EngineCore, UpdateOptions
from infer_engines.engine.output_processor import RequestState
from infer_engines.engine.result_queue import BlockingCall, ResultStream, checked
from infer_engines.engine.weight_updater import WeightUpdater
from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.lora import Adapter
from infer_engines.protocol import Capability, Configs, EngineStats, InFlight, Stream, SyncReport, WeightSource
from infer_engines.requests import MAX_SCALE, MAX_TOP_LOGPROBS, AdapterRequest, InferRequest, RequestConfig, RequestLike
from infer_engines.responses import InferResponse
from infer_engines.weights.sources import Source


class Engine:
    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.backend_name, info = core.backend.name, core.backend.info
        self.model_name, self.max_model_len = info.name, info.max_model_len
        self.tokenizer, self.generation_config, self.vision = info.tokenizer, info.generation_config, info.vision
        self.server_id = core.server_id
        self._inputs = core.input_processor
        self._updater = WeightUpdater(core)
        # Also at exit, where a thread inside torch would crash Python.
        weakref.finalize(self, core.loop.thread.abandon)

    def __repr__(self) -> str:
        return f"<InferEngine {self.model_name} {self.core.describe()}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def capabilities(self) -> frozenset[Capability]:
        return self.core.backend.capabilities

    @property
    def deterministic(self) -> bool:
        return "deterministic" in self.core.features

    @property
    def weight_version(self) -> int:
        return self.core.weight_version()

    @property
    def shares_weights(self) -> bool:
        return self.core.backend.shared_module is not None

    def infer(
        self,
        requests: Iterable[RequestLike],
        config: Configs = None,
        *,
        adapter_request: AdapterRequest | None = None,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        with self.core.call_lock, self.core.blocking_call():
            adapter = self.core.find_adapter(adapter_request)
            prepared = self._prepare(_paired(requests, config), adapter)
            states = [checked(position, state, return_exceptions) for position, state in enumerate(prepared)]
            return self.core.run(states, adapter_request, use_tqdm, return_exceptions)

    def infer_iter(
        self,
        requests: Iterable[RequestLike],
        config: Configs = None,
        *,
        ordered: bool = True,
        adapter_request: AdapterRequest | None = None,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        self.core.check_nonblocking("infer_iter")
        adapter = self.core.find_adapter(adapter_request)
        states = self._prepare(_paired(requests, config), adapter)

        def results() -> Generator[Any, None, None]:
            window = 2 * self.core.backend.max_num_seqs
            with BlockingCall(self.core.loop, use_tqdm, len(requests) if isinstance(requests, Sized) else None) as call:
                yield from call.run_lazily(states, window=window, ordered=ordered, return_exceptions=return_exceptions)

        return results()

    async def infer_async(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> InferResponse:
        self.core.check_nonblocking("infer_async")
        state = self._inputs.generation(request, config, self.core.find_adapter(adapter_request), on_event_loop=True)
        response: InferResponse = await anext(ResultStream(self.core.loop, state, self))
        return response

    def stream(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> Stream:
        return self._stream(request, config, adapter_request, on_event_loop=False)

    def stream_async(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> Stream:
        return self._stream(request, config, adapter_request, on_event_loop=True)

    def score(
        self,
        sequences: Iterable[Sequence[int] | InferRequest],
        *,
        start: int | Iterable[int] = 1,
        temperature: float = 1.0,
        top_logprobs: int | None = None,
        adapter_request: AdapterRequest | None = None,
    ) -> list[list[Any]]:
        with self.core.call_lock, self.core.blocking_call():
            adapter = self.core.find_adapter(adapter_request)
            self._inputs.require(Capability.SCORE, "score")
            sequences = list(checks.many("sequences", sequences))
            starts = _starts(start, len(sequences))
            temperature = checks.number("temperature", temperature, low=0, high=MAX_SCALE) or 1.0
            if top_logprobs is not None:
                top_logprobs = checks.integer("top_logprobs", top_logprobs, low=0, high=MAX_TOP_LOGPROBS)
            states = []
            for position, sequence in enumerate(sequences):
                try:
                    states.append(self._inputs.scoring(sequence, starts[position], temperature, adapter, top_logprobs))
                except SwiftliteError as error:
                    checked(position, error, return_exceptions=False)
            items: list[object] = [state if state.wanted or state.prepare else [] for state in states]
            return self.core.run(items, adapter_request, use_tqdm=None, return_exceptions=False)

    def abort(self, request_id: str | None = None) -> None:
        self._inputs.require(Capability.ABORT, "abort")
        if not isinstance(request_id, str | None):
            raise checks.refusal("request_id", "a string", request_id)
        self.core.loop.abort(request_id)

    def update_weights(
        self,
        source: WeightSource,
        *,
        partial: bool = False,
        in_flight: InFlight = "wait",
        adapter: str | None = None,
        version: int | None = None,
        merge_lora: bool | None = None,
    ) -> SyncReport:
        return self._update(source, partial, in_flight, adapter, version, merge_lora, Cancellation())

    async def update_weights_async(
        self,
        source: WeightSource,
        *,
        partial: bool = False,
        in_flight: InFlight = "wait",
        adapter: str | None = None,
        version: int | None = None,
        merge_lora: bool | None = None,
    ) -> SyncReport:
        cancellation = Cancellation()

        def update() -> SyncReport:
            return self._update(source, partial, in_flight, adapter, version, merge_lora, cancellation)

        # A collective must run on the thread, and so the device, that the trainer's others run on.
        return update() if Source(source).may_gather else await cancellation.run_in_thread(update)

    def mismatched_weights(self, source: WeightSource, *, adapter_request: AdapterRequest | None = None) -> list[str]:
        with Source(source) as reader:
            self.core.require(Capability.WEIGHT_READ_BACK, "reading weights back")
            return self._updater.mismatched(reader, self.core.find_adapter(adapter_request))

    def sleep(self, level: int = 1) -> None:
        self.core.require(Capability.SLEEP, "sleep")
        self.core.sleep(discard=checks.integer("level", level, low=1, high=2) == 2)

    def wake_up(self) -> None:
        self.core.require(Capability.SLEEP, "wake_up")
        self.core.wake_up()

    def flush_cache(self) -> None:
        self.core.flush_cache()

    def stats(self) -> EngineStats:
        return self.core.stats()

    def close(self) -> None:
        self.core.close()

    def _update(
        self,
        source: WeightSource,
        partial: bool,
        in_flight: InFlight,
        adapter: str | None,
        version: int | None,
        merge_lora: bool | None,
        cancellation: Cancellation,
    ) -> SyncReport:
        with Source(source, "all" if adapter is None else "adapter") as reader:
            self.core.require(Capability.WEIGHT_UPDATE, "update_weights")
            checks.one_of("in_flight", in_flight, get_args(InFlight))
            checks.flag("partial", partial)
            if version is not None:
                version = checks.integer("version", version, low=0)
            if merge_lora is not None:
                checks.flag("merge_lora", merge_lora)
            options = UpdateOptions(partial, in_flight, version, cancellation=cancellation)
            if adapter is None and reader.part != "adapter":
                return self._updater.update(reader, options, self.core.merge_lora if merge_lora is None else merge_lora)
            self.core.require(Capability.ADAPTERS, "adapter")
            if partial:
                raise InvalidRequestError("an adapter is replaced whole, so partial=True does not go with adapter=")
            if merge_lora:
                raise InvalidRequestError("a named adapter is kept apart, so merge_lora=True does not go with adapter=")
            return self._updater.update_adapter(checks.label("adapter", adapter), reader, options)

    def _stream(
        self, request: object, config: object, adapter_request: AdapterRequest | None, *, on_event_loop: bool
    ) -> Stream:
        adapter = self.core.find_adapter(adapter_request)
        self._inputs.require(Capability.STREAMING, "streaming")
        state = self._inputs.generation(request, config, adapter, streaming=True, on_event_loop=on_event_loop)
        return ResultStream(self.core.loop, state, self)

    def _prepare(
        self, paired: Iterable[tuple[object, object, int]], adapter: Adapter | None
    ) -> Iterator[RequestState | SwiftliteError]:
        for request, config, seed_position in paired:
            try:
                yield self._inputs.generation(request, config, adapter, seed_position)
            except SwiftliteError as error:
                yield error


def _starts(start: Any, count: int) -> list[int]:
    """One for each of `count` sequences."""
    start = start.tolist() if hasattr(start, "tolist") else start
    if isinstance(start, str | bytes | Set | Mapping) or not isinstance(start, Iterable):
        return [checks.integer("start", start, low=1)] * count
    starts = [checks.integer(f"start[{at}]", each, low=1) for at, each in enumerate(itertools.islice(start, count + 1))]
    if len(starts) != count:
        raise InvalidRequestError(f"there are {'more' if len(starts) > count else 'fewer'} starts than sequences")
    return starts


def _paired(requests: object, config: object) -> Iterable[tuple[object, object, int]]:
    """Each request, its config, and the position that varies its seed: one config for many must not repeat samples."""
    requests = checks.many("requests", requests)
    if isinstance(config, RequestConfig | None):
        return zip(requests, itertools.repeat(config), itertools.count())
    if isinstance(config, str | Mapping) or not isinstance(config, Iterable):
        raise checks.refusal("config", "a RequestConfig, or a list with one for each request", config)
    return _one_config_each(requests, config)


def _one_config_each(requests: Iterable[object], configs: Iterable[object]) -> Iterator[tuple[object, object, int]]:
    absent = object()
    for request, config in itertools.zip_longest(requests, configs, fillvalue=absent):
        if request is absent or config is absent:
            raise InvalidRequestError(f"there are {'more' if request is absent else 'fewer'} configs than requests")
        yield request, config, 0

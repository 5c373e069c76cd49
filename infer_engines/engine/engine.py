"""The one front that every backend shares. `protocol.InferEngine` documents its methods."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Self, get_args

from infer_engines import checks
from infer_engines.backends.base import Adapter, Backend, ModelInfo
from infer_engines.engine.input_processor import TaskFactory
from infer_engines.engine.loop import EngineLoop
from infer_engines.engine.output_processor import Task
from infer_engines.engine.progress import Progress
from infer_engines.engine.result_queue import Call, Subscription, checked, run_all, run_lazily
from infer_engines.engine.weight_updater import WeightKeeper
from infer_engines.errors import InvalidRequestError, SwiftliteError
from infer_engines.protocol import Capability, Configs, EngineStats, InFlight, Stream, SyncReport, WeightSource
from infer_engines.requests import MAX_SCALE, AdapterRequest, InferRequest, RequestConfig, RequestLike
from infer_engines.responses import InferResponse
from infer_engines.weights.sources import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Engine:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tasks = TaskFactory(backend)
        self._loop, self._weights = self._start()
        weakref.finalize(self, self._loop.abandon)  # also at exit, where a thread inside torch would crash Python

    def __repr__(self) -> str:
        return f"<InferEngine {self._backend.info.name} on {self._backend.name}, weights v{self.weight_version}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._backend.info.tokenizer

    @property
    def capabilities(self) -> frozenset[Capability]:
        return self._backend.capabilities

    @property
    def weight_version(self) -> int:
        return self._loop.state.version

    @property
    def shares_weights(self) -> bool:
        return self._backend.shares_weights

    @property
    def info(self) -> ModelInfo:
        """For the rollouts, the server and the app, like the next two, and no part of the protocol."""
        return self._backend.info

    @property
    def sent_adapters(self) -> list[str]:
        return list(self._weights.adapters.sent)

    def check_ready(self) -> None:
        """Raises what a request would now, without waiting for a step."""
        self._loop.check_alive()
        self._loop.state.check_ready()

    def infer(
        self,
        requests: Iterable[RequestLike],
        config: Configs = None,
        *,
        adapter_request: AdapterRequest | None = None,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        adapter = self._adapter(adapter_request)
        prepared = self._prepare(_paired(requests, config), adapter)
        tasks = [checked(position, task, return_exceptions) for position, task in enumerate(prepared)]
        return self._run(tasks, adapter_request, use_tqdm, return_exceptions)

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
        adapter = self._adapter(adapter_request)
        tasks = self._prepare(_paired(requests, config), adapter)

        def results() -> Generator[Any, None, None]:
            call = Call(self._loop, Progress(use_tqdm, len(requests) if isinstance(requests, Sized) else None))
            window = 2 * self._backend.max_num_seqs
            yield from run_lazily(call, tasks, window=window, ordered=ordered, return_exceptions=return_exceptions)

        return results()

    async def infer_async(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> InferResponse:
        adapter = self._adapter(adapter_request)
        response: InferResponse = await anext(
            Subscription(self._loop, self._tasks.generation(request, config, adapter), self)
        )
        return response

    def stream(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> Stream:
        adapter = self._adapter(adapter_request)
        self._tasks.require(Capability.STREAMING, "streaming")
        return Subscription(self._loop, self._tasks.generation(request, config, adapter, streaming=True), self)

    stream_async = stream

    def score(
        self,
        sequences: Iterable[Sequence[int] | InferRequest],
        *,
        start: int = 1,
        temperature: float = 1.0,
        adapter_request: AdapterRequest | None = None,
    ) -> list[list[float]]:
        adapter = self._adapter(adapter_request)
        self._tasks.require(Capability.SCORE, "score")
        start = checks.integer("start", start, low=1)
        temperature = checks.number("temperature", temperature, low=0, high=MAX_SCALE) or 1.0
        tasks = []
        for position, sequence in enumerate(checks.many("sequences", sequences)):
            try:
                tasks.append(self._tasks.scoring(sequence, start, temperature, adapter))
            except SwiftliteError as error:
                checked(position, error, return_exceptions=False)
        return self._run([task if task.wanted or task.prepare else [] for task in tasks], adapter_request, None, False)

    def abort(self, request_id: str | None = None) -> None:
        self._tasks.require(Capability.ABORT, "abort")
        if not isinstance(request_id, str | None):
            raise checks.refusal("request_id", "a string", request_id)
        self._loop.abort(request_id)

    def update_weights(
        self,
        source: WeightSource,
        *,
        partial: bool = False,
        in_flight: InFlight = "wait",
        adapter: str | None = None,
        version: int | None = None,
    ) -> SyncReport:
        with Source(source, "all" if adapter is None else "adapter") as reader:
            self._require(Capability.WEIGHT_UPDATE, "update_weights")
            checks.one_of("in_flight", in_flight, get_args(InFlight))
            checks.flag("partial", partial)
            if version is not None:
                version = checks.integer("version", version, low=0)
            if adapter is None and reader.part != "adapter":
                return self._weights.update(reader, partial=partial, in_flight=in_flight, version=version)
            self._require(Capability.ADAPTERS, "adapter")
            if partial:
                raise InvalidRequestError("an adapter is replaced whole, so partial=True does not go with adapter=")
            name = checks.label("adapter", adapter)
            return self._weights.update_adapter(name, reader, in_flight=in_flight, version=version)

    async def update_weights_async(
        self,
        source: WeightSource,
        *,
        partial: bool = False,
        in_flight: InFlight = "wait",
        adapter: str | None = None,
        version: int | None = None,
    ) -> SyncReport:
        def update() -> SyncReport:
            return self.update_weights(source, partial=partial, in_flight=in_flight, adapter=adapter, version=version)

        # A collective must run on the thread, and so the device, that the trainer's others run on.
        return update() if Source(source).may_gather else await asyncio.to_thread(update)

    def mismatched_weights(self, source: Source, adapter_request: AdapterRequest | None) -> list[str]:
        """For `check_parity`, and no part of the protocol."""
        return self._weights.mismatched(source, self._adapter(adapter_request))

    def sleep(self, level: int = 1) -> None:
        self._require(Capability.SLEEP, "sleep")
        self._weights.sleep(discard=checks.integer("level", level, low=1, high=2) == 2)

    def wake_up(self) -> None:
        self._require(Capability.SLEEP, "wake_up")
        self._weights.wake_up()

    def flush_cache(self) -> None:
        self._loop.call(self._backend.flush_cache)

    def stats(self) -> EngineStats:
        return self._loop.stats()

    def close(self) -> None:
        self._loop.close()
        self._weights.adapters.clear()
        if vision := self.info.vision:
            vision.forget()

    def _start(self) -> tuple[EngineLoop, WeightKeeper]:
        loop = EngineLoop(self._backend)
        return loop, WeightKeeper(self._backend, loop)

    def _run(
        self, items: Sequence[object], adapter: AdapterRequest | None, use_tqdm: bool | None, return_exceptions: bool
    ) -> list[Any]:
        """`ColocatedEngine` makes this collective, and names the adapter to the other ranks."""
        return run_all(Call(self._loop, Progress(use_tqdm, len(items))), items, return_exceptions)

    def _require(self, capability: Capability, option: str) -> None:
        self._loop.check_open()
        self._tasks.require(capability, option)

    def _adapter(self, request: AdapterRequest | None) -> Adapter | None:
        """Each call that generates starts here."""
        self._loop.check_open()
        if request is None:
            return None
        self._tasks.require(Capability.ADAPTERS, "adapter_request")
        return self._weights.adapters.find(request)

    def _prepare(
        self, paired: Iterable[tuple[object, object, int]], adapter: Adapter | None
    ) -> Iterator[Task | SwiftliteError]:
        for request, config, seed_position in paired:
            try:
                yield self._tasks.generation(request, config, adapter, seed_position)
            except SwiftliteError as error:
                yield error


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

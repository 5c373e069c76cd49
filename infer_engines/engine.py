"""The one front that every backend shares. `protocol.InferEngine` documents its methods."""

from __future__ import annotations

import asyncio
import itertools
import threading
import time
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Self, get_args

from infer_engines import checks
from infer_engines.backends.base import Backend
from infer_engines.errors import InvalidRequestError, SwiftliteError, UnsupportedError
from infer_engines.jobs import TaskFactory
from infer_engines.loop import EngineLoop
from infer_engines.progress import Progress
from infer_engines.protocol import Capability, Configs, EngineStats, InFlight, Stream, SyncReport, WeightSource
from infer_engines.requests import MAX_SCALE, AdapterRequest, InferRequest, RequestConfig, RequestLike
from infer_engines.responses import InferResponse
from infer_engines.tasks import Task
from infer_engines.waiting import Call, Subscription, checked, run_all, run_lazily
from infer_engines.weights.update import Update

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Engine:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._tasks = TaskFactory(backend)
        self._loop = EngineLoop(backend)
        self._update_lock = threading.Lock()
        weakref.finalize(self, self._loop.close)  # also at exit, where a thread inside torch would crash Python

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
        return self._loop.weight_version

    @property
    def shares_weights(self) -> bool:
        return self._backend.shares_weights

    def infer(
        self,
        requests: Iterable[RequestLike],
        config: Configs = None,
        *,
        adapter_request: AdapterRequest | None = None,
        use_tqdm: bool | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        self._check_call(adapter_request)
        prepared = self._prepare(_paired(requests, config))
        tasks = [checked(position, task, return_exceptions) for position, task in enumerate(prepared)]
        return run_all(Call(self._loop, Progress(use_tqdm, len(tasks))), tasks, return_exceptions)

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
        self._check_call(adapter_request)
        tasks = self._prepare(_paired(requests, config))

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
        self._check_call(adapter_request)
        response: InferResponse = await anext(Subscription(self._loop, self._tasks.generation(request, config), self))
        return response

    def stream(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> Stream:
        self._check_call(adapter_request)
        self._tasks.require(Capability.STREAMING, "streaming")
        return Subscription(self._loop, self._tasks.generation(request, config, streaming=True), self)

    stream_async = stream

    def score(
        self,
        sequences: Iterable[Sequence[int] | InferRequest],
        *,
        start: int = 1,
        temperature: float = 1.0,
        adapter_request: AdapterRequest | None = None,
    ) -> list[list[float]]:
        self._check_call(adapter_request)
        self._tasks.require(Capability.SCORE, "score")
        start = checks.integer("start", start, low=1)
        temperature = checks.number("temperature", temperature, low=0, high=MAX_SCALE) or 1.0
        tasks = []
        for position, sequence in enumerate(_many("sequences", sequences)):
            try:
                tasks.append(self._tasks.scoring(sequence, start, temperature))
            except SwiftliteError as error:
                checked(position, error, return_exceptions=False)
        call = Call(self._loop, Progress(None, len(tasks)))
        return run_all(call, [task if task.wanted else [] for task in tasks], return_exceptions=False)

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
        self._check_call(adapter)
        self._tasks.require(Capability.WEIGHT_UPDATE, "update_weights")
        checks.one_of("in_flight", in_flight, get_args(InFlight))
        if version is not None:
            version = checks.integer("version", version, low=0)
        with self._update_lock:
            started = time.perf_counter()
            update = Update(self._backend, self._loop, source, partial=checks.flag("partial", partial))
            with self._loop.paused(in_flight):
                update.apply(self.weight_version + 1 if version is None else version)
            return update.report(time.perf_counter() - started)

    async def update_weights_async(
        self,
        source: WeightSource,
        *,
        partial: bool = False,
        in_flight: InFlight = "wait",
        adapter: str | None = None,
        version: int | None = None,
    ) -> SyncReport:
        return await asyncio.to_thread(
            self.update_weights, source, partial=partial, in_flight=in_flight, adapter=adapter, version=version
        )

    def sleep(self, level: int = 1) -> None:
        raise UnsupportedError(f"the {self._backend.name} backend does not support sleep")

    def wake_up(self) -> None:
        raise UnsupportedError(f"the {self._backend.name} backend does not support wake_up")

    def flush_cache(self) -> None:
        self._loop.call(self._backend.flush_cache)

    def stats(self) -> EngineStats:
        return self._loop.stats()

    def close(self) -> None:
        self._loop.close()

    def _check_call(self, adapter: object) -> None:
        self._loop.check_open()
        if adapter is not None:
            self._tasks.require(Capability.ADAPTERS, "adapters (adapter_request, adapter)")

    def _prepare(self, paired: Iterable[tuple[object, object, int]]) -> Iterator[Task | SwiftliteError]:
        for request, config, seed_position in paired:
            try:
                yield self._tasks.generation(request, config, seed_position)
            except SwiftliteError as error:
                yield error


def _many(name: str, values: object) -> Iterable[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise checks.refusal(name, "a list (put a single one in brackets)", values)
    return values


def _paired(requests: object, config: object) -> Iterable[tuple[object, object, int]]:
    """Each request, its config, and the position that varies its seed: one config for many must not repeat samples."""
    requests = _many("requests", requests)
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

"""The core of a model that is split between a trainer's ranks, which must all run the same steps."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import distributed

from infer_engines.backends.base import Backend
from infer_engines.engine.core import LocalCore
from infer_engines.engine.output_processor import RequestState
from infer_engines.engine.result_queue import checked
from infer_engines.errors import EngineError, SwiftliteError, UnsupportedError
from infer_engines.requests import AdapterRequest
from infer_engines.weights.sharding import all_gather


class CollectiveCore(LocalCore):
    """`infer` and `score` are collective. Each rank runs every rank's requests, in one order, and keeps its own."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._group = backend.colocated_group
        self.call_lock = threading.Lock()
        self._has_joined = False

    def check_nonblocking(self, call: str) -> None:
        raise UnsupportedError(
            f"under colocated tensor parallelism the {self.backend.name} backend has no {call}: "
            "call infer on every rank"
        )

    @contextlib.contextmanager
    def blocking_call(self) -> Iterator[None]:
        """A rank whose own call is refused still has to run the others' requests."""
        self._has_joined = False
        try:
            yield
        except Exception:
            if not self._has_joined:
                with contextlib.suppress(SwiftliteError):
                    self.run([], None, use_tqdm=False, return_exceptions=True)
            raise

    def run(
        self, items: Sequence[object], adapter: AdapterRequest | None, use_tqdm: bool | None, return_exceptions: bool
    ) -> list[Any]:
        items = [checked(position, _with_images(item), return_exceptions) for position, item in enumerate(items)]
        self._has_joined = True
        rank = distributed.get_rank(self._group)
        outlines = [
            (item.request_id, replace(item.job, adapter=None), item.continues_text)
            for item in items
            if isinstance(item, RequestState)
        ]
        calls = all_gather((adapter, outlines), self._group)
        by_rank: list[Sequence[object]] = []
        with self._agreeing():
            for other, (request, theirs) in enumerate(calls):
                their_adapter = self.find_adapter(request)
                twins = [
                    self.input_processor.of_job(
                        f"{name} of rank {other}", replace(job, adapter=their_adapter), continues_text=raw
                    )
                    for name, job, raw in theirs
                ]
                for twin in twins:
                    self.weights.check(twin.job)
                by_rank.append(items if other == rank else twins)
        everything = [item for ranks_items in by_rank for item in ranks_items]
        results = super().run(everything, adapter, use_tqdm, return_exceptions=True)
        first = sum(map(len, by_rank[:rank]))
        own = results[first : first + len(items)]
        return [checked(position, result, return_exceptions) for position, result in enumerate(own)]

    @contextlib.contextmanager
    def _agreeing(self) -> Iterator[None]:
        """Raises on every rank unless all can start, on the same weights."""
        try:
            yield
        except Exception as error:
            all_gather(f"cannot run: {error}", self._group)
            raise
        own = f"has weights of version {self.weights.version}"
        for rank, state in enumerate(all_gather(own, self._group)):
            if state != own:
                raise EngineError(f"this rank {own}, but rank {rank} of its tensor-parallel group {state}")


def _with_images(item: object) -> object:
    """Now, and not in the pool, where the ranks' requests would become ready in different orders."""
    if not isinstance(item, RequestState) or item.prepare is None:
        return item
    results: list[object] = []
    item.deliver = results.append
    try:
        item.adopt(item.prepare())
    except SwiftliteError as error:
        item.fail(error)
    return results[0] if results else item

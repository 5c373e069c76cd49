"""Training batches from a lazy stream of prompts: dynamic sampling, partial rollouts and asynchronous RL."""

import contextlib
import inspect
import math
import os
import queue
import sys
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from infer_engines import checks
from infer_engines.engine.background import BackgroundLoop
from infer_engines.engine.core import EngineCore
from infer_engines.engine.futures import POLL_SECONDS, SafeFuture, check_not_forked
from infer_engines.engine.weight_state import adapter_stamp
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.protocol import Capability, InferEngine
from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig
from infer_engines.responses import InferResponse
from swiftlite.rollout.batches import RolloutBatch, Row, collate, rows_of
from swiftlite.rollout.inputs import (
    as_requests,
    config_for_step,
    images_in,
    reseeded,
    with_images_read,
    without_other_columns,
)
from swiftlite.rollout.resuming import Resumer

Reward = Callable[[Any, RolloutBatch], Any]
Keep = Callable[[RolloutBatch], Any]

_PATIENCE = 256  # groups in a row that come to nothing, unless 16 batches are more
_MAX_BATCHES_OPEN = 4
_MIN_PASS_RATE = 0.25  # that more prompts are started to make up for


def stream_batches(
    engine: InferEngine,
    prompts: Iterable[Any],
    config: RequestConfig | None,
    *,
    groups: int,
    reward: Reward | None = None,
    keep: Keep | None = None,
    max_staleness: int = 0,
    step: int = 0,
    adapter_request: AdapterRequest | None = None,
) -> Generator[RolloutBatch, None, None]:
    """Yields a batch as soon as `groups` groups, each the `config.n` samples of a prompt, have ended and been kept.

    `reward(prompt, group)`, plain or async, gives a number for each sample, and `keep(group)` sees those as
    `group.rewards`. No token of a batch is more than `max_staleness` versions behind the engine's weights.
    """
    for name, function in (("reward", reward), ("keep", keep)):
        if function is not None and not callable(function):
            raise checks.refusal(name, "a function", function)
    return _Scheduler(
        engine,
        checks.many("prompts", prompts),
        config_for_step(config, step),
        checks.integer("groups", groups, low=1),
        reward,
        keep,
        checks.integer("max_staleness", max_staleness, low=0),
        adapter_request,
    ).batches()


@dataclass(eq=False)
class _Group:
    index: int  # of its prompt in the stream
    prompt: Any  # as it was given
    request: InferRequest
    started: int  # the scheduler's count of updates at that time
    attempt: int = 0
    rows: list[Row] = field(default_factory=list)  # none until it has a token
    calls: int = 0
    is_kept: bool = False

    @property
    def has_ended(self) -> bool:
        return bool(self.rows) and all(row.finish_reason != "abort" for row in self.rows)


@dataclass(frozen=True)
class _Call:
    group: _Group
    take: Callable[[Any], None]
    request_id: str | None = None  # None for a reward


class _Scheduler:
    """Runs on the caller's thread, as do `prompts`, `keep` and a plain `reward`."""

    _loop: BackgroundLoop

    def __init__(
        self,
        engine: InferEngine,
        prompts: Iterable[Any],
        config: RequestConfig,
        size: int,
        reward: Reward | None,
        keep: Keep | None,
        max_staleness: int,
        adapter_request: AdapterRequest | None,
    ) -> None:
        self._engine, self._config, self._adapter_request = engine, config, adapter_request
        self._core: EngineCore | None = getattr(engine, "core", None)  # a user's wrapper may not forward it
        self._prompts = enumerate(prompts)
        self._size, self._reward, self._keep, self._max_staleness = size, reward, keep, max_staleness
        self._resumer = Resumer(engine, config)
        self._id_prefix = f"rollout-{uuid.uuid4().hex}-"
        self._open: dict[int, _Group] = {}  # neither yielded nor rejected, by index
        self._calls: dict[SafeFuture[Any], _Call] = {}
        self._endings: queue.SimpleQueue[None] = queue.SimpleQueue()  # an item for each call that has ended
        self._pid = os.getpid()
        self._version, self._updates = engine.weight_version, 0
        self._saved = self._adapter_stamp()
        self._stride = 1  # updates between the last two batches
        self._kept = self._rejected = self._fruitless = 0
        self._has_restarted = False
        if engine.shares_weights and Capability.ABORT in engine.capabilities:
            self._check_can_resume()

    def batches(self) -> Generator[RolloutBatch, None, None]:
        self._loop = BackgroundLoop("swiftlite-rollouts")
        with contextlib.closing(self._loop), self._resuming_after_updates():
            while chosen := self._collect():
                batch = collate(self._engine, self._config, [row for group in chosen for row in group.rows])
                if self._engine.shares_weights or not self._max_staleness:
                    self._pause()
                else:  # while the trainer steps, sample no more than it can use in time
                    self._fill(self._window() - self._size)
                yield batch
                self._stride = max(self._count_updates(at_least=int(self._may_change_unseen())), 1)
        if self._rejected and not self._kept:
            raise InvalidRequestError(f"keep rejected all {self._rejected} groups, so there is no batch")

    def _resuming_after_updates(self) -> contextlib.AbstractContextManager[None]:
        """By default an update would wait for the longest answer."""
        if self._core is None or self._resumer.obstacle or Capability.ABORT not in self._engine.capabilities:
            return contextlib.nullcontext()
        return self._core.loop.resumable(self._id_prefix)

    def _collect(self) -> list[_Group]:
        """The next batch's groups, which are fewer only at the end of the prompts."""
        while True:
            self._take_results()
            self._count_updates()
            for group in [*self._open.values()]:
                if self._updates - group.started > self._max_staleness:
                    self._restart(group)
                elif group.has_ended and not (group.is_kept or group.calls):
                    self._score(group)
            oldest_first = sorted(self._open.values(), key=lambda group: group.started)
            chosen = [group for group in oldest_first if group.is_kept][: self._size]
            is_complete = len(chosen) == self._size and not any(map(self._is_overdue, oldest_first[: self._size]))
            if not is_complete:
                self._fill(self._window())
            if is_complete or not self._calls:
                return [self._open.pop(index) for index in sorted(group.index for group in chosen)]
            while not self._wait():
                pass

    def _is_overdue(self, group: _Group) -> bool:
        """Whether a batch waits for it. Once answers are seen to outlast their versions, that costs less than
        starting them again, and a long prompt is sure to get through."""
        is_last_chance = self._updates + self._stride - group.started > self._max_staleness
        return self._has_restarted and is_last_chance and not group.is_kept

    def _window(self) -> int:
        """The groups that can be yielded before they grow too stale."""
        return self._size * min(1 + self._max_staleness // self._stride, _MAX_BATCHES_OPEN)

    def _fill(self, wanted: int) -> None:
        """Opens as many groups as will leave `wanted` after `keep`, and sets all to work."""
        kept = sum(group.is_kept for group in self._open.values())
        pass_rate = max((self._kept + 1) / (self._kept + self._rejected + 1), _MIN_PASS_RATE)
        limit = kept + round((wanted - kept) / pass_rate)
        for group in self._open.values():
            if not (group.calls or group.has_ended):
                self._start(group)
        while len(self._open) < limit and (following := next(self._prompts, None)):
            index, prompt = following
            with _naming_prompt(index):
                [request] = with_images_read(self._engine, as_requests([without_other_columns(prompt)]))
            self._open[index] = group = _Group(index, prompt, request, self._updates)
            self._start(group)

    def _start(self, group: _Group) -> None:
        if group.rows and self._resumer.obstacle:
            self._check_can_resume()
            self._restart(group)
        if not group.rows:
            group.started = self._updates
            config = reseeded(self._config, group.index, group.attempt)
            self._ask(group, group.request, config, partial(self._take_group, group))
        for sample, row in enumerate(group.rows):
            if row.finish_reason == "abort":
                request, config = self._resumer.rest_of(row)
                config = reseeded(config, group.index, group.attempt, sample, len(row.completion_ids))
                self._ask(group, request, config, partial(self._take_rest, group, row))

    def _ask(self, group: _Group, request: InferRequest, config: RequestConfig, take: Callable[[Any], None]) -> None:
        request = replace(request, request_id=self._id_prefix + uuid.uuid4().hex)
        answer = self._engine.infer_async(request, config, adapter_request=self._adapter_request)
        self._submit(answer, _Call(group, take, request.request_id))

    def _submit(self, work: Coroutine[Any, Any, Any], call: _Call) -> None:
        self._calls[self._loop.submit(work, on_done=partial(self._endings.put, None))] = call
        call.group.calls += 1

    def _wait(self) -> bool:
        """For a short while. Returns whether any call has ended."""
        check_not_forked(self._pid)
        try:
            self._endings.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return False
        while not self._endings.empty():
            self._endings.get()
        return True

    def _take_group(self, group: _Group, response: InferResponse) -> None:
        # Aborted before its first token, a prompt may not have got its images' ids yet.
        if any(choice.token_ids or choice.finish_reason != "abort" for choice in response.choices):
            group.rows = rows_of(response, group.index, images_in(group.request))

    def _take_rest(self, group: _Group, row: Row, response: InferResponse) -> None:
        self._resumer.extend(row, response.choices[0], group.request)

    def _take_results(self) -> None:
        for future in [future for future in self._calls if future.done()]:
            call = self._calls.pop(future)
            call.group.calls -= 1
            with _naming_prompt(call.group.index):
                call.take(future.result())

    def _pause(self) -> None:
        """Leaves nothing of ours in the engine. One that cannot abort has to finish."""

        async def abort(request_ids: list[str]) -> None:  # on the loop, and so after the calls have begun
            for request_id in request_ids:
                self._engine.abort(request_id)

        while self._calls:
            if Capability.ABORT in self._engine.capabilities:
                self._loop.submit(abort([c.request_id for c in self._calls.values() if c.request_id])).result()
            while not all(future.done() for future in self._calls) and self._wait():
                pass
            self._take_results()

    def _count_updates(self, at_least: int = 0) -> int:
        version, saved = self._engine.weight_version, self._adapter_stamp()
        updates = max(abs(version - self._version), int(saved != self._saved), at_least)
        self._version, self._saved, self._updates = version, saved, self._updates + updates
        return updates

    def _adapter_stamp(self) -> int | None:
        """The engine reads an adapter's folder again after each save, but keeps its version."""
        if not isinstance(request := self._adapter_request, AdapterRequest):
            return None
        if request.path is not None:
            return adapter_stamp(request.path)
        return None if self._core is None else self._core.served_adapter_stamp(request.name)

    def _may_change_unseen(self) -> bool:
        """Shared tensors change without `update_weights`, and only the core sees a save on the server."""
        by_name = isinstance(self._adapter_request, AdapterRequest) and self._adapter_request.path is None
        return self._engine.shares_weights or (by_name and self._core is None)

    def _restart(self, group: _Group) -> None:
        for future in [future for future, call in self._calls.items() if call.group is group]:
            del self._calls[future]
            self._loop.cancel(future)
        group.rows, group.calls, group.is_kept = [], 0, False
        group.started, group.attempt = self._updates, group.attempt + 1
        self._has_restarted = True
        self._count_fruitless(f"grew staler than max_staleness={self._max_staleness}", "raise it, or update less often")

    def _score(self, group: _Group) -> None:
        with _naming_prompt(group.index):
            if self._reward is None:
                self._judge(group)
            elif inspect.isawaitable(rewards := self._reward(group.prompt, self._batch_of(group))):
                self._submit(_awaited(rewards), _Call(group, partial(self._take_rewards, group)))
            else:
                self._take_rewards(group, rewards)

    def _take_rewards(self, group: _Group, given: object) -> None:
        rewards = checks.sized("what reward returns", given, sys.maxsize)
        if len(rewards) != len(group.rows):
            raise InvalidRequestError(f"reward gave {len(rewards)} numbers for a group of {len(group.rows)} samples")
        for row, value in zip(group.rows, rewards, strict=True):
            number = value.item() if hasattr(value, "item") else value
            if not (isinstance(number, int | float) and math.isfinite(number)):
                raise checks.refusal("a reward", "a finite number", value)
            row.reward = float(number)
        self._judge(group)

    def _judge(self, group: _Group) -> None:
        verdict = True if self._keep is None else self._keep(self._batch_of(group))
        if not (isinstance(verdict, int | float) or (hasattr(verdict, "shape") and math.prod(verdict.shape) == 1)):
            raise checks.refusal("what keep returns", "one bool for the whole group", verdict)
        if verdict:
            group.is_kept, self._kept, self._fruitless = True, self._kept + 1, 0
            return
        del self._open[group.index]
        self._rejected += 1
        self._count_fruitless("failed keep", "check the reward, or relax keep")

    def _batch_of(self, group: _Group) -> RolloutBatch:
        return collate(self._engine, self._config, group.rows)

    def _count_fruitless(self, what: str, advice: str) -> None:
        self._fruitless += 1
        if self._fruitless >= max(_PATIENCE, 16 * self._size):
            raise InvalidRequestError(
                f"none of {self._fruitless} groups in a row was kept, and the last {what}: {advice}"
            )

    def _check_can_resume(self) -> None:
        if self._max_staleness and self._resumer.obstacle:
            raise UnsupportedError(
                f"with {self._resumer.obstacle}, an answer cannot resume from its ids: set max_staleness=0, or load "
                'the engine with share_weights=False and update it with in_flight="keep" or "wait"'
            )


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@contextlib.contextmanager
def _naming_prompt(index: int) -> Generator[None, None, None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This is prompt {index} of the stream.")
        raise

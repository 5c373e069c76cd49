"""Our jobs as LMDeploy's sessions. Runs on the `EventThread`."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from functools import partial

from infer_engines.backends.base import Failure, GenerateJob, Job, Output, ScoreJob, Token
from infer_engines.backends.lmdeploy.driver import Driver, Session
from infer_engines.errors import EngineError, as_swiftlite_error
from infer_engines.sampling.sampler import Sample

STOP_SECONDS = 60.0  # an engine that takes longer to let go of a request has hung
_STEP_SECONDS = 1.0
_SCORED_TOKENS = 4096  # at a time, since the logits of each come to the host


@dataclass(eq=False)
class _Request:
    job: Job
    index: int
    answer: list[int] = field(default_factory=list)  # the tokens that `step` has returned


class Requests:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._of_job: dict[int, list[_Request]] = {}
        self._waiting: dict[_Request, None] = {}
        self._running: dict[_Request, Session] = {}
        self._tasks: dict[asyncio.Task[None], Session] = {}
        self._ready: list[tuple[_Request, Output]] = []
        self._has_output = asyncio.Event()

    def counts(self) -> tuple[int, int]:
        return len(self._running), len(self._waiting)

    def add(self, job: Job) -> None:
        count = job.decoding.n if isinstance(job, GenerateJob) else 1
        self._of_job[job.id] = [_Request(job, index) for index in range(count)]
        self._waiting |= dict.fromkeys(self._of_job[job.id])

    def cancel(self, job_id: int, index: int | None) -> None:
        for request in self._of_job.pop(job_id, []) if index is None else [self._of_job[job_id][index]]:
            self._drop(request)

    async def step(self) -> list[Output]:
        self._admit()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STEP_SECONDS):
                await self._has_output.wait()
        self._has_output.clear()
        ready, self._ready, outputs = self._ready, [], []
        for request, output in ready:
            if request not in self._running:
                continue
            outputs.append(output)
            if isinstance(output, Token):
                request.answer.append(output.token_id)
                if output.finish_reason:
                    self._drop(request)
        return outputs

    async def suspend(self) -> None:
        """Takes every request out of the engine. The next step sends each again, with its answer so far.

        Tokens that `step` has not returned are dropped, or they would pass for those of the next weights.
        """
        for session in self._running.values():
            session.stop()
        self._waiting = dict.fromkeys([*self._running, *self._waiting])
        self._running, self._ready = {}, []
        await self.drain()

    async def drain(self) -> None:
        """Waits until the engine has let go of the requests that were stopped."""
        try:
            async with asyncio.timeout(STOP_SECONDS):
                if stopping := [task for task, session in self._tasks.items() if session.is_stopped]:
                    await asyncio.wait(stopping)
                if not self._running:
                    await self._driver.drain()
        except TimeoutError:
            raise EngineError(f"LMDeploy has not stopped a request after {STOP_SECONDS:g} s") from None

    def _admit(self) -> None:
        if not self._waiting or len(self._running) >= self._driver.max_num_seqs:
            return
        scored = sum(len(request.job.token_ids) for request in self._running if isinstance(request.job, ScoreJob))
        while self._waiting and len(self._running) < self._driver.max_num_seqs:
            request = next(iter(self._waiting))
            if isinstance(request.job, ScoreJob):
                if scored and scored + len(request.job.token_ids) > _SCORED_TOKENS:
                    return
                scored += len(request.job.token_ids)
            del self._waiting[request]
            session = self._running[request] = self._driver.session(request.job, partial(self._emit, request))
            task = asyncio.create_task(self._run(request, session))
            self._tasks[task] = session
            task.add_done_callback(self._tasks.pop)

    async def _run(self, request: _Request, session: Session) -> None:
        job = request.job
        try:
            try:
                if isinstance(job, GenerateJob):
                    sample = Sample(job, request.index, [*job.token_ids, *request.answer], len(request.answer))
                    is_complete = await self._driver.generate(session, sample)
                else:
                    assert isinstance(job, ScoreJob)
                    is_complete = await self._driver.score(session, job)
            except EngineError:
                self._driver.check_alive()  # whose error says why
                raise
            if not is_complete:
                raise EngineError("LMDeploy ended the request early, as it does when its KV cache is too small for it")
        except Exception as error:
            session.emit(Failure(job.id, as_swiftlite_error(error)))

    def _emit(self, request: _Request, output: Output) -> None:
        self._ready.append((request, output))
        self._has_output.set()

    def _drop(self, request: _Request) -> None:
        self._waiting.pop(request, None)
        if session := self._running.pop(request, None):
            session.stop()

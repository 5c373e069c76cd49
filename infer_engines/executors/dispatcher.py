"""Decides which replica runs each job, and runs it again if that is lost. Sends nothing itself."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from infer_engines.backends.base import Failure, GenerateJob, Job, Output, Scores, Token
from infer_engines.errors import EngineError, SwiftliteError
from infer_engines.executors.replica import Replica
from infer_engines.sampling.seeds import hashed_seed

MAX_LOSSES = 3  # or a request that kills its replica would go on to kill them all


@dataclass(eq=False)
class _Progress:
    """What the engine has been given of a job."""

    job: Job
    answers: dict[int, list[int]]  # of each unfinished sample. A score has one, of as many zeros as it has logprobs
    runs: list["_Run"] = field(default_factory=list)
    losses: int = 0


@dataclass(eq=False)
class _Run:
    """A job as a replica gets it: the engine's own, or the rest of one of its samples."""

    job: Job
    progress: _Progress
    samples: dict[int, int]  # from its own index of each that is wanted to the engine's
    given: int = 0  # tokens of the answer that are in its prompt
    seen: Counter[int] = field(default_factory=Counter)
    replica: Replica | None = None

    @property
    def work(self) -> int:
        to_come = self.job.max_tokens * len(self.samples) if isinstance(self.job, GenerateJob) else 0
        return len(self.job.token_ids) + to_come - sum(self.seen[index] for index in self.samples)


class Dispatcher:
    """Jobs wait here until a replica has room, so that a slow replica holds none back."""

    def __init__(self, room: int, *, answers_follow_prompts: bool) -> None:
        self._room = room  # sequences on one replica
        self._answers_follow_prompts = answers_follow_prompts
        self._progress: dict[int, _Progress] = {}
        self._queued: dict[_Run, None] = {}
        self._running: dict[Replica, dict[int, _Run]] = {}

    @property
    def waiting(self) -> int:
        return sum(len(run.samples) for run in self._queued)

    def is_busy(self, replica: Replica) -> bool:
        return bool(self._running.get(replica))

    def add(self, job: Job) -> None:
        indices = range(_count(job))
        progress = self._progress[job.id] = _Progress(job, {index: [] for index in indices})
        self._queue(_Run(job, progress, {index: index for index in indices}))

    def cancel(self, job_id: int, index: int | None) -> None:
        if (progress := self._progress.get(job_id)) is None:
            return
        for run in [*progress.runs]:
            for own in [own for own, theirs in run.samples.items() if index in (None, theirs)]:
                self._drop(run, own, tell=index is not None)
        if index is None:
            del self._progress[job_id]

    def assign(self, replicas: Sequence[Replica]) -> Iterator[tuple[Replica, Job]]:
        """The oldest that fit, the largest first, each to the least loaded. Equal prompts stay together."""
        if not self._queued:
            return
        running = {replica: self._running.setdefault(replica, {}) for replica in replicas}
        room = {each: self._room - sum(len(run.samples) for run in runs.values()) for each, runs in running.items()}
        if not (groups := self._oldest_groups(sum(max(free, 0) for free in room.values()))):
            return
        work = {replica: sum(run.work for run in runs.values()) for replica, runs in running.items()}
        running_on = {_prompt(run.job): replica for replica, runs in running.items() for run in runs.values()}
        for group in sorted(groups, key=lambda group: -sum(run.work for run in group)):
            replica = running_on.get(_prompt(group[0].job))
            if replica is None or room[replica] <= 0:
                replica = min((each for each in replicas if room[each] > 0), key=work.__getitem__, default=None)
            if replica is None:
                return
            for run in group:
                del self._queued[run]
                run.replica, running[replica][run.job.id] = replica, run
                room[replica] -= len(run.samples)
                work[replica] += run.work
                replica.add(run.job)
                for unwanted in set(range(_count(run.job))).difference(run.samples):
                    replica.cancel(run.job.id, unwanted)
                yield replica, run.job

    def accept(self, replica: Replica, output: Output) -> Output | None:
        """What it means to the engine, which must get each token once."""
        if (run := self._running.get(replica, {}).get(output.job_id)) is None:
            return None
        output.job_id = run.progress.job.id
        if isinstance(output, Token):
            return self._accept_token(run, output)
        if isinstance(output, Scores):
            repeated = len(run.progress.answers[0]) - run.seen[0]
            run.seen[0] += len(output.logprobs)
            output.logprobs, output.top_logprobs = output.logprobs[repeated:], output.top_logprobs[repeated:]
            run.progress.answers[0] += [0] * len(output.logprobs)
        return output

    def lose(self, replica: Replica, cause: SwiftliteError, *, retry: bool) -> list[Failure]:
        """Its jobs go to the head of the queue, as they were."""
        runs = [*self._running.pop(replica, {}).values()]
        for run in runs:
            run.replica, run.seen = None, Counter()
        self._queued = dict.fromkeys(runs) | self._queued
        failures = []
        for progress in dict.fromkeys(run.progress for run in runs):
            progress.losses += 1
            if not retry or progress.losses >= MAX_LOSSES:
                error = EngineError(f"{MAX_LOSSES} replicas were lost under this request: {cause}") if retry else cause
                failures.append(Failure(progress.job.id, error))
                self.cancel(progress.job.id, None)
        return failures

    def _accept_token(self, run: _Run, token: Token) -> Output | None:
        if (own := token.index) not in run.samples:
            return None
        answer, position = run.progress.answers[run.samples[own]], run.given + run.seen[own]
        run.seen[own] += 1
        if position < len(answer):  # the same seeds repeat a lost run, but for rounding and new weights
            return None if answer[position] == token.token_id else self._continue(run, own)
        answer.append(token.token_id)
        token.index = run.samples[own]
        if token.routing and position:  # a run that continues an answer reports its whole prompt again
            token.routing = token.routing.of_last_token()
        token.cached_tokens = min(token.cached_tokens, len(run.progress.job.token_ids))
        if token.finish_reason:
            self._drop(run, own, tell=False)
        return token

    def _continue(self, run: _Run, own: int) -> Failure | None:
        job, index = run.progress.job, run.samples[own]
        assert isinstance(job, GenerateJob)
        answer, decoding = run.progress.answers[index], job.decoding
        self._drop(run, own, tell=True)
        tells_answer_from_prompt = decoding.presence_penalty or decoding.frequency_penalty or decoding.extras
        if tells_answer_from_prompt or not self._answers_follow_prompts:
            return Failure(job.id, EngineError("a replica was lost, and another did not repeat its answer so far"))
        rest = replace(
            job,
            token_ids=(*job.token_ids, *answer),
            decoding=replace(decoding, n=1),
            max_tokens=job.max_tokens - len(answer),
            min_tokens=max(job.min_tokens - len(answer), 0),
            seed=hashed_seed(f"{job.seed},{index},{len(answer)}"),
            written=job.written + len(answer),
        )
        self._queue(_Run(rest, run.progress, {0: index}, given=len(answer)))
        return None

    def _queue(self, run: _Run) -> None:
        run.progress.runs.append(run)
        self._queued[run] = None

    def _drop(self, run: _Run, own: int, *, tell: bool) -> None:
        del run.samples[own]
        if not run.samples:
            run.progress.runs.remove(run)
            self._queued.pop(run, None)
            if run.replica:
                del self._running[run.replica][run.job.id]
                run.replica.cancel(run.job.id, None)
        elif run.replica and tell:
            run.replica.cancel(run.job.id, own)

    def _oldest_groups(self, room: int) -> list[list[_Run]]:
        groups: dict[object, list[list[_Run]]] = {}
        for run in self._queued:
            if room <= 0:
                break
            room -= len(run.samples)
            alike = groups.setdefault(_prompt(run.job), [[]])
            if len(alike[-1]) * _count(run.job) >= self._room:
                alike.append([])
            alike[-1].append(run)
        return [group for alike in groups.values() for group in alike]


def _count(job: Job) -> int:
    return job.decoding.n if isinstance(job, GenerateJob) else 1


def _prompt(job: Job) -> object:
    return job.token_ids, job.images, job.adapter

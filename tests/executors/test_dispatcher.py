"""Where jobs go, and what the engine hears when a replica is lost. The tests write the replicas' outputs themselves."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from infer_engines.backends.base import GenerateJob, ScoreJob, Scores, Token
from infer_engines.executors.dispatcher import MAX_LOSSES, Dispatcher
from infer_engines.executors.replica import Replica
from infer_engines.generation_config import resolve
from infer_engines.sampling.jobs import Routing
from infer_engines.sampling.sampler import Sample, Sampler
from infer_engines.tokenization.reasoning import Reasoning
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite import EngineError
from tests.support.engines import rollout
from tests.support.models import encode, smol_tokenizer

CAUSE = EngineError("it was killed")


def job_of(*prompt, max_tokens=8, **settings):
    return GenerateJob(prompt, resolve(rollout(**settings), None, smol_tokenizer()), max_tokens, 0, 0)


def token(job, token_id, index=0, finish_reason=None):
    return Token(job.id, index, token_id, None, [], finish_reason)


def replica():
    """Its handle returns each message in place of a reply."""
    return Replica(SimpleNamespace(send=lambda *message: message), "a replica")


def next_message(replica):
    """The ids of the jobs, and the cancels, that its worker would get."""
    replica.send_step(version=0)
    (_, jobs, cancels, _), _ = replica.steps.pop()
    return [job.id for job, _ in jobs], cancels


def dispatcher_with(*jobs, room=4):
    dispatcher = Dispatcher(room, answers_follow_prompts=True)
    for job in jobs:
        dispatcher.add(job)
    return dispatcher


def move(dispatcher, lost):
    assert dispatcher.lose(lost, CAUSE, retry=True) == []
    [(other, _)] = dispatcher.assign([replica()])
    return other


def test_job_waits_until_a_replica_has_room():
    first, second, only = job_of(5, n=2), job_of(6, n=3), replica()
    dispatcher = dispatcher_with(first, second, room=2)
    assert [*dispatcher.assign([only])] == [(only, first)]
    assert ([*dispatcher.assign([only])], dispatcher.waiting) == ([], 3)
    dispatcher.accept(only, token(first, 7, finish_reason="stop"))
    assert ([*dispatcher.assign([only])], dispatcher.waiting) == ([(only, second)], 0)


def test_job_that_is_cancelled_is_never_sent_or_heard_of():
    unsent, queued, only = job_of(5), job_of(6), replica()
    dispatcher = dispatcher_with(unsent, queued, room=1)
    assert [*dispatcher.assign([only])] == [(only, unsent)]
    for job in (unsent, queued):
        dispatcher.cancel(job.id, None)
    assert ([*dispatcher.assign([only])], next_message(only)[0], dispatcher.is_busy(only)) == ([], [], False)
    assert dispatcher.accept(only, token(unsent, 7)) is None


def test_second_run_skips_the_tokens_and_samples_that_the_engine_has():
    dispatcher = dispatcher_with(job := job_of(5, n=2))
    [(lost, _)] = dispatcher.assign([replica()])
    dispatcher.accept(lost, token(job, 7, finish_reason="stop"))
    dispatcher.accept(lost, token(job, 8, index=1))
    other = move(dispatcher, lost)
    assert next_message(other) == ([job.id], [(job.id, 0)])
    assert dispatcher.accept(lost, token(job, 9, index=1)) is None
    assert [dispatcher.accept(other, token(job, each, index=1)) for each in (8, 9)] == [None, token(job, 9, index=1)]


def test_second_run_that_differs_continues_from_the_tokens_that_the_engine_has():
    dispatcher = dispatcher_with(job := job_of(5, n=2))
    [(lost, _)] = dispatcher.assign([replica()])
    for each in (7, 8):
        dispatcher.accept(lost, token(job, each, index=1))
    other = move(dispatcher, lost)
    assert dispatcher.accept(other, token(job, 99, index=1)) is None
    [(_, rest)] = dispatcher.assign([other])
    assert (rest.token_ids, rest.max_tokens, rest.decoding.n) == ((5, 7, 8), 6, 1)
    assert rest.seed != job.seed
    assert next_message(other)[1] == [(job.id, 1)]
    assert dispatcher.accept(other, token(rest, 9)) == token(job, 9, index=1)


def test_run_that_continues_a_resumed_answer_counts_both_parts():
    dispatcher = dispatcher_with(job := replace(job_of(5, 6), written=1))
    [(lost, _)] = dispatcher.assign([replica()])
    dispatcher.accept(lost, token(job, 7))
    dispatcher.accept(other := move(dispatcher, lost), token(job, 99))
    [(_, rest)] = dispatcher.assign([other])
    assert (rest.token_ids, rest.written) == ((5, 6, 7), 2)


def test_run_that_continues_an_answer_has_what_is_left_of_its_reasoning_budget():
    tokenizer, prompt = smol_tokenizer(), encode("<think>")
    thought = Reasoning(tokenizer, Vocabulary(tokenizer)).follow(prompt, budget=2)
    dispatcher = dispatcher_with(job := replace(job_of(*prompt), thought=thought))
    [(lost, _)] = dispatcher.assign([replica()])
    for each in encode("one two"):
        dispatcher.accept(lost, token(job, each))
    dispatcher.accept(other := move(dispatcher, lost), token(job, 99))
    [(_, rest)] = dispatcher.assign([other])
    info = SimpleNamespace(tokenizer=tokenizer, vocab_size=len(tokenizer), unsampleable_ids=())
    sampler, sample = Sampler(info, torch.device("cpu")), Sample(rest, 0, [*rest.token_ids])
    for _ in encode("</think>"):
        sampler.advance(torch.zeros(1, len(tokenizer)), [sample])
    assert tokenizer.decode(sample.token_ids) == "<think>one two</think>"


def test_run_that_continues_an_answer_does_not_report_the_prompts_experts_again():
    dispatcher = dispatcher_with(job := job_of(5, 6, return_routed_experts=True))
    [(lost, _)] = dispatcher.assign([replica()])
    first = dispatcher.accept(lost, replace(token(job, 7), routing=Routing(b"aabb", 1, 1)))
    dispatcher.accept(other := move(dispatcher, lost), token(job, 99))
    [(_, rest)] = dispatcher.assign([other])
    second = dispatcher.accept(other, replace(token(rest, 9), routing=Routing(b"aabbcc", 1, 1)))
    assert (first.routing.data, second.routing.data) == (b"aabb", b"cc")


def test_second_run_of_a_score_gives_each_position_once():
    dispatcher = dispatcher_with(job := ScoreJob((5, 6, 7, 8, 9), start=1, temperature=1.0))
    [(lost, _)] = dispatcher.assign([replica()])
    dispatcher.accept(lost, Scores(job.id, [-1.0, -2.0]))
    other = move(dispatcher, lost)
    heard = [dispatcher.accept(other, Scores(job.id, chunk)).logprobs for chunk in ([-1.0], [-2.0, -3.0], [-4.0])]
    assert heard == [[], [-3.0], [-4.0]]


def test_second_run_of_a_score_keeps_the_likeliest_ids_with_their_positions():
    dispatcher = dispatcher_with(job := ScoreJob((5, 6, 7), start=1, temperature=1.0, top_logprobs=1))
    [(lost, _)] = dispatcher.assign([replica()])
    dispatcher.accept(lost, Scores(job.id, [-1.0], [[(1, -0.1)]]))
    heard = dispatcher.accept(move(dispatcher, lost), Scores(job.id, [-1.0, -2.0], [[(1, -0.1)], [(2, -0.2)]]))
    assert heard == Scores(job.id, [-2.0], [[(2, -0.2)]])


@pytest.mark.parametrize(("retry", "losses"), [(False, 1), (True, MAX_LOSSES)])
def test_job_fails_with_the_cause_of_its_last_loss(retry, losses):
    dispatcher = dispatcher_with(job := job_of(5))
    [(running, _)] = dispatcher.assign([replica()])
    for _ in range(losses - 1):
        running = move(dispatcher, running)
    [failure] = dispatcher.lose(running, CAUSE, retry=retry)
    assert (failure.job_id, dispatcher.waiting) == (job.id, 0)
    assert str(CAUSE) in str(failure.error)

"""Long requests whose replica is lost under them. Faked: the processes, as in tests/executors."""

import time

import pytest

from swiftlite import EngineError
from tests.executors.threads import EAGER, live
from tests.support import models, oracle
from tests.support.engines import assert_idle, ids_of, request, rollout


def after_some_steps(thread, message):
    return len(thread.steps) == 4 and thread is thread.executor.started[0]


def test_lost_requests_are_answered_once_with_the_same_seeds(start, executor, load, checkpoint):
    requests, config = [request(seed=seed) for seed in range(4)], rollout(n=2, max_tokens=60)
    expected = load(checkpoint, **EAGER).infer(requests, config)
    engine, executor.dies_on = start(), after_some_steps
    assert ids_of(engine.infer(requests, config)) == ids_of(expected)
    assert executor.started[0].is_dead
    assert_idle(engine)


def test_stream_and_score_go_on_where_they_were(start, executor, load, checkpoint, reference):
    [expected] = load(checkpoint, **EAGER).infer([request()], rollout(max_tokens=100))
    engine = start(3, max_batch_tokens=4)
    executor.dies_on = lambda thread, message: (
        len(thread.steps) == 8 and not any(each.is_dead for each in executor.started)
    )
    streamed = [
        token for chunk in engine.stream(request(), rollout(max_tokens=100)) for token in chunk.choices[0].token_ids
    ]
    assert (streamed, len(live(engine))) == (expected.choices[0].token_ids, 2)

    ids, steps = models.random_ids(300), {each: len(each.steps) for each in executor.started}
    executor.dies_on = lambda thread, message: len(thread.steps) == steps[thread] + 4 and len(live(engine)) == 2
    [scores] = engine.score([ids])
    assert scores == pytest.approx(oracle.logprobs(reference, ids[:1], ids[1:]).tolist(), abs=oracle.TOLERANCE)
    assert len(live(engine)) == 1


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_answer_that_cannot_be_repeated_is_continued_or_fails(start, executor, reference, penalty):
    engine, trained = start(), models.tiny(seed=1)
    executor.dies_on = lambda thread, message: time.sleep(0.05)  # none dies, and the answer cannot outrun the update
    stream = engine.stream(request(), rollout(temperature=0, max_tokens=400, presence_penalty=penalty))
    choices = [next(stream).choices[0]]
    engine.update_weights(trained, in_flight="keep")
    executor.dies_on = lambda thread, message: False
    next(each for each in executor.started if each.prompts).close()
    if penalty:
        with pytest.raises(EngineError, match="did not repeat"):
            list(stream)
        return
    choices += [chunk.choices[0] for chunk in stream]
    ids, logprobs, versions = (
        [value for choice in choices for value in getattr(choice, name)]
        for name in ("token_ids", "token_logprobs", "weight_versions")
    )
    old, new = (oracle.logprobs(model, request().token_ids, ids) for model in (reference, trained))
    assert (len(ids), versions[0], versions[-1]) == (400, 0, 1)
    assert logprobs[0] == pytest.approx(old[0].item(), abs=oracle.TOLERANCE)
    assert logprobs[-100:] == pytest.approx(new[-100:].tolist(), abs=oracle.TOLERANCE)
    assert_idle(engine)

"""Overlapped steps against serial ones, and an engine's own stream beside a trainer's queue."""

import pytest
import torch

from tests.gpu.monitor import DEVICE
from tests.gpu.support import generate, sized
from tests.gpu.target import FAST
from tests.support import models, oracle
from tests.support.engines import ids_of, request, rollout
from tests.support.updates import assert_versions_are_true

OPTIONS = FAST | {"share_weights": False, "max_num_seqs": 16, "kv_cache_bytes": 2**26}


@pytest.fixture
def engine(load):
    return load(models.tiny(), overlap=True, **OPTIONS)


def test_answers_are_those_of_serial_steps(load, engine):
    requests = [request(10 + seed, seed) for seed in range(sized(40, 4))]
    config = rollout(n=2, max_tokens=sized(100, 10), stop_token_ids=range(100, 150))
    (responses, replays), (expected, _) = (
        generate(each, requests, config) for each in (engine, load(models.tiny(), overlap=False, **OPTIONS))
    )
    pairs = zip(ids_of(responses), ids_of(expected), strict=True)
    assert replays > 0
    assert sum(ours != theirs for ours, theirs in pairs) <= 1  # the batches differ, and rounding may break a tie
    oracle.assert_matches(models.tiny(), responses)


def test_update_under_a_step_in_flight(engine):
    assert_versions_are_true(engine, models.tiny())


def test_update_follows_the_trainers_queue_and_tokens_do_not(engine):
    trainer, changed = models.tiny().to(DEVICE), models.tiny(seed=1).to(DEVICE)
    generate(engine, [request()], rollout())  # loading a kernel, or pinning memory, may wait for the whole device
    engine.flush_cache()
    if DEVICE != "cpu":
        torch.cuda._sleep(10**10)  # cycles, which is thousands of steps
    trainer.load_state_dict(changed.state_dict())
    responses, _ = generate(engine, [request()], rollout())
    assert DEVICE == "cpu" or not torch.cuda.current_stream().query()
    engine.update_weights(trainer)
    oracle.assert_matches(models.tiny(), responses)
    oracle.assert_matches(models.tiny(seed=1), generate(engine, [request()], rollout())[0])

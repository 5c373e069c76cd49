"""An engine that has slept gives the trainer its room back, if the trainer works before the next sleep."""

import itertools
import threading

import pytest
import torch
from torch.nn.modules.module import _global_forward_pre_hooks as global_hooks

from tests.native.test_cache_resizing import CONTEXT, REQUESTS, blocks_of, memory, parallel_kernels, woken  # noqa: F401
from tests.support import models, oracle
from tests.support.engines import PATIENCE, assert_idle, probe, rollout, wait_until
from tests.support.training import train_step

pytestmark = pytest.mark.usefixtures("memory")
FULL, SMALL = 40, 8


@pytest.mark.parametrize("shared", [True, False])
def test_cache_shrinks_before_the_trainers_first_layer(start, captured, shared):
    engine = woken(start(model := models.small(), share_weights=shared, max_model_len=CONTEXT))
    engine.update_weights(model)
    probe(engine)
    assert (blocks_of(engine), captured[0].replays) == (FULL, 3)
    seen = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: seen.append(blocks_of(engine))):
        train_step(model)
    assert (seen, global_hooks) == ([SMALL], {})
    engine.update_weights(model)
    oracle.assert_matches(model, engine.infer(REQUESTS, rollout(n=2)))
    assert blocks_of(woken(engine)) == FULL


def test_running_requests_go_on_in_the_smaller_cache(load, threads):
    def hold_a_step(*_):
        if global_hooks and next(steps) == 3:
            is_running.set()
            wait_until(lambda: not global_hooks)

    model, steps, is_running = models.small(), itertools.count(), threading.Event()
    model.register_forward_pre_hook(hold_a_step)
    engine = woken(load(model, share_weights=False, max_model_len=CONTEXT))
    call = threads.submit(engine.infer, REQUESTS, rollout(max_tokens=30))
    assert is_running.wait(PATIENCE)
    train_step(models.small())
    assert blocks_of(engine) == SMALL
    oracle.assert_matches(model, call.result(PATIENCE))
    assert_idle(engine)


def test_sharing_engine_makes_room_for_a_private_copy(load):
    engine = woken(load(models.small(), max_model_len=CONTEXT))
    engine.update_weights(other := models.small(seed=1))
    assert (blocks_of(engine), engine.shares_weights) == (SMALL, False)
    oracle.assert_matches(other, probe(engine))


def test_module_on_another_device_changes_nothing(load):
    engine = woken(load(models.small(), max_model_len=CONTEXT))
    torch.nn.Linear(2, 2, device="meta")(torch.empty(2, device="meta"))
    assert blocks_of(engine) == FULL


@pytest.mark.parametrize("end", ["sleep", "close"])
def test_no_hook_is_left(load, end):
    engine = woken(load(models.small(), max_model_len=CONTEXT))
    assert len(global_hooks) == 1
    getattr(engine, end)()
    assert not global_hooks

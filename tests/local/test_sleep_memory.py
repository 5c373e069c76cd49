"""Sleep lets go of the engine's own tensors and never touches a trainer's."""

import gc

import pytest
import torch

from swiftlite import WeightSyncError
from tests.support import models, oracle
from tests.support.engines import probe
from tests.support.training import assert_unchanged, snapshot, train_step


def tensor_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_meta)


def test_each_level_frees_what_it_says(start):
    model = models.small()
    weights, before = sum(parameter.nbytes for parameter in model.parameters()), tensor_bytes()
    engine = start(model, share_weights=False)
    probe(engine)
    engine.sleep(1)
    assert tensor_bytes() - before == pytest.approx(weights, abs=weights / 100)  # on a CPU they are already offloaded
    engine.sleep(2)
    assert tensor_bytes() - before < weights / 100
    engine.update_weights(model)
    assert tensor_bytes() - before == pytest.approx(weights, abs=weights / 100)


@pytest.mark.parametrize("level", [1, 2])
def test_shared_tensors_stay_the_trainers(start, level):
    model = models.small()
    before, engine = snapshot(model), start(model)
    engine.sleep(level)
    assert_unchanged(model, before)
    train_step(model)
    engine.wake_up()
    if level == 2:
        with pytest.raises(WeightSyncError, match="complete"):
            probe(engine)
        engine.update_weights(model)
    assert engine.shares_weights
    oracle.assert_matches(model, probe(engine))


def test_tied_weights_are_still_tied_after_level_2(start):
    model = models.small(tie_word_embeddings=True)
    engine = start(model, share_weights=False)
    engine.sleep(2)
    assert engine.update_weights(model).bytes == sum(parameter.nbytes for parameter in model.parameters())

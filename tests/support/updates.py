"""Checks the weight version of each token of a request that runs across an update."""

import copy

import pytest

from tests.support import oracle
from tests.support.engines import ENDLESS, request


def assert_versions_are_true(engine, model):
    """Only the output head changes, so the kept keys are right for both versions, and the oracle is exact."""
    changed = copy.deepcopy(model)
    changed.lm_head.weight.data *= 0.5
    stream = engine.stream(request(), ENDLESS)
    parts = next(stream).choices
    engine.update_weights(changed, in_flight="keep")
    while sum(part.weight_versions[0] for part in parts) < 3:
        parts += next(stream).choices
    stream.close()
    token_ids = [part.token_ids[0] for part in parts]
    by_version = [oracle.logprobs(each, request().token_ids, token_ids).tolist() for each in (model, changed)]
    expected = [by_version[part.weight_versions[0]][position] for position, part in enumerate(parts)]
    assert [part.token_logprobs[0] for part in parts] == pytest.approx(expected, abs=oracle.TOLERANCE)

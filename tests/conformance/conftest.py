"""The promises, on every backend. A backend joins by adding a line to `REQUIRED`.

These tests reach a model only through its checkpoint and `update_weights`, so they also fit a backend that runs in
another process.
"""

from functools import partial

import pytest

from swiftlite import Capability, load_engine
from tests.support import models
from tests.support.engines import assert_idle

_CORE = {
    Capability.STREAMING,
    Capability.ABORT,
    Capability.SEED,
    Capability.LOGPROBS_RAW,
    Capability.LOGPROBS_TEMPERATURE,
    Capability.LOGPROBS_SAMPLED,
    Capability.SCORE,
    Capability.WEIGHT_UPDATE,
}
# What each backend must be able to do, so that none can pass by refusing.
_IN_PROCESS = {Capability.BEAM_SEARCH, Capability.ADAPTERS, Capability.WEIGHT_READ_BACK, Capability.SLEEP}
REQUIRED = {
    "native": _CORE | _IN_PROCESS,
    "transformers": _CORE | _IN_PROCESS,
}


@pytest.fixture(scope="package", params=REQUIRED)
def backend(request):
    return request.param


@pytest.fixture(scope="package")
def running_engine(backend, checkpoint):
    with load_engine(checkpoint, backend, dtype="float32", device="cpu") as engine:
        yield engine


@pytest.fixture
def engine(running_engine, reference):
    """One engine for all tests. Each finds the reference's weights at version 0, and must leave nothing running."""
    yield running_engine
    try:
        assert_idle(running_engine)
    finally:
        running_engine.update_weights(reference, in_flight="abort", version=0)
        if Capability.SLEEP in running_engine.capabilities:
            running_engine.wake_up()


@pytest.fixture
def start(load, backend):
    """Starts a further engine on this backend."""
    return partial(load, backend=backend)


@pytest.fixture
def script(engine):
    """Makes the engine answer with these ids, and returns the request to ask it with."""

    def script(token_ids):
        cue = 40_000
        engine.update_weights(models.scripted([cue, *token_ids]))
        return {"token_ids": [cue]}

    return script

"""The promises, on every backend. A backend joins with a `Target`.

These tests reach a model only through its checkpoint and `update_weights`, so they also fit a backend that runs in
another process.
"""

import contextlib
import importlib

import pytest

from swiftlite import Capability
from tests.conformance.targets import TARGETS
from tests.support import engines, models
from tests.support.engines import assert_idle


def pytest_generate_tests(metafunc):
    """A test marked `needs(capability)` is for the targets that must have it. Another checks the others' refusal."""
    needed = {capability for mark in metafunc.definition.iter_markers("needs") for capability in mark.args}
    targets = importlib.import_module(metafunc.config.getoption("target")).TARGETS
    if "kind" in metafunc.fixturenames:
        able = [target for target in targets if needed <= target.required]
        pairs = [pytest.param(t, kind, id=f"{t.id}-{kind}") for t in able for kind in t.vision_kinds]
        nothing = [pytest.param(targets[0], None, marks=pytest.mark.not_required)]
        metafunc.parametrize(("target", "kind"), pairs or nothing, indirect=True, scope="package")
        return
    marked = [
        pytest.param(target, id=target.id, marks=() if needed <= target.required else pytest.mark.not_required)
        for target in targets
    ]
    metafunc.parametrize("target", marked, indirect=True, scope="package")


def pytest_collection_modifyitems(items):
    """A test marked `engine_only` is decided before any backend is asked, so it runs on one target alone."""

    def is_needed(item):
        if item.get_closest_marker("engine_only"):
            return item.callspec.params["target"] is TARGETS[0]
        return not item.get_closest_marker("not_required")

    items[:] = filter(is_needed, items)


@pytest.fixture(scope="package")
def target(request):
    return request.param


@pytest.fixture(scope="package")
def kind(request):
    return request.param


@pytest.fixture(scope="package")
def backend(target):
    return target.backend


@pytest.fixture(autouse=True)
def repeatable(target, monkeypatch):
    if Capability.SEED not in target.required:
        monkeypatch.setattr(engines, "REPEATABLE", {"temperature": 0})


@pytest.fixture(scope="package")
def running_engine(target, checkpoint):
    with target.open(checkpoint) as engine:
        yield engine


@pytest.fixture(scope="package")
def running_raw_engine(target, checkpoint):
    with target.open(checkpoint, **target.raw_options) as engine:
        yield engine


@pytest.fixture
def engine(request, target, running_engine, reference):
    """One engine for all tests. Each finds the reference's weights at version 0, and must leave nothing running."""
    if target.raw_options and request.node.get_closest_marker("raw_logprobs"):
        running_engine = request.getfixturevalue("running_raw_engine")
    yield running_engine
    try:
        assert_idle(running_engine)
    finally:
        running_engine.update_weights(reference, in_flight="abort", version=0)
        if Capability.SLEEP in running_engine.capabilities:
            running_engine.wake_up()


@pytest.fixture
def start(target):
    """Starts a further engine on this backend, closed after the test."""
    with contextlib.ExitStack() as started:
        yield lambda model, **options: started.enter_context(target.open(model, **options))


@pytest.fixture
def script(engine):
    """Makes the engine answer with these ids, and returns the request to ask it with."""

    def script(token_ids):
        cue = 2000  # no token of any script
        engine.update_weights(models.scripted([cue, *token_ids]))
        return {"token_ids": [cue]}

    return script

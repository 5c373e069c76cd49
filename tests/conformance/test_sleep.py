"""An engine never wakes with older weights than it was last given."""

import pytest

from swiftlite import Capability, EngineError, InvalidRequestError, WeightSyncError
from tests.support import models, oracle
from tests.support.engines import ENDLESS, assert_idle, probe, request, rollout, score_or_probe

pytestmark = pytest.mark.needs(Capability.SLEEP)


@pytest.fixture(scope="module")
def trained():
    return models.tiny(seed=1)


def test_level_1_keeps_the_last_update(engine, trained):
    engine.update_weights(trained)
    probe(engine)
    engine.sleep()
    with pytest.raises(EngineError, match="wake_up"):
        probe(engine)
    engine.wake_up()
    engine.wake_up()
    [response] = probe(engine)
    oracle.assert_matches(trained, [response])
    assert (response.usage.cached_tokens, engine.weight_version) == (0, 1)


@pytest.mark.parametrize("level", [1, 2])
def test_update_while_asleep_does_not_wake(engine, trained, level):
    engine.sleep(level)
    engine.update_weights(trained)
    with pytest.raises(EngineError, match="wake_up"):
        score_or_probe(engine)
    engine.wake_up()
    oracle.assert_matches(trained, probe(engine))


def test_level_2_needs_every_tensor_again(engine, trained):
    engine.sleep(1)
    engine.sleep(2)
    engine.sleep(1)
    engine.wake_up()
    with pytest.raises(WeightSyncError, match=r"discarded.*complete"):
        probe(engine)
    first, *others = trained.state_dict().items()
    engine.update_weights(others, partial=True)
    with pytest.raises(WeightSyncError, match=r"^1 tensors.*complete"):
        probe(engine)
    engine.update_weights([first], partial=True)
    oracle.assert_matches(trained, probe(engine))


@pytest.mark.needs(Capability.ADAPTERS)
def test_adapter_alone_does_not_undo_level_2(engine, reference):
    policy = models.with_lora(models.tiny())
    engine.sleep(2)
    engine.update_weights(policy, adapter="a")
    engine.wake_up()
    with pytest.raises(WeightSyncError, match="complete"):
        probe(engine, "a")
    engine.update_weights(reference)
    oracle.assert_matches(policy, probe(engine, "a"))


@pytest.mark.needs(Capability.STREAMING)
def test_sleep_lets_requests_finish(engine):
    stream = engine.stream(request(), rollout(max_tokens=40))
    engine.sleep()
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * 39 + ["length"]


@pytest.mark.needs(Capability.STREAMING, Capability.ABORT)
def test_abort_then_update_then_sleep(engine, trained):
    streams = [engine.stream(request(seed=seed), ENDLESS) for seed in range(20)]
    engine.abort()
    engine.update_weights(trained)
    engine.sleep(2)
    assert_idle(engine)
    assert {list(stream)[-1].choices[0].finish_reason for stream in streams} == {"abort"}


@pytest.mark.engine_only
def test_unknown_level(engine):
    with pytest.raises(InvalidRequestError, match="level"):
        engine.sleep(3)

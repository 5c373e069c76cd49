"""xLLM reloads from disk, keeps its prefix cache when it does, and reports a failure only by a result."""

import threading
from pathlib import Path

import pytest

from swiftlite import EngineError, WeightSyncError, check_parity
from tests.support import models, oracle
from tests.support.engines import PATIENCE, request, rollout, wait_until


@pytest.fixture(scope="module")
def trained():
    return models.tiny(seed=1)


def probe(engine):
    return engine.infer([request(50)], rollout(seed=None, max_tokens=2))


def test_cache_goes_with_a_flush_and_with_an_update(start, checkpoint, reference, trained):
    engine, master = start(checkpoint)
    scratch = Path(master.options.model_path).parent
    for act, model in ((engine.flush_cache, reference), (lambda: engine.update_weights(trained), trained)):
        probe(engine)
        assert probe(engine)[0].usage.cached_tokens == 48
        act()
        [response] = probe(engine)
        assert response.usage.cached_tokens == 0
        oracle.assert_matches(model, [response])
    assert len([*scratch.iterdir()]) == 1
    engine.close()
    assert not scratch.exists()
    assert Path(checkpoint, "model.safetensors").is_file()


@pytest.mark.parametrize("method", ["sleep", "wake_up", "update_weights"])
def test_reload_that_returns_false_stops_generation(start, checkpoint, trained, monkeypatch, method):
    engine, master = start(checkpoint)
    for reload in (engine.flush_cache, lambda: engine.update_weights(trained)):
        probe(engine)
        with monkeypatch.context() as failing:
            failing.setattr(master, method, lambda *_: False)
            with pytest.raises((EngineError, WeightSyncError), match="xLLM could not"):
                reload()
        with pytest.raises(WeightSyncError, match="complete"):
            probe(engine)
        engine.update_weights(trained)
    oracle.assert_matches(trained, probe(engine))


def test_checkpoint_that_was_overwritten_is_not_woken_with(start, reference, trained, tmp_path):
    engine, _ = start(models.save(reference, tmp_path))
    engine.sleep()
    models.save(trained, tmp_path)
    with pytest.raises(WeightSyncError, match=r"model\.safetensors has changed"):
        engine.wake_up()
    engine.update_weights(reference)
    engine.wake_up()
    oracle.assert_matches(reference, probe(engine))


@pytest.mark.parametrize("in_flight", ["wait", "keep", "abort"])
def test_request_in_flight_is_answered_by_one_version(start, checkpoint, reference, trained, threads, in_flight):
    engine, master = start(checkpoint)
    generate, may_go = master.generate, threading.Event()
    master.generate = lambda: (may_go.wait(PATIENCE), generate())
    call = threads.submit(probe, engine)
    wait_until(lambda: engine.stats().running)
    update = threads.submit(engine.update_weights, trained, in_flight=in_flight)
    wait_until(lambda: engine.core.loop._pause and (in_flight == "wait" or engine.core.loop._is_paused()))
    may_go.set()
    update.result(PATIENCE)
    [choice] = (responses := call.result(PATIENCE))[0].choices
    assert choice.weight_versions == {"wait": [0, 0], "keep": [1, 1], "abort": []}[in_flight]
    if in_flight != "abort":
        oracle.assert_matches(trained if in_flight == "keep" else reference, responses)
    oracle.assert_matches(trained, probe(engine))


def test_parity_tells_stale_weights_without_seeds_or_scores(start, checkpoint, reference, trained):
    engine, _ = start(checkpoint)
    assert check_parity(engine, reference).max_gap < oracle.TOLERANCE < check_parity(engine, trained).mean_gap / 100

"""Errors inside the forward pass, and what the engine holds on to. Hooks on a live module plant the faults."""

import gc
import itertools
import threading
import weakref

import pytest

from infer_engines.backends.base import Job
from infer_engines.engine.output_processor import RequestState
from swiftlite import EngineError, RequestConfig, load_engine
from tests.support import models, oracle
from tests.support.engines import ENDLESS, assert_idle, probe, request, rollout, wait_until


def fail_on_third_forward(model, error):
    passes = itertools.count(1)

    def hook(*_):
        if next(passes) == 3:
            raise error

    model.lm_head.register_forward_hook(hook)


@pytest.mark.parametrize("error", [ZeroDivisionError("planted"), SystemExit("planted")], ids=repr)
@pytest.mark.parametrize("config", [rollout(n=2), RequestConfig(num_beams=2, max_tokens=8)], ids=["samples", "beams"])
def test_error_in_the_model_reaches_the_caller(start, reference, error, config):
    model = models.tiny()
    engine = start(model)
    fail_on_third_forward(model, error)
    with pytest.raises(EngineError, match="planted") as raised:
        list(engine.stream(request(50), config))
    assert raised.value.__cause__ is not None
    assert_idle(engine)
    oracle.assert_matches(reference, probe(engine))


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_prefill_that_failed_leaves_no_prefix_behind(start, reference, error):
    model, planted = models.tiny(), []

    def hook(*_):
        if planted:
            raise planted.pop()

    model.model.layers[0].register_forward_hook(hook)
    engine = start(model, share_weights=False)
    planted.append(error)
    with pytest.raises(EngineError):
        probe(engine)
    [response] = probe(engine)
    assert response.usage.cached_tokens == 0
    oracle.assert_matches(reference, [response])


def test_requests_that_were_only_waiting_survive_an_error(start, reference):
    model = models.tiny()
    engine = start(model, max_num_seqs=1)
    fail_on_third_forward(model, MemoryError())
    failed, waited = engine.infer([request(50), request(50, seed=1)], rollout(), return_exceptions=True)
    assert isinstance(failed, EngineError)
    oracle.assert_matches(reference, [waited])


def test_calling_the_engine_from_its_own_forward_pass_fails_rather_than_hangs(start):
    model = models.tiny()
    engine = start(model)
    model.lm_head.register_forward_hook(lambda *_: engine.stats())
    with pytest.raises(EngineError, match="inside its own forward pass"):
        probe(engine)


def test_finished_requests_leave_nothing_behind(start):
    def alive():
        gc.collect()
        return sum(issubclass(type(each), Job | RequestState) for each in gc.get_objects())

    before = alive()
    engine = start(models.tiny(vocab_size=1024))
    for seed in range(30):
        stream = engine.stream(request(seed=seed), rollout(n=4, max_tokens=1000))
        next(stream)
        if seed % 2:
            engine.abort()
        del stream
        engine.infer([request(seed=seed)], rollout(n=4, max_tokens=1))
    assert_idle(engine)
    assert alive() == before


@pytest.mark.parametrize("share", [True, False])
def test_close_lets_go_of_the_tensors(start, share):
    model, seen = models.tiny(), []
    model.lm_head.register_forward_hook(lambda layer, *_: seen.append(weakref.ref(layer.weight)))
    engine = start(model, share_weights=share)
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    engine.close()
    del model
    gc.collect()
    assert seen
    assert not any(weight() is not None for weight in seen)


def test_dropped_engine_ends_its_thread(reference):
    before = set(threading.enumerate())
    engine = load_engine(reference, tokenizer=models.smol_tokenizer())
    probe(engine)
    del engine
    wait_until(lambda: set(threading.enumerate()) <= before)

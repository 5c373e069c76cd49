"""No caller waits for ever on a server that is full, stuck, restarted or shutting down, and no slot is lost."""

import gc
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from infer_engines.backends.remote.client import Client
from swiftlite import BackendUnavailableError, EngineError, RequestConfig, load_engine
from tests.backends.remote.conftest import before_each_step
from tests.support import oracle
from tests.support.engines import ENDLESS, PATIENCE, assert_idle, ids_of, load_of, probe, request, rollout, wait_until


@pytest.fixture
def hold(exits):
    """Makes each step of a server wait for the event that is returned, which is set at first."""

    def hold(server):
        going = threading.Event()
        before_each_step(server, going.wait)
        exits.callback(going.set)
        going.set()
        return going

    return hold


def test_stuck_step_times_out_though_the_server_answers(server, connect, hold, old):
    engine, going = connect(server, timeout=1), hold(server)
    going.clear()
    for call in (lambda: probe(engine), engine.stats, engine.sleep):
        with pytest.raises(EngineError, match="silent for timeout=1 s"):
            call()
    assert engine.weight_version == 0
    going.set()
    engine = connect(server)
    wait_until(lambda: server.service.state() == "asleep")
    engine.wake_up()
    oracle.assert_matches(old, probe(engine))


def test_idle_engine_outlasts_its_timeout(server, connect, old):
    engine = connect(server, timeout=1)
    probe(engine)
    time.sleep(1.5)
    oracle.assert_matches(old, probe(engine))


def test_abort_and_close_do_not_wait_for_a_silent_server(proxy, connect, threads):
    engine = connect(proxy, timeout=10 * PATIENCE)
    streams = [engine.stream(request(request_id=name), ENDLESS) for name in "ab"]
    next(streams[1])
    proxy.flowing.clear()
    asking = [threads.submit(engine.stats), threads.submit(engine.wake_up)]
    engine.abort("a")
    assert list(streams[0])[-1].choices[0].finish_reason == "abort"
    threads.submit(engine.close).result(PATIENCE)
    assert list(streams[1])[-1].choices[0].finish_reason == "abort"
    for call in asking:
        with pytest.raises(EngineError, match="closed"):
            call.result(PATIENCE)


def test_dropped_engine_may_be_collected_on_its_own_reader_thread(server, monkeypatch, exits):
    gc.disable()
    exits.callback(gc.enable)
    before = set(threading.enumerate())
    engine = load_engine(server.url, "remote")
    engine.cycle, engine.stream = engine, engine.stream(request(), ENDLESS)
    next(engine.stream)
    own = [thread for thread in set(threading.enumerate()) - before if "control" not in thread.name]
    assert len(own) == 4
    del engine
    receive = Client._receive
    collections = iter([gc.collect])
    monkeypatch.setattr(Client, "_receive", lambda *arguments: (next(collections, int)(), receive(*arguments)))
    wait_until(lambda: not any(thread.is_alive() for thread in own))
    wait_until(lambda: server.service.admission.admitted == 0)


def test_cut_connection_fails_its_requests_and_frees_the_server(server, proxy, connect, old):
    engine = connect(proxy)
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    proxy.cut()
    with pytest.raises(EngineError, match=r"connection.*failed"):
        list(stream)
    wait_until(lambda: load_of(server.service.engine) == server.service.admission.admitted == 0)
    assert_idle(engine)
    oracle.assert_matches(old, probe(engine))


def test_restarted_server_is_not_taken_for_the_old_one(serve, proxy, connect, new):
    engine = connect(proxy)
    engine.update_weights(new)
    proxy.target = serve().url
    for call in (lambda: probe(engine), lambda: engine.weight_version, lambda: engine.update_weights(new)):
        with pytest.raises(EngineError, match="restarted"):
            call()
    assert connect(proxy).server_id != engine.server_id


def test_batch_larger_than_the_queue_is_fed_in(serve, connect):
    server = serve(max_requests=3)
    requests = [request(seed=seed) for seed in range(100)]
    expected = server.service.engine.infer(requests, rollout(max_tokens=2))
    assert ids_of(connect(server).infer(requests, rollout(max_tokens=2))) == ids_of(expected)
    wait_until(lambda: server.service.admission.admitted == 0)


def test_full_server_is_waited_for_but_not_for_ever(serve, connect, old, new, threads):
    server = serve(max_requests=1)
    hog, impatient, patient = connect(server), connect(server, timeout=1), connect(server)
    before_each_step(server, lambda: time.sleep(0.02))
    stream = hog.stream(request(), ENDLESS)
    next(stream)
    waiting = threads.submit(probe, patient)
    errors = impatient.infer([request()] * 20, rollout(), return_exceptions=True)
    assert {"no room for timeout=1 s" in str(error) for error in errors} == {True}
    assert patient.stats().waiting == 2
    hog.update_weights(new, in_flight="keep")  # which takes no slot
    stream.close()
    oracle.assert_matches(new, waiting.result(PATIENCE))
    oracle.assert_matches(new, probe(impatient))


def test_stop_string_ends_its_sample_on_the_server_too(server, connect):
    engine = connect(server)
    first, _ = engine.infer([request()], rollout(n=2, max_tokens=4))[0].choices
    stop = engine.tokenizer.decode(first.token_ids, skip_special_tokens=True)
    stream = engine.stream(
        request(), RequestConfig.for_rollout(n=2, max_tokens=4000, ignore_eos=True, seed=0, stop=stop)
    )
    assert next(c for chunk in stream for c in chunk.choices if c.finish_reason).index == 0
    wait_until(lambda: load_of(engine) < 2)
    assert load_of(engine) == 1


def test_draining_server_finishes_its_jobs_and_lets_idle_clients_go(serve, connect, hold, old, threads):
    server = serve(shutdown_timeout=10 * PATIENCE)
    busy, idle, going = connect(server), connect(server), hold(server)
    probe(idle)
    wait_until(lambda: server.service.admission.admitted == 0)
    going.clear()
    call = threads.submit(probe, busy)
    wait_until(lambda: server.service.admission.admitted)
    server.server.handle_exit()
    with pytest.raises(EngineError, match="shutting down"):
        probe(idle)
    going.set()
    oracle.assert_matches(old, call.result(PATIENCE))
    server.thread.join(PATIENCE)
    assert not server.thread.is_alive()


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "silent")])
def test_port_with_no_server_behind_it(connect, listens, cause):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        with pytest.raises(BackendUnavailableError, match=cause):
            connect(SimpleNamespace(url=f"http://127.0.0.1:{ours.getsockname()[1]}"), timeout=0.5)

"""No caller waits forever, from any thread or event loop, and nothing is left behind."""

import _thread
import asyncio
import itertools
import signal
import threading

import pytest

from swiftlite import Capability, EngineError
from tests.support.engines import (
    ENDLESS,
    PATIENCE,
    assert_idle,
    ids_of,
    load_of,
    probe,
    request,
    rollout,
    wait_until,
)


@pytest.fixture(scope="module")
def two_at_a_time(target, checkpoint):
    with target.open(checkpoint, max_num_seqs=2) as engine:
        yield engine


def reasons(chunks):
    return [choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason]


def test_threads_get_their_own_answers(engine, threads):
    expected = [ids_of(engine.infer([request(seed=seed)], rollout())) for seed in range(8)]
    calls = [threads.submit(engine.infer, [request(seed=seed)], rollout()) for seed in range(8)]
    assert [ids_of(call.result(PATIENCE)) for call in calls] == expected


def test_any_event_loop_will_do(engine, threads):
    requests = [request(seed=seed) for seed in range(4)]
    expected = ids_of(engine.infer(requests, [rollout()] * 4))

    async def gather():
        return ids_of(await asyncio.gather(*(engine.infer_async(each, rollout()) for each in requests)))

    async def block_as_in_a_notebook():
        return ids_of(engine.infer(requests, [rollout()] * 4))

    assert asyncio.run(gather()) == asyncio.run(gather()) == asyncio.run(block_as_in_a_notebook()) == expected
    assert threads.submit(asyncio.run, gather()).result(PATIENCE) == expected


@pytest.mark.needs(Capability.STREAMING, Capability.ABORT)
def test_abort_reaches_running_and_queued_requests(two_at_a_time, threads):
    engine = two_at_a_time
    first = engine.stream(request(), ENDLESS)
    seen = [next(first)]
    rest = threads.submit(engine.infer, [request(seed=seed) for seed in range(1, 4)], ENDLESS)
    wait_until(lambda: load_of(engine) == 4)
    engine.abort()

    assert reasons([*seen, *first]) == ["abort"]
    choices = [response.choices[0] for response in rest.result(PATIENCE)]
    assert [choice.finish_reason for choice in choices] == ["abort"] * 3
    assert choices[-1].token_ids == choices[-1].token_logprobs == []
    assert_idle(engine)


@pytest.mark.needs(Capability.ABORT)
def test_aborted_request_keeps_its_tokens_and_spares_the_others(engine, threads):
    call = threads.submit(engine.infer, [request(request_id="a"), request(request_id="b")], [ENDLESS, ENDLESS])
    wait_until(lambda: engine.stats().running == 2)
    engine.abort("a")
    engine.abort("nobody")
    wait_until(lambda: load_of(engine) == 1)
    engine.abort("b")
    [first], [second] = (response.choices for response in call.result(PATIENCE))

    assert 0 < len(first.token_ids) == len(first.token_logprobs) <= len(second.token_ids)
    [[unbroken]] = ids_of(engine.infer([request()], rollout(max_tokens=len(first.token_ids))))
    assert first.token_ids == unbroken


@pytest.mark.parametrize("how", ["close", "drop"])
@pytest.mark.needs(Capability.STREAMING, Capability.ABORT)
def test_leaving_a_stream_stops_the_work(engine, how):
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    if how == "close":
        stream.close()
        assert list(stream) == []
    else:
        del stream
    assert_idle(engine)


@pytest.mark.needs(Capability.ABORT)
def test_cancelling_an_async_call_stops_the_work(engine):
    async def cancel_once_it_runs():
        call = asyncio.ensure_future(engine.infer_async(request(), ENDLESS))
        await asyncio.to_thread(wait_until, lambda: engine.stats().running)
        call.cancel()
        await call

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_once_it_runs())
    assert_idle(engine)


@pytest.fixture
def ctrl_c_works():
    """A process that a shell starts in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_works")
@pytest.mark.needs(Capability.ABORT)
def test_ctrl_c_stops_a_blocking_call_and_leaves_the_engine_usable(engine, threads):
    expected = ids_of(probe(engine))
    threads.submit(lambda: (wait_until(lambda: engine.stats().running), _thread.interrupt_main()))
    with pytest.raises(KeyboardInterrupt):
        engine.infer([request()], ENDLESS)
    assert_idle(engine)
    assert ids_of(probe(engine)) == expected


def test_infer_iter_reads_lazily_and_stops_when_closed(two_at_a_time):
    engine, counter = two_at_a_time, itertools.count()
    responses = engine.infer_iter((request(3, request_id=str(n)) for n in counter), rollout(max_tokens=2))
    assert [response.id for response in itertools.islice(responses, 20)] == [str(n) for n in range(20)]
    responses.close()
    assert next(counter) < 100
    assert_idle(engine)


def test_unordered_infer_iter_yields_everything(engine):
    requests = [request(seed=seed, request_id=str(seed)) for seed in range(4)]
    configs = [rollout(max_tokens=length) for length in (30, 1, 9, 2)]
    unordered = sorted(engine.infer_iter(requests, configs, ordered=False), key=lambda response: response.id)
    assert ids_of(unordered) == ids_of(engine.infer(requests, configs))


@pytest.mark.needs(Capability.STREAMING, Capability.ABORT)
def test_close_reaches_every_waiter_and_ends_its_threads(start, checkpoint, threads):
    def engine_threads():
        return {thread for thread in threading.enumerate() if not thread.name.startswith("ThreadPool")}

    before = engine_threads()
    engine = start(checkpoint)
    stream = engine.stream(request(), ENDLESS)
    call = threads.submit(engine.infer, [request()], ENDLESS)
    wait_until(lambda: load_of(engine) == 2)
    engine.close()
    engine.close()

    assert reasons(stream) == ["abort"]
    assert call.result(PATIENCE)[0].choices[0].finish_reason == "abort"
    assert engine_threads() <= before
    with pytest.raises(EngineError, match="closed"):
        probe(engine)

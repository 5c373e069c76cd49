"""After Ctrl-C at any point of any blocking call, the engine still answers, updates and closes."""

import asyncio
import contextlib
import inspect
import itertools
import math
import signal
from functools import cache
from types import SimpleNamespace

import pydantic
import pytest
import torch

from infer_engines.backends.base import ModelRequest
from infer_engines.backends.remote import messages
from infer_engines.engine.core import LocalCore
from infer_engines.engine.engine import Engine
from infer_engines.engine.futures import SafeThread
from swiftlite import EngineError, InferEngine, WeightSyncError, check_parity, evaluate, load_engine, rollout
from swiftlite.rollout.event_loop import run_to_end
from tests.backends.remote.conftest import word_tokenizer
from tests.executors.threads import EAGER, load_in_a_child
from tests.support import models, oracle
from tests.support.engines import ENDLESS, PATIENCE, load_of, request, wait_until
from tests.support.engines import rollout as config
from tests.support.interrupts import check_after_interrupts
from tests.support.servers import served

# Python reports an interrupt that lands in a finalizer, and what one leaves half made.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)

ONE = config(max_tokens=1)
REQUESTS = [request(3), request(4)]


@cache
def model(seed):
    return models.small(seed=seed, num_hidden_layers=1)


@cache
def trainer():
    return models.small(num_hidden_layers=1).train()


@cache
def policy():
    return models.with_lora(models.small(num_hidden_layers=1))


class Env:
    def step(self, messages):
        return "w7"


async def reward(prompt, group):
    return [0.0] * len(group)


async def metric(completions, **_):
    return [0.0] * len(completions)


def episodes(engine):
    chat = [{"role": "user", "content": "w5"}]
    return rollout.run_episodes(engine, [chat], Env, config(max_tokens=1, n=2), max_turns=2)


def episodes_in_a_notebook(engine):
    """The thread's loop is running, and Ctrl-C raises as it does anywhere else."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            asyncio._set_running_loop(loop)
            episodes(engine)
        finally:
            asyncio._set_running_loop(None)


def batches(engine):
    prompts = itertools.repeat(request(3))
    stream = rollout.stream_batches(engine, prompts, ONE, groups=1, reward=reward, max_staleness=1)
    next(stream), next(stream), stream.close()


def close_stream(engine):
    stream = engine.stream(request(3), config(max_tokens=3))
    next(stream), stream.close()


def close_infer_iter(engine):
    responses = engine.infer_iter(REQUESTS, ONE)
    next(responses), responses.close()


CALLS = {
    "infer": lambda engine: engine.infer(REQUESTS, ONE),
    "infer_iter": lambda engine: list(engine.infer_iter(REQUESTS, ONE)),
    "infer_iter.close": close_infer_iter,
    "stream": lambda engine: list(engine.stream(request(3), config(max_tokens=2))),
    "stream.close": close_stream,
    "score": lambda engine: engine.score([[5, 6]]),
    "abort": lambda engine: engine.abort(),
    "stats": lambda engine: engine.stats(),
    "weight_version": lambda engine: engine.weight_version,
    "flush_cache": lambda engine: engine.flush_cache(),
    "update_weights": lambda engine: engine.update_weights(model(1)),
    "update_weights.lora": lambda engine: engine.update_weights(policy(), merge_lora=False),
    "update_weights.adapter": lambda engine: engine.update_weights(policy(), adapter="a"),
    "mismatched_weights": lambda engine: engine.mismatched_weights(model(1)),
    "sleep": lambda engine: engine.sleep(),
    "wake_up": lambda engine: (engine.sleep(), engine.wake_up()),
    "check_parity": lambda engine: check_parity(engine, trainer()),
    "evaluate": lambda engine: evaluate(engine, [{"query": "w5"}], metrics=[metric], config=ONE),
    "generate": lambda engine: rollout.generate(engine, REQUESTS, ONE),
    "run_episodes": episodes,
    "run_episodes.notebook": episodes_in_a_notebook,
    "stream_batches": batches,
}
# A worker's engine differs only in the calls that reach the worker from the caller's thread.
CASES = [*itertools.product(["local", "remote"], CALLS), *(("worker", name) for name in CALLS if "weights" in name)]


def open_local(**options):
    settings = {"tokenizer": word_tokenizer(), "device": "cpu", "share_weights": False, "kv_cache_bytes": 1 << 22}
    return load_engine(model(0), **settings | EAGER | options)


@pytest.fixture(autouse=True)
def default_handler():
    """Whatever started pytest, or an earlier test's library, may have set another."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def opener(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model(0).save_pretrained(folder), word_tokenizer().save_pretrained(folder)
    wanted = ModelRequest(str(folder), None, "float32", "cpu", None, None, False, None)
    with open_local() as behind, served(behind, admin_key="key") as server:
        yield {
            "local": open_local,
            "remote": lambda: load_engine(server.url, "remote", admin_key="key"),
            "worker": lambda: Engine(LocalCore(load_in_a_child(wanted, kv_cache_bytes=1 << 22))),
        }


@pytest.fixture(scope="module")
def engine_of(opener):
    engines = {}
    yield lambda kind: engines.get(kind) or engines.setdefault(kind, opener[kind]())
    for engine in engines.values():
        elsewhere(engine.close)


def elsewhere(work):
    """On another thread, for which a lock that this one has kept is not reentrant."""
    return SafeThread("test", work).result(PATIENCE)


def assert_usable(engine, name):
    wait_until(lambda: not load_of(engine))
    if name in ("sleep", "wake_up"):
        engine.wake_up()
    try:
        answer = engine.infer(REQUESTS[:1], ONE)
    except WeightSyncError:
        assert name in ("update_weights", "update_weights.lora")  # it had begun to write
    else:
        assert any(matches(each, answer) for each in (model(0), model(1), policy()))
    engine.update_weights(model(0))
    if name.startswith("update_weights"):
        oracle.assert_matches(model(0), engine.infer(REQUESTS[:1], ONE))


def matches(candidate, responses):
    [choice] = responses[0].choices
    expected = oracle.logprobs(candidate, responses[0].prompt_token_ids, choice.token_ids).tolist()
    return choice.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)


def test_every_blocking_method_is_tried():
    methods = {name for name, _ in inspect.getmembers(InferEngine, inspect.isfunction) if not name.startswith("_")}
    assert {name for name in methods if not name.endswith("_async")} <= {*CALLS, "close"}


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_engine_is_usable_after_an_interrupt(engine_of, kind, name):
    engine = engine_of(kind)

    def check():
        assert all(module.training for module in trainer().modules())
        assert torch.is_grad_enabled()
        assert not torch.is_inference_mode_enabled()
        elsewhere(lambda: assert_usable(engine, name))

    check_after_interrupts(lambda: CALLS[name](engine), check, 16 if kind == "local" else 4)


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_interrupted_close_can_be_repeated(opener, kind):
    engine = opener[kind]()
    stream = engine.stream(request(3), ENDLESS)

    def check():
        nonlocal engine, stream
        elsewhere(engine.close)
        assert not engine.core.loop.thread._thread.is_alive()
        with contextlib.suppress(EngineError):  # it was closed before the request got in
            assert elsewhere(lambda: list(stream))[-1].choices[0].finish_reason == "abort"
        engine = opener[kind]()
        stream = engine.stream(request(3), ENDLESS)

    check_after_interrupts(lambda: engine.close(), check, 6)
    engine.close()


def test_event_loop_survives_an_interrupt_at_every_point(caplog):
    async def work():
        await asyncio.gather(asyncio.sleep(0), asyncio.sleep(0))

    def check():
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    assert not check_after_interrupts(lambda: run_to_end(work()), check, math.inf)
    assert "Exception in callback" not in caplog.text


@pytest.mark.parametrize(("interrupts", "expected"), [(1, ["waits", "ends"]), (2, ["ends"])])
def test_event_loop_cancels_its_work_and_raises_at_a_second_interrupt(interrupts, expected):
    async def work():
        try:
            for _ in range(interrupts):
                signal.raise_signal(signal.SIGINT)
            seen.append("waits")
            await asyncio.Event().wait()
        finally:
            seen.append("ends")

    seen = []
    with pytest.raises(KeyboardInterrupt):
        run_to_end(work())
    assert seen == expected


def test_event_loop_leaves_a_programs_own_handler_alone():
    async def work():
        signal.raise_signal(signal.SIGINT)
        return await asyncio.sleep(0, "done")

    seen = []
    before = signal.signal(signal.SIGINT, handler := lambda number, _: seen.append(number))
    try:
        assert run_to_end(work()) == "done"
    finally:
        assert signal.signal(signal.SIGINT, before) is handler
    assert seen == [signal.SIGINT]


@pytest.mark.parametrize("method", ["reset", "step"])
def test_interrupted_episodes_call_no_other_environment_and_close_them_all(engine_of, method):
    calls, closed = [], []

    def interrupting(*_):
        calls.append(method)
        signal.raise_signal(signal.SIGINT)

    def make_env():
        return SimpleNamespace(**{"step": lambda _: None, method: interrupting}, close=lambda: closed.append(True))

    ending_at_once = config(n=4, logit_bias={7: 100}, stop_token_ids=[7])
    with pytest.raises(KeyboardInterrupt):
        rollout.run_episodes(engine_of("local"), ["w5"], make_env, ending_at_once, max_turns=2)
    assert (calls, len(closed)) == ([method], 4)


def test_interrupt_inside_a_serializer_stays_an_interrupt(engine_of):
    class Interrupted(messages.CheckBase):
        @pydantic.field_serializer("replaced")
        def interrupt(self, _):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine_of("remote").core._transport.call(messages.CHECK_BASE, Interrupted(replaced=[], base=None))


def test_interrupted_optimizer_step_and_update_of_shared_weights():
    optimizer = torch.optim.SGD(model(0).parameters(), lr=0)
    with open_local(share_weights=True) as engine:

        def call():
            engine.core.loop.on_optimizer_step(True), engine.update_weights(model(0))

        def check():
            elsewhere(lambda: (optimizer.step(), assert_usable(engine, "step")))

        check_after_interrupts(call, check, 24)

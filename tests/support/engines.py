"""Short ways to ask an engine, and to wait for it."""

import contextlib
import threading
import time

from swiftlite import AdapterRequest, Capability, InferRequest, RequestConfig
from tests.support.models import random_ids

PATIENCE = 60  # seconds, after which a wait counts as a hang
ENDLESS = RequestConfig.for_rollout(max_tokens=4000, ignore_eos=True, seed=0)
REPEATABLE = {"seed": 0}  # the conformance suite makes this greedy decoding for a backend that takes no seed


def request(length=20, seed=0, **fields):
    return InferRequest(token_ids=random_ids(length, seed), **fields)


def rollout(**overrides):
    return RequestConfig.for_rollout(**{"max_tokens": 8, "ignore_eos": True} | REPEATABLE | overrides)


def probe(engine, adapter=None, path=None):
    """Samples after a prompt of several cache blocks, so that a stale prefix would show."""
    return engine.infer(
        [request(50)], rollout(n=2, max_tokens=4), adapter_request=adapter and AdapterRequest(adapter, path)
    )


def score_or_probe(engine):
    return engine.score([[5, 6]]) if Capability.SCORE in engine.capabilities else probe(engine)


def ids_of(responses):
    return [[choice.token_ids for choice in response.choices] for response in responses]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


@contextlib.contextmanager
def paused(engine, in_flight):
    began, ends = threading.Event(), threading.Event()
    work = lambda: (began.set(), ends.wait())  # noqa: E731
    (thread := threading.Thread(target=engine.core.loop.while_paused, args=(in_flight, work), daemon=True)).start()
    try:
        assert began.wait(PATIENCE)
        yield
    finally:
        ends.set()
        thread.join(PATIENCE)


def load_of(engine):
    stats = engine.stats()
    return stats.running + stats.waiting


def assert_idle(engine):
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.kv_blocks_used) == (0, 0, 0)

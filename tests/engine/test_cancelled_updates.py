"""A cancelled `update_weights_async` never lands, or has landed by the time that the cancellation is raised."""

import asyncio
import contextlib
import threading

import pytest

from swiftlite import load_engine
from tests.backends.remote.conftest import word_tokenizer
from tests.support import models, oracle
from tests.support.engines import PATIENCE, request, rollout, wait_until
from tests.support.servers import served

OLD, NEW = models.small(), models.small(seed=1)


@pytest.fixture(params=["local", "remote"])
def engines(request, load):
    """The one to update, and the one that has the weights."""
    local = load(OLD, tokenizer=word_tokenizer(), share_weights=False, kernels=False)
    if request.param == "local":
        yield local, local
        return
    with served(local, admin_key="key") as server, load_engine(server.url, "remote", admin_key="key") as remote:
        yield remote, local


@contextlib.contextmanager
def request_that_never_ends(engine):
    backend = engine.core.backend
    backend.step = lambda: threading.Event().wait(0.001) or []
    with contextlib.closing(engine.stream(request(), rollout())):
        yield
    engine.stats()
    del backend.step


def cancel_once(update, condition, then=lambda: None):
    """Returns once the cancellation has been raised, and the update's thread has ended."""

    async def main():
        task = asyncio.ensure_future(update)
        await asyncio.to_thread(wait_until, condition)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        then()

    asyncio.run(main())


def assert_has(engine, model, version):
    assert engine.weight_version == version
    oracle.assert_matches(model, engine.infer([request()], rollout()))


@pytest.mark.parametrize("options", [{}, {"adapter": "a"}, {"merge_lora": False}], ids=["all", "adapter", "default"])
def test_update_that_waits_for_requests_gives_up_its_pause(engines, options):
    engine, local = engines
    source = models.with_lora(models.small()) if options else NEW
    with request_that_never_ends(local if engine is local or "adapter" not in options else engine):
        loops = engine.core.loop, local.core.loop
        waiting = loops["adapter" not in options]
        cancel_once(engine.update_weights_async(source, **options), lambda: waiting._pause)
        wait_until(lambda: not any(loop._pause for loop in loops))
    assert_has(engine, OLD, 0)
    assert engine.update_weights(NEW).version == 1


def test_update_of_shared_weights_keeps_the_version(load):
    engine = load(OLD, tokenizer=word_tokenizer(), kernels=False)
    with request_that_never_ends(engine):
        cancel_once(engine.update_weights_async(OLD), lambda: engine.core.loop._pause)
    assert_has(engine, OLD, 0)


def test_update_whose_first_tensor_comes_too_late_writes_nothing(engines):
    engine, asked, cancelled = engines[0], threading.Event(), threading.Event()

    def tensors():
        asked.set()
        cancelled.wait(PATIENCE)
        yield from NEW.state_dict().items()

    cancel_once(engine.update_weights_async(tensors()), asked.is_set, then=cancelled.set)
    assert_has(engine, OLD, 0)


def test_update_that_has_written_ends_before_the_cancellation_is_raised(engines):
    engine, written, cancelled = engines[0], threading.Event(), threading.Event()

    def tensors():
        yield from NEW.state_dict().items()
        written.set()
        cancelled.wait(PATIENCE)

    async def main():
        task = asyncio.ensure_future(engine.update_weights_async(tensors()))
        await asyncio.to_thread(written.wait, PATIENCE)
        for _ in range(5):
            task.cancel()
            await asyncio.sleep(0)
        was_done = task.done()
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not was_done
        assert_has(engine, NEW, 1)

    asyncio.run(main())

"""While an image is being read, the engine goes on, and everything that ends a request reaches it."""

import asyncio
import threading

import pytest

from infer_engines.images import vision as preparing
from swiftlite import InferRequest
from tests.support import vision
from tests.support.engines import PATIENCE, assert_idle, load_of, rollout, wait_until
from tests.support.vision import chat, picture

SLOW = chat([picture(), "What is this?"])


class Reading:
    """Stands for a download that takes as long as the test likes."""

    def __init__(self, read):
        self.begun, self.may_end, self.threads, self._read = threading.Event(), threading.Event(), [], read

    def __call__(self, reference):
        self.threads.append(threading.current_thread().name)
        self.begun.set()
        assert self.may_end.wait(PATIENCE)
        return self._read(reference)


@pytest.fixture
def vlm():
    return vision.tiny_vlm("llava")


@pytest.fixture
def engine(load, vlm):
    return load(vlm[0], tokenizer=vlm[1], share_weights=False)


@pytest.fixture
def reading(engine, monkeypatch):
    monkeypatch.setattr(preparing, "read_image", reading := Reading(preparing.read_image))
    yield reading
    reading.may_end.set()


@pytest.fixture
def pending(engine, reading, threads):
    future = threads.submit(engine.infer, [InferRequest(SLOW)], rollout())
    assert reading.begun.wait(PATIENCE)
    return future


def test_event_loop_and_engine_go_on(engine, reading, vlm):
    async def main():
        slow = asyncio.create_task(engine.infer_async(InferRequest(SLOW), rollout()))
        await engine.infer_async("Text only", rollout())
        assert not slow.done()
        assert load_of(engine) == 1
        reading.may_end.set()
        return await slow

    vision.assert_matches(*vlm, [SLOW], [asyncio.run(main())])
    assert [name.rpartition("_")[0] for name in reading.threads] == ["swiftlite-images"]


@pytest.mark.parametrize("how", ["abort", "update"])
def test_abort_does_not_wait_for_the_image(engine, pending, vlm, how):
    engine.abort() if how == "abort" else engine.update_weights(vlm[0], in_flight="abort")
    [response] = pending.result(PATIENCE)
    assert (response.choices[0].finish_reason, response.choices[0].token_ids) == ("abort", [])
    assert_idle(engine)


def test_close_answers_first_and_leaves_no_thread(engine, pending, reading, threads):
    closed = threads.submit(engine.close)
    assert pending.result(PATIENCE)[0].choices[0].finish_reason == "abort"
    reading.may_end.set()
    closed.result(PATIENCE)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("swiftlite-images")]


def test_update_waits_for_a_request_that_came_before_it(engine, pending, reading, threads, vlm):
    updated = threads.submit(engine.update_weights, vision.tiny_vlm("llava", seed=1)[0])
    wait_until(lambda: engine._loop._pause is not None)
    reading.may_end.set()
    vision.assert_matches(*vlm, [SLOW], pending.result(PATIENCE))
    assert updated.result(PATIENCE).version == 1


def test_request_that_is_kept_sees_its_image_with_the_new_weights(engine, pending, reading):
    trained = vision.tiny_vlm("llava", seed=1)
    engine.update_weights(trained[0], in_flight="keep")
    reading.may_end.set()
    vision.assert_matches(*trained, [SLOW], pending.result(PATIENCE))

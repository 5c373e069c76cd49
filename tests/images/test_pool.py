"""While an image is being read, the engine goes on, and everything that ends a request reaches it."""

import asyncio
import io
import socket
import threading

import pytest
from PIL import Image, ImageSequence

from infer_engines.engine import image_pool
from infer_engines.images import vision as preparing
from swiftlite import InferRequest, InvalidRequestError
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


def test_stalled_download_is_left_behind(engine, threads):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stalled = InferRequest("<image>", [f"http://127.0.0.1:{silent.getsockname()[1]}/"])
        pending = threads.submit(engine.infer, [stalled] * image_pool.WORKERS, rollout())
        connections = [silent.accept()[0] for _ in range(image_pool.WORKERS)]
        engine.abort()
        pending.result(PATIENCE)
        engine.infer([InferRequest(SLOW)], rollout())
        engine.close()
        for connection in connections:  # each download still waits, so none of that has waited for its time-out
            assert connection.recv(4096).startswith(b"GET")
            connection.setblocking(False)
            with connection, pytest.raises(BlockingIOError):
                connection.recv(1)


def test_image_is_taken_as_it_was_when_the_request_was_made(engine, vlm):
    frames = [picture(seed).quantize(16) for seed in range(3)]
    film = Image.open(io.BytesIO(vision.encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])))
    canvas = picture()

    def images():
        yield from ImageSequence.Iterator(film)
        for frame in frames:
            canvas.paste(frame)
            yield canvas

    responses = engine.infer((InferRequest("<image>", [image]) for image in images()), rollout())
    vision.assert_matches(*vlm, [chat([frame]) for frame in frames * 2], responses)


def test_reading_stops_once_a_request_is_too_large(load, vlm, monkeypatch):
    request = InferRequest("<image>" * 4, [*map(picture, range(3)), "never opened.png"])
    with pytest.raises(InvalidRequestError, match="over 48 tokens"):
        load(vlm[0], tokenizer=vlm[1], max_model_len=40).infer([request])
    monkeypatch.setattr(preparing, "MAX_REQUEST_PIXELS", 2 * 96 * 64)
    with pytest.raises(InvalidRequestError, match="pixels in all"):
        load(vlm[0], tokenizer=vlm[1]).infer([request])


def test_close_answers_first_and_leaves_no_thread(engine, pending, reading, threads):
    closed = threads.submit(engine.close)
    assert pending.result(PATIENCE)[0].choices[0].finish_reason == "abort"
    reading.may_end.set()
    closed.result(PATIENCE)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("swiftlite-images")]


def test_update_waits_for_a_request_that_came_before_it(engine, pending, reading, threads, vlm):
    updated = threads.submit(engine.update_weights, vision.tiny_vlm("llava", seed=1)[0])
    wait_until(lambda: engine.core.loop._pause is not None)
    reading.may_end.set()
    vision.assert_matches(*vlm, [SLOW], pending.result(PATIENCE))
    assert updated.result(PATIENCE).version == 1


def test_request_that_is_kept_sees_its_image_with_the_new_weights(engine, pending, reading):
    trained = vision.tiny_vlm("llava", seed=1)
    engine.update_weights(trained[0], in_flight="keep")
    reading.may_end.set()
    vision.assert_matches(*trained, [SLOW], pending.result(PATIENCE))

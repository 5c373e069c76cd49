"""SmolVLM-256M-Instruct on the native backend."""

import pytest
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from swiftlite import InferRequest, load_engine
from tests.support import vision
from tests.support.engines import rollout


@pytest.fixture(scope="module")
def chats():
    disc = Image.new("RGB", (640, 160), "white")  # narrow, so that the processor makes 5 tiles of it and not 17
    ImageDraw.Draw(disc).ellipse((250, 10, 390, 150), fill="red")
    strip = vision.picture(size=(100, 400))
    return [
        vision.chat(["Name a colour."]),
        vision.chat([disc, "What colour is the circle?"]),
        vision.chat([strip, "What is this?"], ["A pattern."], ["And this one?", disc]),
    ]


@pytest.fixture(scope="module")
def responses(chats):
    with load_engine(vision.SMOLVLM, "native", device="cpu", dtype="float32") as engine:
        return engine.infer([*map(InferRequest, chats)], rollout(temperature=0, max_tokens=8))


@pytest.fixture(scope="module")
def model_and_processor():
    model = AutoModelForImageTextToText.from_pretrained(vision.SMOLVLM, dtype="float32")
    return model, AutoProcessor.from_pretrained(vision.SMOLVLM)


def test_it_sees_the_image_without_falling_back(responses, caplog):
    assert "red" in responses[1].choices[0].message.content.lower()
    assert not [record for record in caplog.get_records("setup") if "model.generate" in record.getMessage()]


@pytest.mark.parametrize("images", [0, 1, 2])
def test_logprobs_are_the_oracles(model_and_processor, chats, responses, images):
    vision.assert_matches(*model_and_processor, [chats[images]], [responses[images]])

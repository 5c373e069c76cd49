"""SmolVLM-256M-Instruct on the native backend."""

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from swiftlite import InferRequest
from tests.support import vision
from tests.support.engines import rollout


def test_logprobs_are_the_oracles_with_none_one_and_two_images(load, caplog):
    disc = Image.new("RGB", (640, 160), "white")  # narrow, so that the processor makes 5 tiles of it and not 17
    ImageDraw.Draw(disc).ellipse((250, 10, 390, 150), fill="red")
    strip = vision.picture(size=(100, 400))
    chats = [
        vision.chat(["Name a colour."]),
        vision.chat([disc, "What colour is the circle?"]),
        vision.chat([strip, "What is this?"], ["A pattern."], ["And this one?", disc]),
    ]
    responses = load(vision.SMOLVLM).infer([*map(InferRequest, chats)], rollout(temperature=0, max_tokens=8))
    assert "red" in responses[1].choices[0].message.content.lower()
    assert "model.generate" not in caplog.text
    model = AutoModelForImageTextToText.from_pretrained(vision.SMOLVLM, dtype="float32")
    vision.assert_matches(model, AutoProcessor.from_pretrained(vision.SMOLVLM), chats, responses)

"""Prompts with images give what the model's own processor and a forward pass give."""

import base64

import pytest
import torch

from swiftlite import AdapterRequest, Capability, InferRequest, InvalidRequestError, UnsupportedError
from tests.support import models, oracle, vision
from tests.support.engines import ENDLESS, assert_idle, ids_of, rollout
from tests.support.vision import chat, encoded, picture

FIRST, SECOND, TALL = picture(1), picture(2), picture(3, size=(60, 130))
LONG = "A prompt that fills several cache blocks before its image. " * 3


@pytest.fixture(scope="module")
def vlm(kind):
    return vision.tiny_vlm(kind)


@pytest.fixture(scope="module")
def running_engine(target, kind, tmp_path_factory):
    with target.open(vision.save_vlm(tmp_path_factory.mktemp(kind), kind)) as engine:
        yield engine


@pytest.fixture
def engine(running_engine):
    yield running_engine
    assert_idle(running_engine)


def refuses_updates(engine, vlm, target):
    if not target.updates_vision_models:
        with pytest.raises(UnsupportedError, match=f"{target.backend}.*update_weights"):
            engine.update_weights(vlm[0])
    return not target.updates_vision_models


def test_batch_of_none_one_and_several_images(engine, vlm):
    chats = [
        chat(["No image at all"]),
        chat([FIRST, "What is this?"]),
        chat(["Compare ", SECOND, " with ", TALL]),
        chat([TALL, "And this?"], ["A tower."], [LONG, FIRST, SECOND]),
    ]
    assert Capability.IMAGES in engine.capabilities
    vision.assert_matches(*vlm, chats, engine.infer([*map(InferRequest, chats)], rollout(n=2)))


def test_every_form_of_a_request_gives_the_same_answer(engine, vlm, tmp_path):
    FIRST.save(path := tmp_path / "first.png")
    uri = "data:image/png;base64," + base64.b64encode(encoded(FIRST)).decode()
    messages = chat([FIRST, "What is this?"])
    processor = vlm[1]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    token_ids = vision.processed(processor, messages)["input_ids"][0].tolist()
    as_openai = [{"type": "image_url", "image_url": {"url": uri}}, {"type": "text", "text": "What is this?"}]
    requests = [
        *(InferRequest("<image>What is this?", [image]) for image in (FIRST, path, str(path), encoded(FIRST), uri)),
        InferRequest([{"role": "user", "content": as_openai}]),
        InferRequest(token_ids=token_ids, images=[FIRST]),
        {"prompt": text, "multi_modal_data": {"image": FIRST}},
        {"prompt_token_ids": processor.tokenizer.encode(text), "multi_modal_data": {"image": [path]}},
    ]
    responses = engine.infer(requests, [rollout(temperature=0, max_tokens=3)] * len(requests))
    vision.assert_matches(*vlm, [messages] * len(requests), responses)
    assert ids_of(responses) == ids_of(responses[:1]) * len(requests)


def test_cached_prefix_belongs_to_the_pixels_not_to_the_ids_or_the_path(engine, vlm, tmp_path):
    for image in (FIRST, SECOND, FIRST):
        image.save(path := tmp_path / "frame.png")
        responses = engine.infer([InferRequest(f"{LONG}<image>{LONG}", [path])], rollout())
        vision.assert_matches(*vlm, [chat([LONG, image, LONG])], responses)


def test_update_of_the_vision_encoder_alone_outdates_every_cache(engine, vlm, kind, target):
    if refuses_updates(engine, vlm, target):
        return
    messages = chat([FIRST, LONG])
    engine.infer([InferRequest(messages)], rollout())
    trained, processor = vision.tiny_vlm(kind)
    other = vision.tiny_vlm(kind, seed=1)[0].state_dict()
    trained.load_state_dict({name: tensor for name, tensor in other.items() if "vis" in name}, strict=False)
    try:
        engine.update_weights(trained)
        [response] = engine.infer([InferRequest(messages)], rollout())
    finally:
        engine.update_weights(vlm[0])
    assert vision.gap(trained, processor, messages, response) < oracle.TOLERANCE
    assert vision.gap(*vlm, messages, response) > 100 * oracle.TOLERANCE


def test_adapter_on_the_decoder(engine, vlm, kind, target):
    if refuses_updates(engine, vlm, target):
        return
    policy = models.with_lora(vision.tiny_vlm(kind)[0], target_modules=r".*(text|language)_model.*\.(q|v|down)_proj")
    messages, adapter = chat([FIRST, LONG]), None
    if Capability.ADAPTERS in target.required:
        adapter = AdapterRequest("policy")
    try:
        engine.update_weights(policy, adapter=adapter and adapter.name)
        [response] = engine.infer([InferRequest(messages)], rollout(), adapter_request=adapter)
    finally:
        engine.update_weights(vlm[0])
    assert vision.gap(policy, vlm[1], messages, response) < oracle.TOLERANCE
    assert vision.gap(*vlm, messages, response) > 100 * oracle.TOLERANCE


@pytest.mark.needs(Capability.SCORE)
def test_score(engine, vlm):
    model, processor = vlm
    inputs, answer = vision.processed(processor, chat([TALL, "What is this?"])), [70, 80, 90, 100]
    prompt = inputs["input_ids"][0].tolist()
    [scores] = engine.score([InferRequest(token_ids=prompt + answer, images=[TALL])], start=len(prompt))
    expected = vision.logprobs(model, inputs, answer)
    torch.testing.assert_close(torch.tensor(scores), expected, atol=oracle.TOLERANCE, rtol=0)


def test_bad_image_fails_its_request_alone(engine, vlm, tmp_path):
    causes = {
        "corrupt": InferRequest("<image>", [b"no image"]),
        "truncated": InferRequest("<image>", [encoded(FIRST, "JPEG")[:-200]]),
        "image 2 of 2.*gone.png.*no such file": InferRequest("<image><image>", [FIRST, tmp_path / "gone.png"]),
        "9000x9000": InferRequest("<image>", [b"P5 9000 9000 255\n"]),
        "2 in images, and 1 of <image>": InferRequest("<image>", [FIRST, SECOND]),
        "1 in images, and 0 of <image>": InferRequest("Where does it go?", [FIRST]),
        "0 in images, and 1 of <image>": InferRequest("<image>"),
        "not those of its 1 images": InferRequest(token_ids=[70, 80], images=[FIRST]),
    }
    good = chat([FIRST, "Hi"])
    *errors, response = engine.infer([*causes.values(), InferRequest(good)], rollout(), return_exceptions=True)
    vision.assert_matches(*vlm, [good], [response])
    for cause, error in zip(causes, errors, strict=True):
        with pytest.raises(InvalidRequestError, match=cause):
            raise error


@pytest.mark.needs(Capability.STREAMING, Capability.ABORT)
def test_stream_can_be_stopped(engine):
    stream = engine.stream(InferRequest("<image>", [FIRST], request_id="stopped"), ENDLESS)
    next(stream)
    engine.abort("stopped")
    assert [*stream][-1].choices[0].finish_reason == "abort"

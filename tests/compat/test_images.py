import base64

import pytest
import torch
from PIL import Image

from infer_engines.images.resizing import Resizing
from infer_engines.models.serialization import describe_model, model_from
from infer_engines.models.spec import ModelRequest
from swiftlite import InvalidRequestError, UnsupportedError
from swiftlite.compat import AdapterRequest, InferRequest, RequestConfig, TransformersEngine, get_template
from tests.support import oracle, vision
from tests.support.files import chat
from tests.support.ms_swift import save_arguments

A, B = vision.picture(0), vision.picture(1, (64, 96))
CONFIG = RequestConfig(3, logprobs=True, return_details=True)


@pytest.fixture(scope="module")
def vlm():
    model, processor = vision.tiny_vlm("llava")
    engine = TransformersEngine(model, template=get_template(processor), device_map="cpu")
    yield engine, model, processor
    engine.engine.close()


def test_images_in_ms_swifts_forms(vlm, tmp_path):
    engine, model, processor = vlm
    A.save(path := str(tmp_path / "a.png"))
    bare = base64.b64encode(vision.encoded(B)).decode()
    asked = [
        (InferRequest(chat("Q"), path), [A, "Q"]),
        (InferRequest(chat("Q<image>"), [A, bare]), [A, "Q", B]),
        ({"messages": chat("<image>Q"), "images": [{"bytes": vision.encoded(B), "path": None}]}, [B, "Q"]),
        (InferRequest(chat([{"type": "text", "text": "Q"}, {"type": "image", "image": bare}])), ["Q", B]),
    ]
    for response, (_, content) in zip(engine.infer([request for request, _ in asked], CONFIG), asked, strict=True):
        inputs, [choice] = vision.processed(processor, vision.chat(content)), response.choices
        assert response.prompt_token_ids == inputs["input_ids"][0].tolist()
        found = torch.tensor([token["logprob"] for token in choice.logprobs["content"]])
        assert (found - vision.logprobs(model, inputs, choice.token_ids)).abs().max() < oracle.TOLERANCE


def test_an_answer_about_an_image_is_continued_under_a_new_template(vlm):
    engine, _, processor = vlm
    assert engine.processor is processor
    engine.template, before = get_template(engine.processor, "S"), engine.template
    [response] = engine.infer([InferRequest(chat("Q", "It is"), [A])], CONFIG)
    engine.template = before
    prompt = engine.tokenizer.decode(response.prompt_token_ids)
    assert prompt == f"<s>system: S</s>\nuser: {'<image>' * 16}Q</s>\nassistant: It is"


def test_images_that_cannot_be_used(vlm, engine):
    with pytest.raises(InvalidRequestError, match=r"no image file 'gone\.png'"):
        vlm[0].infer([InferRequest(chat("Q"), ["gone.png"])], CONFIG)
    with pytest.raises(InvalidRequestError, match="1 in images, and 2 of <image>"):
        vlm[0].infer([InferRequest(chat("<image><image>"), [A])], CONFIG)
    with pytest.raises(UnsupportedError, match="no vision encoder"):
        engine.infer([InferRequest(chat("Q"), [A])], CONFIG)


def test_max_pixels_of_a_template(vlm, tmp_path):
    plain, model, processor = vlm
    engine = TransformersEngine(model, template=get_template(processor, max_pixels=600), device_map="cpu")
    small = A.resize((30, 20), Image.Resampling.BILINEAR)
    found, expected, whole = (
        each.infer([InferRequest(chat("Q"), [image])], CONFIG)[0].choices[0].logprobs
        for each, image in [(engine, A), (plain, small), (plain, A)]
    )
    assert found == expected != whole
    assert not Resizing.of(processor)
    with pytest.raises(UnsupportedError, match="another max_pixels"):
        engine.template = get_template(processor, max_pixels=900)
    with pytest.raises(UnsupportedError, match="cannot set max_pixels"):
        engine.infer([InferRequest(chat("Q"), [A], chat_template_kwargs={"max_pixels": 900})])
    save_arguments(tmp_path, max_pixels=900)
    with pytest.raises(UnsupportedError, match="other sizes"):
        plain.infer([InferRequest(chat("Q"), [A])], adapter_request=AdapterRequest("sft", tmp_path))


def test_max_pixels_reaches_another_process(tmp_path):
    model, processor = vision.tiny_vlm("qwen2_vl")
    engine = TransformersEngine(model, template=get_template(processor, max_pixels=600), device_map="cpu").engine
    described = describe_model(engine.core.backend.info, model, "vlm")
    info, _ = model_from(described, ModelRequest("vlm", None, "auto", "auto", None, None, False), str(tmp_path))
    assert info.vision.prepare_one(A).pixels.size == engine.vision.prepare_one(A).pixels.size == (84, 56)

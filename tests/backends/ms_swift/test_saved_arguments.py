"""The pixel inputs and the quantised base of a checkpoint, against those that ms-swift makes."""

import importlib
import os
from unittest import mock

import pytest
import torch
import transformers
from qwen_vl_utils import vision_process
from swift import InferArguments
from swift.pipelines.utils import prepare_model_template

from infer_engines.images.vision import Vision
from swiftlite.cli.checkpoints import find_checkpoints
from swiftlite.cli.flags import ModelFlags
from swiftlite.compat import TransformersEngine
from tests.compat.checks import assert_runs
from tests.support import models, vision
from tests.support.files import chat
from tests.support.ms_swift import save_adapter, save_arguments

SIZES = [(301, 203), (97, 640), (20, 9), (56, 56), (900, 700)]
THEIR_TYPES = {"llava": "llava1_5_hf", "smolvlm": "idefics3"}


@pytest.fixture(autouse=True)
def _as_in_a_new_process(tmp_path, monkeypatch):
    """ms-swift reads the variables once, into qwen_vl_utils, and sets others from them."""
    monkeypatch.chdir(tmp_path)
    vars(importlib.reload(vision_process)).pop("_patch", None)
    with mock.patch.dict(os.environ):
        yield


def save_qwen3_vl(folder):
    """Without weights."""
    _, earlier = vision.tiny_vlm("qwen2_vl")
    images = transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=256**2, max_pixels=4096**2)
    parts = (images, earlier.tokenizer, transformers.Qwen3VLVideoProcessor())
    transformers.Qwen3VLProcessor(*parts, chat_template=earlier.chat_template).save_pretrained(folder)
    transformers.Qwen3VLConfig(image_token_id=6).save_pretrained(folder)


def our_arguments(**flags):
    [checkpoint] = find_checkpoints(ModelFlags(model=("model",), **flags))
    return checkpoint.settings.engine_arguments("model", None, {"device": "cpu"})


@pytest.mark.parametrize(
    ("kind", "max_pixels", "variables"),
    [
        ("llava", 5000, {"MAX_PIXELS": "784"}),
        ("smolvlm", 1000, {}),
        ("qwen2_vl", None, {}),
        ("qwen2_vl", 20000, {}),
        ("qwen2_5_vl", None, {"MAX_PIXELS": "50000", "MIN_PIXELS": "9000"}),
        ("qwen2_5_vl", 60000, {"MAX_PIXELS": "9000", "IMAGE_MAX_TOKEN_NUM": "40"}),
        ("qwen3_vl", None, {}),
        ("qwen3_vl", None, {"MAX_PIXELS": "50000", "IMAGE_MIN_TOKEN_NUM": "9"}),
    ],
)
def test_pixel_inputs(kind, max_pixels, variables):
    save_qwen3_vl("model") if kind == "qwen3_vl" else vision.save_vlm("model", kind)
    save_arguments("model", max_pixels=max_pixels)
    os.environ.update(variables)
    ours = Vision(our_arguments()["tokenizer"], 6 if kind.startswith("qwen") else 3)
    # `swift infer` of ms-swift leaves the saved max_pixels to be given again.
    name = THEIR_TYPES.get(kind, kind)
    template = InferArguments(model="model", model_type=name, template=name, max_pixels=max_pixels).get_template()
    for seed, size in enumerate(SIZES):
        image = vision.picture(seed, size)
        theirs = template.encode({"messages": chat("<image>"), "images": [image]})
        assert torch.equal(ours.prepare_one(image).inputs["pixel_values"], theirs["pixel_values"]), size


@pytest.mark.parametrize(
    ("kind", "saved"),
    [
        ("llama", {"quant_bits": 8}),
        ("llama", {"quant_bits": 4, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}),
        ("qwen2_moe", {"quant_bits": 4, "torch_dtype": "bfloat16"}),
        ("qwen2_vl", {"quant_bits": 4, "bnb_4bit_compute_dtype": "float16"}),
        ("llava", {"quant_bits": 4}),
        ("smolvlm", {"quant_bits": 4}),
    ],
)
def test_quantised_weights(kind, saved):
    if kind in vision.KINDS:
        vision.save_vlm("model", kind)
    else:
        experts = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
        models.save(models.tiny(kind, **experts if kind == "qwen2_moe" else {}), "model")
    save_arguments("model", quant_method="bnb", **{"torch_dtype": "float32"} | saved)
    ours = our_arguments()["model"]
    name = THEIR_TYPES.get(kind, kind)
    theirs, _ = InferArguments(model="model", model_type=name, template="default").get_model_processor()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert [getattr(layer, "compute_dtype", None) for layer in ours.modules()] == [
        getattr(layer, "compute_dtype", None) for layer in theirs.modules()
    ]
    assert any(not tensor.is_floating_point() for tensor in ours.parameters())


def test_adapter_on_a_quantised_base(checkpoint):
    saved = {"quant_method": "bnb", "quant_bits": 4, "torch_dtype": "float32", "template": "chatml"}
    save_adapter("lora", checkpoint, model_type="llama", **saved)
    theirs, _ = prepare_model_template(InferArguments(adapters=["lora"]))
    # As in training. Otherwise bitsandbytes takes a kernel in bfloat16 on some CPUs.
    assert_runs(theirs.train(), TransformersEngine(checkpoint, adapters=["lora"], device_map="cpu"))

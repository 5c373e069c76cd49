"""An attached model that is real, that takes images, or whose engine is a server."""

import pytest
import torch
import transformers

from swiftlite import InferRequest, RequestConfig, load_engine
from tests.integrations.generate.conftest import attach, served  # noqa: F401
from tests.integrations.generate.support import OPTIONS, assert_greedy_matches, assert_same, original, warnings_in
from tests.support import models, servers, vision

# ruff: noqa: F811


def test_smollm2_by_itself_and_in_a_pipeline(attach, served):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL, padding_side="left")
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Count to twenty.")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, do_sample=False, max_new_tokens=4)
    expected = pipeline(chats[0])
    attach(model, kv_cache_bytes=1 << 25)
    output = assert_greedy_matches(model, **inputs, max_new_tokens=14)
    assert output[1, -2:].tolist() == [models.EOS] * 2 != output[0, -2:].tolist()  # it has ended first
    assert pipeline(chats[0]) == expected
    assert len(served) == 2


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])
def test_a_vision_model_has_its_text_served_and_keeps_its_images(attach, served, caplog, kind):
    model, processor = vision.tiny_vlm(kind)
    model.resize_token_embeddings(len(processor.tokenizer) + 8, mean_resizing=False)
    engine = attach(model, tokenizer=processor).engine
    placeholders = [getattr(model.config, f"{media}_token_id", None) for media in ("image", "video")]
    settings = {"max_new_tokens": 6, "suppress_tokens": [each for each in placeholders if each is not None]}
    for content in (["Hello there"], [vision.picture(), "What is it?"]):
        inputs = vision.processed(processor, vision.chat(content))
        assert_same(output := model.generate(**inputs, **settings), original(model, **inputs, **settings))
    assert len(served) == 1
    assert "pixel_values" in warnings_in(caplog)[0]
    [response] = engine.infer([InferRequest(vision.chat(content))], RequestConfig(max_tokens=6))
    assert response.prompt_token_ids + response.choices[0].token_ids == output[0].tolist()


def test_a_server_gets_the_weights_only_when_they_have_changed(attach, load, served):
    model = models.with_lora(models.tiny())
    with (
        servers.served(load(models.tiny(seed=1), share_weights=False, **OPTIONS), admin_key="key") as server,
        load_engine(server.url, backend="remote", admin_key="key") as engine,
        attach(model, engine),
    ):
        first, _ = assert_greedy_matches(model), assert_greedy_matches(model)
        assert engine.weight_version == 1
        with model.disable_adapter():
            assert not torch.equal(assert_greedy_matches(model), first)
        assert engine.weight_version == 2
    assert served == [engine] * 3

"""The native backend's own work on images: one encoding each, in any batch, and never from older weights."""

import copy
import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model

from infer_engines.backends.base import Job
from infer_engines.backends.native.vision import encoder
from swiftlite import AdapterRequest, Capability, InferRequest, InvalidRequestError, RequestConfig, UnsupportedError
from tests.support import oracle, vision
from tests.support.engines import ENDLESS, assert_idle, rollout, wait_until
from tests.support.vision import chat, picture

FIRST, SECOND = picture(1), picture(2, size=(60, 130))
CHATS = [chat([FIRST, "What is this?"]), chat(["Only text"]), chat(["Compare ", SECOND, " and ", FIRST])]
REQUESTS = [*map(InferRequest, CHATS)]


@pytest.fixture
def encodings(monkeypatch):
    digests, encode = [], encoder._embed

    def counted(view, info, image):
        digests.append(image.digest)
        return encode(view, info, image)

    monkeypatch.setattr(encoder, "_embed", counted)
    return digests


@pytest.mark.parametrize("kind", [*vision.KINDS, "qwen3_5"])
@pytest.mark.parametrize("options", [{"max_batch_tokens": 7}, {"kernels": False}], ids=["chunked", "plain"])
def test_each_image_is_encoded_once(load, encodings, caplog, kind, options):
    model, processor = vision.tiny_vlm(kind)
    engine = load(model, tokenizer=processor, share_weights=False, **options)
    for _ in range(2):
        responses = engine.infer(REQUESTS, rollout(n=3, max_tokens=4))
        vision.assert_matches(model, processor, CHATS, responses)
    assert len(encodings) == 2
    assert responses[2].usage.cached_tokens > 0
    assert "model.generate" not in caplog.text


def test_few_images_are_encoded_ahead_of_their_turn(load, encodings):
    model, processor = vision.tiny_vlm("llava")
    engine = load(model, tokenizer=processor, max_num_seqs=1)
    images = [engine.core.backend.info.vision.prepare_one(picture(seed)) for seed in range(30)]
    streams = [engine.stream(InferRequest("<image>", [image]), ENDLESS) for image in images]
    wait_until(lambda: len(encodings) >= 9 and not engine.core.loop._images.requests)
    for _ in range(100):
        engine.stats()  # each waits for a step
    assert len(encodings) < len(streams) / 2


def test_adapter_that_was_saved_with_a_tokenizer_keeps_its_template(load, tmp_path):
    model, processor = vision.tiny_vlm("llava")
    policy = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"]))
    policy.peft_config["default"].base_model_name_or_path = vision.save_vlm(tmp_path / "base", "llava")
    tokenizer = copy.deepcopy(processor.tokenizer)
    tokenizer.chat_template = "TUNED {{ messages[0].content }}"
    for part in (policy, tokenizer):
        part.save_pretrained(tmp_path / "adapter")
    [response] = load(str(tmp_path / "adapter")).infer(["Hi"], rollout())
    assert tokenizer.decode(response.prompt_token_ids) == "<s>TUNED Hi"


def test_preempted_request_gets_its_images_and_positions_back(load):
    model, processor = vision.tiny_vlm("qwen2_vl")
    engine = load(model, tokenizer=processor, kv_cache_bytes=1024 * 192)
    vision.assert_matches(model, processor, CHATS, engine.infer(REQUESTS, rollout(n=2, max_tokens=50)))
    assert engine.stats().preemptions
    assert_idle(engine)


def test_silent_step_of_a_shared_encoder_is_seen(load):
    model, processor = vision.tiny_vlm("smolvlm")
    engine = load(model, tokenizer=processor, share_weights=True)
    [before] = engine.infer(REQUESTS[:1], rollout())
    model.model.connector.modality_projection.proj.weight.data.neg_()
    vision.assert_matches(model, processor, CHATS[:1], engine.infer(REQUESTS[:1], rollout()))
    assert vision.gap(model, processor, CHATS[0], before) > 100 * oracle.TOLERANCE


def test_adapter_on_the_encoder_has_features_of_its_own(load):
    base, processor = vision.tiny_vlm("llava")
    engine = load(base, tokenizer=processor, share_weights=False)
    for seed in (1, 2):
        torch.manual_seed(seed)
        lora = LoraConfig(r=4, target_modules=["fc1", "linear_1"], init_lora_weights=False)
        policy = get_peft_model(vision.tiny_vlm("llava")[0], lora)
        engine.update_weights(policy, adapter="eyes")
        vision.assert_matches(base, processor, CHATS, engine.infer(REQUESTS, rollout()))
        adapted = engine.infer(REQUESTS, rollout(), adapter_request=AdapterRequest("eyes"))
        vision.assert_matches(policy, processor, CHATS, adapted)


def test_model_whose_image_tokens_see_ahead_goes_through_generate(load, caplog):
    model, processor = vision.tiny_vlm("gemma3")
    vision.assert_matches(model, processor, CHATS, load(model, tokenizer=processor).infer(REQUESTS, rollout(n=2)))
    assert "a request with images runs through model.generate" in caplog.text


@pytest.mark.parametrize("kind", ["llava", "gemma3"], ids=["native", "fallback"])
def test_finished_request_does_not_keep_its_images(load, kind):
    def jobs():
        gc.collect()
        return sum(issubclass(type(each), Job) for each in gc.get_objects())

    model, processor = vision.tiny_vlm(kind)
    engine, before = load(model, tokenizer=processor), jobs()
    engine.infer(REQUESTS[:1], rollout(n=2, max_tokens=2))
    assert_idle(engine)
    assert jobs() == before


def test_beams_are_those_of_generate(load):
    model, processor = vision.tiny_vlm("qwen2_vl")
    inputs = vision.processed(processor, CHATS[2])
    expected = model.generate(**inputs, num_beams=3, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
    config = RequestConfig(num_beams=3, max_tokens=5, logprobs=True)
    [response] = load(model, tokenizer=processor).infer(REQUESTS[2:], config)
    assert response.choices[0].token_ids == expected.tolist()
    vision.assert_matches(model, processor, CHATS[2:], [response])


def test_placeholder_is_never_sampled(load):
    model, processor = vision.tiny_vlm("smolvlm")
    placeholder = model.config.image_token_id
    model.lm_head.bias = torch.nn.Parameter(100.0 * (torch.arange(model.lm_head.out_features) == placeholder))
    [response] = load(model, tokenizer=processor).infer(REQUESTS[:1], rollout(n=4))
    assert all(placeholder not in choice.token_ids for choice in response.choices)


def test_context_counts_the_tokens_of_images(load):
    model, processor = vision.tiny_vlm("llava")
    with pytest.raises(InvalidRequestError, match="with its images"):
        load(model, tokenizer=processor, max_model_len=40).infer(REQUESTS[:1], rollout())


def test_model_without_its_processor_takes_text_and_says_what_it_lacks(load):
    model, processor = vision.tiny_vlm("llava")
    engine = load(model, tokenizer=processor.tokenizer)
    assert Capability.IMAGES not in engine.capabilities
    oracle.assert_matches(model, engine.infer([InferRequest(prompt="Hi")], rollout()))
    with pytest.raises(UnsupportedError, match="pass its own as tokenizer="):
        engine.infer(REQUESTS[:1])

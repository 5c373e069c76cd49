"""What xLLM would get wrong in silence is right or refused, and a failed request fails alone."""

import copy
import json
from dataclasses import replace

import pytest
import torch

from swiftlite import EngineError, InferRequest, InvalidRequestError, RequestConfig, UnsupportedError
from tests.cli.conftest import swift  # noqa: F401
from tests.support import models, oracle, vision
from tests.support.engines import assert_idle, ids_of, request, rollout
from tests.support.models import EOS, encode


def sampled(**settings):
    return rollout(seed=None, **settings)


def test_each_prompt_has_its_own_config(start, checkpoint, reference):
    engine, _ = start(checkpoint)
    configs = [sampled(temperature=0, top_k=9, top_p=0.9), sampled(temperature=0.5, n=3, max_tokens=2)]
    greedy, warm = engine.infer([request(5), request(40)], configs)
    [[answer]] = ids_of([greedy])
    assert oracle.logits(reference, greedy.prompt_token_ids, answer).argmax(-1).tolist() == answer
    assert [len(choice.token_ids) for choice in warm.choices] == [2] * 3
    oracle.assert_matches(reference, [warm], temperature=0.5)


def test_failed_status_is_a_typed_error_of_its_request_alone(start, checkpoint, reference):
    engine, _ = start(checkpoint, enable_chunked_prefill=False, max_tokens_per_batch=100, max_cache_size=50)
    long, large, good = engine.infer([request(100), request(60), request(5)], sampled(), return_exceptions=True)
    assert (type(long), type(large)) == (InvalidRequestError, EngineError)
    assert "INVALID_ARGUMENT: Prompt is too long" in str(long)
    assert "RESOURCE_EXHAUSTED" in str(large)
    oracle.assert_matches(reference, [good])
    assert_idle(engine)


def test_request_that_gets_no_output_is_not_waited_for(start, checkpoint, monkeypatch):
    engine, master = start(checkpoint)
    monkeypatch.setattr(master, "handle_batch_request", lambda *_: None)
    with pytest.raises(EngineError, match="no output"):
        engine.infer([request()], sampled())


def test_prompt_that_xllm_reads_differently_is_refused(start, checkpoint, monkeypatch):
    engine, master = start(checkpoint)
    handle = master.handle_batch_request
    monkeypatch.setattr(master, "handle_batch_request", lambda texts, *rest: handle([f"1 {texts[0]}"], *rest))
    with pytest.raises(UnsupportedError, match=r"round trip.*21 ids of its 20"):
        engine.infer([request(20)], sampled())


def test_stops_that_xllm_cannot_make_are_made_for_it(start, tmp_path):
    one, two, three = encode("one two three")
    engine, _ = start(models.save(models.scripted([one, EOS, two, three]), tmp_path))
    prompts = [{"token_ids": [one]}, {"token_ids": [EOS]}]
    configs = [
        RequestConfig(max_tokens=9, ignore_eos=True, stop_token_ids=[two]),  # not at the model's own EOS
        RequestConfig(max_tokens=9, stop_token_ids=[three]),  # after a prompt that ends in it
    ]
    assert ids_of(engine.infer(prompts, configs)) == [[[EOS, two]], [[two, three]]]


@pytest.mark.parametrize("setting", [{"min_p": 0.1}, {"temperature": 2.5}])
def test_setting_that_xllm_lacks_is_named(start, checkpoint, setting):
    with pytest.raises(UnsupportedError, match=f"xllm.*{next(iter(setting))}"):
        start(checkpoint)[0].infer([request()], sampled(**setting))


def test_sample_with_padding_is_drawn_again(start, tmp_path):
    real = len(models.smol_tokenizer())
    model = models.scripted([100, 101])
    model.resize_token_embeddings(real + 1, mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight[real] = 0.97 * model.lm_head.weight[101]
    assert 0.2 < oracle.logprobs(model, [100], [real]).exp() < 0.3
    engine, _ = start(models.save(model, tmp_path))
    responses = engine.infer([{"token_ids": [100]}], sampled(n=40, max_tokens=1))
    assert ids_of(responses) == [[[101]] * 40]
    oracle.assert_matches(model, responses)


def test_penalty_spares_id_0_whatever_else_is_asked(start, tmp_path):
    engine, _ = start(models.save(model := models.scripted([100, 0]), tmp_path))
    config = RequestConfig(temperature=0, max_tokens=1, n=2, logprobs=True, logprobs_mode="sampled")
    configs = [config, replace(config, repetition_penalty=1000)] * 2
    responses = engine.infer([{"token_ids": [100]}] * 4, configs)
    assert ids_of(responses) == [[[0], [0]]] * 4
    oracle.assert_matches(model, responses)
    assert_idle(engine)


def test_pixel_inputs_that_xllm_cannot_make_are_refused(start, tmp_path):
    processor = copy.deepcopy(vision.tiny_vlm("qwen2_vl")[1])
    processor.image_processor.do_normalize = False
    engine, _ = start(vision.save_vlm(tmp_path, "qwen2_vl"), tokenizer=processor)
    with pytest.raises(UnsupportedError, match="pixel inputs"):
        engine.infer([InferRequest("<image>", [vision.picture()])], RequestConfig(max_tokens=1))


def test_images_that_would_not_survive_are_refused(start, tmp_path):
    engine, master = start(vision.save_vlm(tmp_path, "qwen2_vl"), limit_image_per_prompt=1)
    image, config = vision.picture(), RequestConfig(max_tokens=1)
    for ids, images in (([70, 4, 80], []), ([70, 6, 80], [image]), ([70, 7], [])):  # 4 and 5 frame an image, 6
        with pytest.raises(UnsupportedError, match="round trip"):
            engine.infer([InferRequest(token_ids=ids, images=images)], config)
    with pytest.raises(UnsupportedError, match="limit_image_per_prompt"):
        engine.infer([InferRequest("<image><image>", [image] * 2)], config)
    master.images.size = {"shortest_edge": 28 * 28, "longest_edge": 28 * 28}
    with pytest.raises(UnsupportedError, match="sizes an image differently"):
        engine.infer([InferRequest("<image>", [image])], config)


@pytest.mark.usefixtures("here")
def test_swift_infer_needs_no_seed_and_merges_an_adapter(swift, checkpoint, tmp_path):  # noqa: F811
    import xllm_export

    policy = models.with_lora(models.tiny())
    policy.save_pretrained(adapter := tmp_path / "adapter")
    (rows := tmp_path / "rows.jsonl").write_text('{"query": "Hi"}\n')
    flags = f"infer --model {checkpoint} --adapters {adapter} --val_dataset {rows} --max_new_tokens 4"
    flags += " --infer_backend xllm --xllm_devices npu:2,npu:3 --xllm_enable_prefix_cache false --result_path"
    done = swift(*flags.split(), results := tmp_path / "results.jsonl")
    assert (done.status, "takes no seed" in done.err) == (0, True)
    options = xllm_export.masters.pop().options
    assert (options.devices, options.enable_prefix_cache) == ("npu:2,npu:3", False)

    tokenizer = models.smol_tokenizer()
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    answer = policy.generate(input_ids=torch.tensor([prompt]), max_new_tokens=4)[0, len(prompt) :]
    assert json.loads(results.read_text())["response"] == tokenizer.decode(answer)
    seeded = swift(*flags.split(), tmp_path / "seeded.jsonl", "--seed", "7")
    assert "does not support seed" in f"{seeded.status} {seeded.err}"

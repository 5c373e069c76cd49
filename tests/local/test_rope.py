"""Rotary embeddings that change with the length of the input: `longrope` once, and `dynamic` with every token."""

import copy

import pytest
import torch

from swiftlite import InferRequest, RequestConfig, UnsupportedError
from tests.support import models, oracle, rope, vision
from tests.support.engines import assert_idle, ids_of, request, rollout
from tests.support.rope import CONTEXT, LIMIT


def by_layer_type(sliding, full, **lengths):
    ropes = {"sliding_attention": {"rope_theta": 1e4} | sliding, "full_attention": {"rope_theta": 1e5} | full}
    return models.small("gemma3_text", layer_types=[*ropes], sliding_window=16, rope_parameters=ropes, **lengths)


def longrope_at(length):
    return {"rope_type": "longrope", "original_max_position_embeddings": length, "factor": 4.0, **rope.FACTORS}


LONGROPE = {
    "phi3": rope.longrope,  # its `generate` has a rule of its own for the crossing
    "llama": lambda: rope.longrope("llama"),
    "phimoe": lambda: rope.longrope("phimoe", short_mscale=1.0, long_mscale=1.3),
    "two crossings": lambda: by_layer_type(longrope_at(LIMIT + 3), longrope_at(LIMIT)),
}
DYNAMIC = {
    "llama": rope.dynamic,
    "one layer type": lambda: by_layer_type(
        {"rope_type": "default"}, {"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=LIMIT
    ),
}
# Answers of 6 tokens that end before the limit, end at it, cross it, start at it, and start past it.
LENGTHS = [LIMIT + 9, 5, LIMIT - 5, LIMIT - 4, LIMIT - 1, LIMIT, LIMIT + 1]


def one_pass(model, token_ids):
    return pytest.approx(oracle.logprobs(copy.deepcopy(model), token_ids[:1], token_ids[1:]).tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", LONGROPE)
def test_longrope_computes_its_keys_again_at_the_crossing(load, kind):
    engine = load(model := LONGROPE[kind](), max_model_len=CONTEXT)
    rope.assert_matches(model, engine.infer([request(length) for length in LENGTHS], rollout(n=2, max_tokens=6)))
    assert_idle(engine)


def test_longrope_keeps_its_cache_and_its_batch_on_either_side(load):
    model, shapes = rope.longrope("llama"), []
    model.model.embed_tokens.register_forward_hook(lambda layer, inputs, output: shapes.append(inputs[0].shape))
    engine = load(model, "transformers", max_model_len=CONTEXT)
    shapes.clear()  # of the trials at load
    engine.infer([request(LIMIT - 1)], rollout(n=2, max_tokens=5))
    assert shapes == [(2, LIMIT - 1), (2, 1), (2, LIMIT + 1), (2, 1), (2, 1)]


@pytest.mark.parametrize("make", [rope.longrope, rope.dynamic])
def test_default_context_ends_where_the_embedding_changes(start, make):
    engine = start(model := make())
    responses = engine.infer([request(20), request(29)], rollout(max_tokens=None))
    assert [response.usage.total_tokens for response in responses] == [LIMIT, LIMIT]
    oracle.assert_matches(model, responses)


@pytest.mark.parametrize("kind", ["phi3", "llama"])
@pytest.mark.parametrize("length", [LIMIT - 4, LIMIT - 2, LIMIT, LIMIT + 1])
def test_longrope_beams(load, kind, length):
    engine, prompt = load(model := LONGROPE[kind](), max_model_len=CONTEXT), request(length)
    responses = engine.infer([prompt], RequestConfig(num_beams=3, n=3, max_tokens=5, ignore_eos=True, logprobs=True))
    assert ids_of(responses) == [rope.search(model, prompt.token_ids, 5, width=3)]
    rope.assert_matches(model, responses)


def test_dynamic_draws_each_token_from_a_forward_pass(load):
    engine, prompts = load(model := rope.dynamic(), max_model_len=CONTEXT), [request(length) for length in LENGTHS]
    responses = engine.infer(prompts, RequestConfig(max_tokens=6, ignore_eos=True))
    assert ids_of(responses) == [rope.search(model, prompt.token_ids, 6) for prompt in prompts]


def test_dynamic_beams(load):
    engine = load(model := rope.dynamic(), max_model_len=CONTEXT)
    prompts = [request(length) for length in (LIMIT + 9, LIMIT, LIMIT - 2)]
    responses = engine.infer(prompts, RequestConfig(num_beams=3, n=3, max_tokens=6, ignore_eos=True))
    assert ids_of(responses) == [rope.search(model, prompt.token_ids, 6, width=3) for prompt in prompts]


@pytest.mark.parametrize(
    "config",
    [rollout(max_tokens=7), rollout(max_tokens=None), RequestConfig(max_tokens=7, num_beams=2, logprobs=True)],
    ids=["rollout", "no max_tokens", "beams"],
)
def test_dynamic_refuses_the_logprobs_of_an_answer_that_can_pass_the_limit(load, config):
    with pytest.raises(UnsupportedError, match=f"max_tokens within {LIMIT} tokens"):
        load(rope.dynamic(), max_model_len=CONTEXT).infer([request(LIMIT - 5)], config)


@pytest.mark.parametrize("kind", DYNAMIC)
def test_dynamic_gives_the_logprobs_of_one_forward_pass_after_a_longer_request(load, kind):
    engine = load(model := DYNAMIC[kind](), max_model_len=CONTEXT, share_weights=False)
    for length, max_tokens in [(90, 1), (50, 1), (LIMIT, 1), (90, 1), (LIMIT - 5, 6)]:
        rope.assert_matches(model, engine.infer([request(length)], rollout(n=2, max_tokens=max_tokens)))


@pytest.mark.parametrize("make", [rope.longrope, rope.dynamic])
def test_score_is_one_forward_pass_over_each_sequence(load, make):
    engine = load(model := make(), max_model_len=CONTEXT)
    sequences = [models.random_ids(length) for length in (90, 50, LIMIT + 2, LIMIT + 1, 10)]
    assert engine.score(sequences) == [one_pass(model, token_ids) for token_ids in sequences]


@pytest.mark.parametrize("share_weights", [True, False])
@pytest.mark.parametrize("context", [None, CONTEXT])
@pytest.mark.parametrize("make", [rope.longrope, *DYNAMIC.values()], ids=["longrope", *DYNAMIC])
def test_engine_and_trainer_each_keep_their_own_frequencies(load, make, context, share_weights):
    fresh, trainer = make(), make()
    with torch.no_grad():
        trainer(torch.tensor([models.random_ids(90)]))
    buffers = copy.deepcopy(dict(trainer.named_buffers()))
    engine = load(trainer, max_model_len=context, share_weights=share_weights)
    for length in (50, 110, 10) if context else (LIMIT - 1,):
        rope.assert_matches(fresh, engine.infer([request(length)], rollout(max_tokens=1)))
    torch.testing.assert_close(dict(trainer.named_buffers()), buffers, rtol=0, atol=0)


def test_model_rebuilt_from_its_config_forgets_the_trainers_longest_input(start, monkeypatch):
    oracle.logits(trainer := rope.dynamic(), models.random_ids(90), [0])
    monkeypatch.setattr("infer_engines.weights.trees.is_sharded", lambda module: module is trainer)
    engine = start(trainer, share_weights=False)
    oracle.assert_matches(rope.dynamic(), engine.infer([request(20)], rollout()))


def with_longrope(kind, limit):
    plain, processor = vision.tiny_vlm(kind)
    config = copy.deepcopy(plain.config)
    config.text_config.rope_parameters |= longrope_at(limit)
    model = type(plain)(config).eval()
    model.load_state_dict(plain.state_dict())
    return model, processor


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl"])  # the second has fewer positions than tokens
@pytest.mark.parametrize("num_beams", [1, 2])
def test_longrope_with_an_image(load, kind, num_beams):
    chat = vision.chat([vision.picture(), "What?"])
    inputs = vision.processed(vision.tiny_vlm(kind)[1], chat)
    model, processor = with_longrope(kind, inputs["input_ids"].shape[1] + 2)
    read = []
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: read.append(logits[:, -1]))
    engine = load(model, "transformers", tokenizer=processor, max_model_len=CONTEXT)
    [response] = engine.infer([InferRequest(chat)], RequestConfig(max_tokens=10, num_beams=num_beams, ignore_eos=True))
    answer, ours = response.choices[0].token_ids, torch.stack(read[-10:])  # [steps, beams, vocab]
    read.clear()
    model(**inputs, use_cache=False)
    for end in range(1, len(answer)):
        vision.logprobs(model, inputs, answer[:end])
    gaps = (ours - torch.stack(read)).abs().amax(-1)
    assert gaps.amin(-1).max() < oracle.TOLERANCE  # at each step, one of the beams is the answer so far


def test_score_with_an_image_does_not_read_the_last_token(load):
    chat = vision.chat([vision.picture(), "What?"])
    inputs = vision.processed(vision.tiny_vlm("llava")[1], chat)
    prompt_ids = inputs["input_ids"][0].tolist()
    model, processor = with_longrope("llava", len(prompt_ids))
    engine = load(model, tokenizer=processor, max_model_len=CONTEXT)
    scored = InferRequest(token_ids=[*prompt_ids, 100], images=[vision.picture()])
    expected = model(**inputs).logits[0, -1].log_softmax(-1)[100].item()
    assert engine.score([scored], start=len(prompt_ids)) == [pytest.approx([expected], abs=oracle.TOLERANCE)]

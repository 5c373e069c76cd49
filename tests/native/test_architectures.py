"""The native engine against the oracle, for each kind of model, precision and attention kernel."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from infer_engines.backends.native.attention import reference
from swiftlite import InferRequest, RequestConfig
from tests.support import models, oracle
from tests.support.engines import ids_of, request, rollout

MIXED_WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **MIXED_WINDOWS},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "mistral": {"sliding_window": 12},
    "gemma2": {
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 8,
        **MIXED_WINDOWS,
    },
    "gemma3_text": {"query_pre_attn_scalar": 20, **MIXED_WINDOWS},
    "phi3": {"sliding_window": 12, "partial_rotary_factor": 0.5},
    "cohere": {},  # its rotary embedding turns neighbours, and its norm is centred
    "glm4": {},
    "olmo2": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


def family():
    """Prompts that share prefixes at two depths, ending inside a block and on the edge of one, and a stranger."""
    stem, branch = models.random_ids(37), models.random_ids(27, seed=1)
    prompts = [stem + branch, stem + branch[:20] + [9], [*stem, 7, 8], stem[:32], [5]]
    return [InferRequest(token_ids=prompt) for prompt in prompts]


def load_native(load, model, **options):
    engine = load(model, **options)
    assert engine.stats().kv_blocks_total > 0, "the model fell back to generate"
    return engine


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize("path", ["shared, C kernels", "private, torch's kernel", "private, plain"])
def test_tiny_models(load, monkeypatch, model_type, path):
    if "plain" in path:  # what an NPU runs
        monkeypatch.setattr(reference, "has_fused_attention", lambda device: False)
    model = models.tiny(model_type, vocab_size=1024, **ARCHITECTURES[model_type])
    engine = load_native(load, model, share_weights="shared" in path, kernels="C" in path, max_batch_tokens=29)
    oracle.assert_matches(model, engine.infer(family(), rollout(n=2, max_tokens=20)))
    ids = models.random_ids(70)
    assert engine.score([ids])[0] == pytest.approx(oracle.logprobs(model, ids[:1], ids[1:]).tolist(), abs=1e-4)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("window", [None, 2100])
def test_prompt_of_several_attention_segments(load, window, kernels):
    model = models.tiny("mistral", vocab_size=1024, sliding_window=window)
    oracle.assert_matches(model, load_native(load, model, kernels=kernels).infer([request(2500)], rollout(n=2)))


def test_rotary_embedding_that_changes_with_length_is_kept_to_its_fixed_range(load):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
    model = models.tiny("phi3", hidden_size=128, original_max_position_embeddings=32, rope_parameters=rope)
    [response] = load_native(load, model).infer([request(20)], rollout(max_tokens=None))
    assert response.usage.total_tokens == 32
    oracle.assert_matches(model, [response])


def test_smollm2(load):
    engine = load_native(load, models.SMOL)
    requests = [
        "What is the capital of France?",
        InferRequest(prompt="one two three " * 100),
        InferRequest(prompt="Hi"),
    ]
    greedy = engine.infer(requests, RequestConfig(max_tokens=12, logprobs=True))
    assert "Paris" in greedy[0].choices[0].message.content
    assert ids_of(engine.infer(requests[:1], RequestConfig(max_tokens=12))) == ids_of(greedy[:1])

    model = AutoModelForCausalLM.from_pretrained(models.SMOL, dtype=torch.float32)
    oracle.assert_matches(model, greedy)
    oracle.assert_matches(model, engine.infer(requests[:1], rollout(n=3, temperature=0.8)), temperature=0.8)


def test_gpt2(load):
    [response] = load_native(load, models.GPT2).infer([InferRequest(prompt="Once upon a")], rollout(n=8, max_tokens=12))
    assert len({choice.message.content for choice in response.choices}) == 8
    oracle.assert_matches(AutoModelForCausalLM.from_pretrained(models.GPT2), [response])


@torch.no_grad()
def decoded_logprobs(model, prompt_ids, answer_ids):
    """From transformers' own KV cache, a token at a time."""
    rows, cache = [], None
    for chunk in [prompt_ids, *([token_id] for token_id in answer_ids[:-1])]:
        output = model(torch.tensor([chunk]), cache=cache, use_cache=True, logits_to_keep=1)
        rows.append(output.logits[0, -1].float())
        cache = output.past_key_values
    return oracle.pick(torch.stack(rows), answer_ids)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_moe"])
def test_16_bits_lose_no_more_than_in_transformers(load, tmp_path, model_type, dtype):
    folder = models.save(models.tiny(model_type, vocab_size=1024, **ARCHITECTURES[model_type]), tmp_path)
    half = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    exact = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).float()
    responses = load_native(load, folder, dtype=dtype).infer(family(), rollout(max_tokens=24))

    pairs = [(response.prompt_token_ids, response.choices[0].token_ids) for response in responses]
    their_gaps = torch.cat([decoded_logprobs(half, *pair) - oracle.logprobs(exact, *pair) for pair in pairs]).abs()
    assert 0 < oracle.gaps(exact, responses).mean() < 2 * their_gaps.mean()

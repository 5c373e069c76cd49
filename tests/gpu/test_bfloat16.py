"""Logprobs in bfloat16, on a model of Qwen3-0.6B's shape."""

import pytest
import torch

from tests.gpu.support import ONE_STEP, Oracle, cache_bytes, generate, qwen3, sized
from tests.gpu.target import FAST
from tests.support.engines import request, rollout

TOKENS = 32


@pytest.fixture(scope="module")
def model():
    return qwen3()


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)


@pytest.mark.parametrize("graphs", [True, False])
def test_prompts_of_mixed_lengths(load, model, oracle, graphs):
    options = {"max_model_len": 4096, "max_num_seqs": 16, "kv_cache_bytes": cache_bytes(model, 8192)}
    engine = load(model, **FAST | options | {"graphs": graphs})
    requests = [request(length, seed=length) for length in (5, 33, 300, sized(4000, 1100))]
    responses, replays = generate(engine, requests, rollout(n=3, max_tokens=TOKENS))
    assert (replays >= TOKENS - 1) if graphs else (replays == 0)
    oracle.assert_matches(f"logprobs with graphs={graphs}", responses)


def test_batch_of_256(load, model, oracle):
    options = {"max_model_len": 256, "max_batch_tokens": ONE_STEP, "kv_cache_bytes": cache_bytes(model, 32768)}
    engine = load(model, share_weights=False, **FAST | options)
    requests = [request(20 + 5 * seed, seed) for seed in range(32)]
    responses, replays = generate(engine, requests, rollout(n=8, max_tokens=TOKENS))
    assert replays == TOKENS - 1, "the 256 sequences were not decoded together, from a graph"
    oracle.assert_matches("logprobs in a batch of 256", responses)


def test_long_contexts(load):
    """On a GPU the prompts fill more than 2**31 numbers of each layer's cache, and the last lies past that mark."""
    prompts, length = sized((40, 32000), (3, 2100))
    model = qwen3(num_hidden_layers=2)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.fill_(4)  # or attention would be a mean, in which no one key matters
    options = {"max_model_len": length + 256, "kv_cache_bytes": cache_bytes(model, prompts * (length + 1024))}
    engine = load(model, max_batch_tokens=ONE_STEP, **FAST | options)
    requests = [request(length, seed) for seed in range(prompts)]
    responses, replays = generate(engine, requests, rollout(n=2, max_tokens=2 * TOKENS))
    assert replays >= 2 * TOKENS - 1
    Oracle(model).assert_matches(f"logprobs after {length} tokens", [responses[0], responses[-1]])

"""`deterministic=True` and speculation, bit for bit. On a CPU, Triton's interpreter runs the single kernels."""

from importlib.util import find_spec

import pytest
import torch

from infer_engines.backends.native.attention.kv_cache import LayerShape
from infer_engines.backends.native.startup.kernel_selection import MIXER_PACKAGES
from infer_engines.backends.native.window import FULL, Window
from tests.gpu.monitor import DEVICE, measured
from tests.gpu.support import Oracle, cache_bytes, generate, qwen3, sized
from tests.gpu.target import FAST
from tests.support import drafts, models, oracle
from tests.support.architectures import tiny_of
from tests.support.engines import request, rollout
from tests.support.shared_prefixes import MIXED, group, tree

kernels = pytest.importorskip("tests.support.invariant_kernels", reason="Triton is not installed")

TOKENS = sized(24, 6)
# Prompts end before, at and after a split of the keys. One row has a penalty, which changes how all are sampled.
REQUESTS = [request(length, seed=length) for length in sized((5, 500, 512, 1100), (5, 70))]
CONFIGS = [
    rollout(n=2, max_tokens=TOKENS, seed=seed, top_logprobs=2, repetition_penalty=1.3 if seed == 1 else 1.0)
    for seed in range(len(REQUESTS))
]
EXACT = FAST | {"deterministic": True, "max_model_len": 1200, "max_num_seqs": 64}
HYBRIDS = [] if any(map(find_spec, MIXER_PACKAGES)) else ["qwen3_5_text"]  # which are refused beside those

in_each_dtype = pytest.mark.parametrize("dtype", sized([torch.float32, torch.bfloat16], [torch.float16]), ids=str)


@pytest.fixture(scope="module")
def model():
    return qwen3(num_hidden_layers=sized(4, 2))


@pytest.fixture
def interpreter(monkeypatch):
    if DEVICE == "cpu":
        from triton.runtime import interpreter

        def patch_tensor(tensor, scope, own=interpreter._patch_lang_tensor):
            own(tensor, scope)  # Triton 3.6 reads a loop's bounds in a way that numpy has dropped
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        kernels.order_interpreted_dots(monkeypatch)


def bits_of(responses):
    return [(each.token_ids, each.token_logprobs, each.logprobs) for response in responses for each in response.choices]


def one_by_one(engine):
    return [engine.infer([each], config, use_tqdm=False)[0] for each, config in zip(REQUESTS, CONFIGS, strict=True)]


def in_a_crowd(engine):
    others = [request(7 + seed, seed) for seed in range(sized(50, 9))]
    configs = [rollout(max_tokens=1 + row % TOKENS) for row in range(len(others))]
    responses, replays = generate(engine, others + REQUESTS, configs + CONFIGS)
    assert replays
    return responses[len(others) :]


@in_each_dtype
def test_kernels(interpreter, dtype):
    for columns in sized((1000, 2048, 8192), (40,)):  # each has its own tile
        kernels.assert_linear(sized(1100, 20), sized(512, 40), columns, dtype, DEVICE)
    for rows in sized((1, 200), (1,)):
        kernels.assert_int8_linear(rows, sized(512, 40), sized(3000, 40), dtype, DEVICE)
    kernels.assert_matmul(dtype, DEVICE)
    kernels.assert_grouped_matmul(dtype, DEVICE)
    kernels.assert_sums_and_norms(sized(4096, 80), dtype, DEVICE)


@in_each_dtype
@pytest.mark.parametrize("window", sized([FULL, Window(sliding=600)], [FULL]))
def test_attention(interpreter, window, dtype):
    shape = LayerShape(*sized((16, 8, 128, 128), (2, 1, 16, 16)), dtype, has_sinks=True)
    spans = tree(*sized([*MIXED, range(1000, 1100), group(1100, 9000, n=2)], [520]))
    assert kernels.attention_differs(kernels.attend, shape, spans, window, DEVICE) == []


def test_bits_in_any_batch_and_scored(load, model):
    options = EXACT | {"kv_cache_bytes": cache_bytes(model, 8192)}
    engine = load(model, **options)
    responses = in_a_crowd(engine)
    Oracle(model).assert_matches("logprobs with deterministic=True", responses)
    assert bits_of(one_by_one(engine)) == bits_of(responses)
    chunked = load(model, **options | {"graphs": False, "overlap": False, "max_num_seqs": 3, "max_batch_tokens": 37})
    assert bits_of(chunked.infer(REQUESTS, CONFIGS, use_tqdm=False)) == bits_of(responses)
    for response in responses:
        prompt, choice = response.prompt_token_ids, response.choices[0]
        assert engine.score([prompt + choice.token_ids], start=len(prompt)) == [choice.token_logprobs]


@pytest.mark.parametrize("model_type", sized(["qwen3_moe", "gpt_oss", *HYBRIDS], ["qwen3_moe"]))
def test_other_architectures_in_float32(load, model_type):
    model = tiny_of(model_type, max_position_embeddings=2048)
    engine = load(model, share_weights=False, kv_cache_bytes=2**28, **EXACT | {"max_num_seqs": 8})
    oracle.assert_matches(model, responses := in_a_crowd(engine))
    engine.flush_cache()
    assert bits_of(one_by_one(engine)) == bits_of(responses)


def test_speculation_on_and_off(load, model, monkeypatch):
    drafts.force(monkeypatch, [7, 2, 0])
    options = EXACT | {"kv_cache_bytes": cache_bytes(model, 8192)}
    expected = bits_of(one_by_one(load(model, **options)))
    engine = load(model, draft_model="self", **options)
    assert bits_of(one_by_one(engine)) == expected
    measured('draft_model="self" in bfloat16', acceptance_rate=(rate := engine.stats().acceptance_rate))
    assert rate > 0.5, "the 8-bit copy is unlike the model"
    drafts.spoil(monkeypatch, drafts.WRONG["mixed"])
    assert bits_of(in_a_crowd(engine)) == expected
    assert engine.stats().acceptance_rate < rate


def test_smaller_draft_with_the_default_kernels(load, monkeypatch):
    drafts.force(monkeypatch)
    options = FAST | {"share_weights": False, "kv_cache_bytes": 2**26, "max_num_seqs": 16}
    engine = load(model := models.small(), draft_model=models.small(num_hidden_layers=1), **options)
    oracle.assert_matches(model, engine.infer([request(40)], rollout(n=2, max_tokens=TOKENS), use_tqdm=False))
    assert engine.stats().draft_tokens

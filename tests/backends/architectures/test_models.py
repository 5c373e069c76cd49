"""Today's architectures run natively, and give the oracle's logprobs before and after an update."""

import pytest
import torch

from tests.backends.architectures.checks import GENERATE, PAGED, RECURRENT, UNPAGED, run
from tests.support import models, oracle
from tests.support.architectures import tiny_of

_TYPES = {
    PAGED: "llama qwen3 qwen3_moe gemma3_text gemma3n_text gemma4_text deepseek_v3 glm4 glm4_moe glm4_moe_lite olmo3 "
    "smollm3 ministral3 minimax_m2 phi3 seed_oss ernie4_5_moe exaone4 gpt_oss",
    RECURRENT: "qwen3_5 qwen3_5_moe qwen3_next kimi_linear lfm2 lfm2_moe lfm3 nemotron_h granitemoehybrid falcon_h1 "
    "olmo_hybrid bamba",
    UNPAGED: "qwen4 qwen4_moe deepseek_v32 glm_moe_dsa deepseek_v4 llama4_text",
}
_COMPRESSED = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}
_VARIANTS = {
    "temperature tuning": ("llama4_text", UNPAGED, {"floor_scale": 8, "attn_scale": 1.0}),
    "no temperature tuning": ("llama4_text", PAGED, {"attn_temperature_tuning": False}),
    "shared indexers": ("glm_moe_dsa", UNPAGED, {"indexer_types": ["full", "shared"] * 2}),
    "sliding layers first": (
        "deepseek_v4",
        UNPAGED,
        {"layer_types": ["sliding_attention"] * 2 + [*_COMPRESSED], "compress_rates": _COMPRESSED},
    ),
}
CASES = {name: (name, way, {}) for way, names in _TYPES.items() for name in names.split()} | _VARIANTS


@pytest.mark.parametrize("case", CASES)
def test_runs_natively(case):
    model_type, expected, changes = CASES[case]
    way, reasons, gap = run(tiny_of(model_type, **changes))
    assert (way, reasons) == (expected, [])
    assert gap < oracle.TOLERANCE


@pytest.mark.parametrize("case", ["gemma3_text", "qwen3_5", "nemotron_h", "qwen4", *_VARIANTS])
def test_transformers_backend_keeps_its_cache(case):
    model_type, _, changes = CASES[case]
    way, reasons, gap = run(tiny_of(model_type, **changes), "transformers")
    assert (way, reasons) == (GENERATE, [])
    assert gap < oracle.TOLERANCE


def test_jamba_falls_back_because_its_scan_ignores_the_cached_state():
    model, (prompt, chunk) = tiny_of("jamba"), torch.tensor([models.random_ids(20)]).split(10, 1)
    with torch.no_grad():
        chunked = model(chunk, cache=model(prompt, use_cache=True).cache).logits
        assert (chunked - model(torch.cat([prompt, chunk], 1)).logits[:, 10:]).abs().max() > 100 * oracle.TOLERANCE
    way, reasons, gap = run(model)
    assert (way, reasons) == (GENERATE, ["gives other logits with paged attention than with its own"])
    assert gap < oracle.TOLERANCE

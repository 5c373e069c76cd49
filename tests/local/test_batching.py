"""The transformers backend gives a request in a batch of mixed lengths the logprobs that it has alone."""

import contextlib

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, LlamaForCausalLM, LongT5Config, T5Config

from infer_engines.backends.transformers.batching import Batching
from swiftlite import EngineError, RequestConfig
from tests.support import models, oracle, rope
from tests.support.architectures import tiny_of
from tests.support.engines import ids_of, request, rollout

# Two are alike. The longer ones are past every window, chunk and threshold below.
REQUESTS = [request(5), request(41, seed=1), request(70, seed=2), request(41, seed=3)]
PADDED, APART = 4, 2  # rows in the largest batch
LLAMA4 = {"floor_scale": 32, "attn_scale": 1.0}
UNCHUNKED = {"attention_chunk_size": None, "layer_types": ["full_attention"] * 4}
COMPRESSED = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}}

ARCHITECTURES = {
    "llama": (lambda: tiny_of("llama"), PADDED),
    "window and sinks": (lambda: tiny_of("gpt_oss"), PADDED),
    "delta net": (lambda: tiny_of("qwen3_next"), PADDED),
    "convolution": (lambda: tiny_of("lfm2"), PADDED),
    "mamba-2": (lambda: tiny_of("falcon_h1"), PADDED),
    "chunks and floor_scale": (lambda: tiny_of("llama4_text", **LLAMA4), APART),
    "floor_scale alone": (lambda: tiny_of("llama4_text", **LLAMA4, **UNCHUNKED), APART),
    "indexer": (lambda: tiny_of("deepseek_v32"), APART),
    "compressor": (lambda: tiny_of("deepseek_v4", **COMPRESSED), APART),
    "a state that padding enters": (lambda: tiny_of("recurrent_gemma", lru_width=64), APART),
    "a state that mixes rows": (lambda: tiny_of("rwkv", attention_hidden_size=64), 1),
    "no position ids": (lambda: tiny_of("bart", d_model=64, decoder_layers=2, decoder_ffn_dim=96), APART),
}


class WithoutMask(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **inputs):
        return super().forward(input_ids, position_ids=position_ids, **inputs)


def run(load, model):
    """The responses, and the rows of the largest batch. The engine must share the model."""
    shapes = []
    first = model.get_encoder() if model.config.is_encoder_decoder else model
    first.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: shapes.append(output.shape[:2]))
    responses = load(model, "transformers").infer(REQUESTS, rollout(max_tokens=4))
    return responses, max(rows for rows, width in shapes if width > 40)  # the engine's own trials are shorter


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_mixed_lengths(load, kind):
    make, expected_rows = ARCHITECTURES[kind]
    responses, rows = run(load, model := make())
    oracle.assert_matches(model, responses)
    assert rows == expected_rows


def test_table_of_positions_that_changes_after_the_trial(load):
    engine = load(model := tiny_of("roformer"), "transformers", share_weights=False)
    engine.infer(REQUESTS, rollout(max_tokens=1))
    model.roformer.encoder.embed_positions.weight.normal_()
    engine.update_weights(model)
    oracle.assert_matches(model, engine.infer(REQUESTS, rollout(max_tokens=2)))


@pytest.mark.parametrize(
    ("model_type", "is_cached"), [("llama4_text", True), ("lfm2", True), ("minimax", False), ("rwkv", False)]
)
def test_beams_and_scores_of_mixed_lengths(load, model_type, is_cached):
    """MiniMax's cache does not reorder its linear attention's state, and RWKV's refuses to."""
    model, widths = tiny_of(model_type, **LLAMA4, attention_hidden_size=64), []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: widths.append(output.shape[:2]))
    engine, prompts = load(model, "transformers"), [each.token_ids for each in REQUESTS[:2]]
    beams = RequestConfig(num_beams=3, n=3, max_tokens=4, ignore_eos=True, logprobs=True)
    responses = engine.infer(REQUESTS[:2], beams)
    assert ((3, 1) in widths) == is_cached
    assert ids_of(responses) == [rope.search(model, ids, 4, width=3) for ids in prompts]
    oracle.assert_matches(model, responses)
    for ids, scored in zip(prompts, engine.score(prompts), strict=True):
        assert scored == pytest.approx(oracle.logprobs(model, ids[:1], ids[1:]).tolist(), abs=oracle.TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_model_that_ignores_its_mask_is_not_padded(load, dtype):
    model = models.small().to(dtype)
    assert run(load, model)[1] == PADDED
    model.__class__ = WithoutMask
    assert run(load, model)[1] == APART


def test_trial_that_runs_out_of_memory_is_repeated(load, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    model, rows = models.small(), []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: rows.append(len(output)))
    engine = load(model, "transformers")
    with monkeypatch.context() as patch:
        patch.setattr(Batching, "_logits", out_of_memory)
        with contextlib.suppress(EngineError):
            engine.infer(REQUESTS, rollout(max_tokens=2))
    oracle.assert_matches(model, engine.infer(REQUESTS, rollout(max_tokens=2)))
    assert max(rows) == PADDED


def test_bias_that_training_will_change_counts_now(load):
    """LFM2 zeroes its padding before the projection, so a bias there is what the convolution reads."""
    model = tiny_of("lfm2", conv_bias=True)
    engine = load(model, "transformers", share_weights=False)
    oracle.assert_matches(model, engine.infer(REQUESTS, rollout(max_tokens=2)))
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_()
    engine.update_weights(model)
    oracle.assert_matches(model, engine.infer([request(2), *REQUESTS], rollout(max_tokens=2)))


@pytest.mark.parametrize(("kind", "expected_rows"), [(T5Config, PADDED), (LongT5Config, APART)])
def test_encoder_that_works_in_blocks_is_not_padded(load, kind, expected_rows):
    torch.manual_seed(0)
    config = kind(vocab_size=1024, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, decoder_start_token_id=0)
    responses, rows = run(load, model := AutoModelForSeq2SeqLM.from_config(config).eval())
    oracle.assert_matches(model, responses)
    assert rows == expected_rows

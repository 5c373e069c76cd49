"""Options reach xLLM or are refused, and what it loads is the model that was asked for."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from infer_engines.registry import describe_backend
from swiftlite import (
    BackendUnavailableError,
    Capability,
    InvalidRequestError,
    UnsupportedError,
    WeightSyncError,
    load_engine,
)
from swiftlite.cli import infer
from tests.support import models, oracle, vision
from tests.support.engines import request, rollout


def test_engine_options_are_passed_through(start, checkpoint):
    same = {"dp_size": 2, "ep_size": 4, "enable_prefix_cache": False, "max_tokens_per_chunk_for_prefill": 64}
    draft = {"draft_model": checkpoint, "num_speculative_tokens": 2}
    engine, master = start(checkpoint, devices=[4, 5, 6, 7], max_num_seqs=3, **same, **draft)
    assert {name: getattr(master.options, name) for name in same} == same
    assert master.options.devices == master.options.draft_devices == "npu:4,npu:5,npu:6,npu:7"
    assert Path(master.options.draft_model_path, "model.safetensors").samefile(f"{checkpoint}/model.safetensors")
    assert (master.options.max_seqs_per_batch, engine.max_model_len) == (3, models.CONTEXT - 2)
    with pytest.raises(UnsupportedError, match="speculative"):
        engine.sleep()
    assert start(checkpoint, device="npu:3")[1].options.devices == "npu:3"


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"device": "cpu"}, UnsupportedError, "Ascend.*cpu"),
        ({"devices": "cuda:0"}, InvalidRequestError, "devices"),
        ({"devices": [1, 1]}, InvalidRequestError, "devices"),
        ({"devices": [1, 2], "device": "npu:2"}, InvalidRequestError, "not the first"),
        ({"dp_size": 2}, InvalidRequestError, "dp_size=2 does not divide"),
        ({"block_size": 0}, InvalidRequestError, "block_size"),
        ({"enable_prefix_cache": "no"}, InvalidRequestError, "enable_prefix_cache"),
        ({"draft_model": "."}, InvalidRequestError, "num_speculative_tokens"),
        ({"draft_model": "./nowhere", "num_speculative_tokens": 1}, InvalidRequestError, "draft_model"),
        ({"nnodes": 2}, UnsupportedError, "xllm.*nnodes"),
        ({"num_speculative_tokens": 1}, InvalidRequestError, "no effect without draft_model"),
        ({"draft_model": "self", "num_speculative_tokens": 1}, UnsupportedError, 'xllm.*draft_model="self"'),
        ({"deterministic": True}, UnsupportedError, "xllm.*deterministic"),
        (
            {"draft_model": ".", "num_speculative_tokens": 1, "enable_sleep_mode": True},
            UnsupportedError,
            "enable_sleep_mode",
        ),
    ],
)
def test_bad_option_is_named(start, checkpoint, options, kind, cause):
    with pytest.raises(kind, match=cause):
        start(checkpoint, **options)


def test_model_that_xllm_lacks(start, tmp_path):
    with pytest.raises(UnsupportedError, match=r"xllm.*'olmo2'"):
        start(models.save(models.tiny("olmo2"), tmp_path))


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **LLAMA3}}, "rope_type='llama3'"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}}, "rope_type='yarn'"),
        ("llama", {"tie_word_embeddings": True}, "tie_word_embeddings=True"),
        ("llama", {"head_dim": 64}, "head_dim=64"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
    ],
)
def test_model_that_xllm_would_compute_differently_is_refused(start, model_type, settings, cause):
    with pytest.raises(UnsupportedError, match=f"xllm backend cannot run {cause}"):
        start(models.tiny(model_type, **settings), tokenizer=models.smol_tokenizer())


def test_context_ends_with_a_sliding_window(start, tmp_path, caplog):
    model = models.tiny("qwen3", use_sliding_window=True, sliding_window=64, max_window_layers=1)
    engine, _ = start(folder := models.save(model, tmp_path))
    assert engine.max_model_len == 64
    assert "sliding window" in caplog.text
    oracle.assert_matches(model, engine.infer([request(60)], rollout(seed=None, max_tokens=4)))
    with pytest.raises(UnsupportedError, match=r"max_model_len above 64.*sliding window"):
        start(folder, max_model_len=65)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
    ],
)
def test_live_module_and_a_partial_update(start, model_type, settings):
    model = models.tiny(model_type, **settings)
    engine, _ = start(model, tokenizer=models.smol_tokenizer())
    oracle.assert_matches(model, engine.infer([request(50)], rollout(seed=None)))
    name, tensor = [(name, tensor) for name, tensor in model.state_dict().items() if "down_proj" in name][-1]
    engine.update_weights({name: tensor.neg_()}, partial=True)
    oracle.assert_matches(model, engine.infer([request(50)], rollout(seed=None)))


def test_dtype_is_the_checkpoints_unless_given(start, tmp_path):
    model = models.tiny().to(torch.bfloat16)
    folder = models.save(model, tmp_path)
    assert start(folder)[1].model.dtype == torch.bfloat16
    engine, _ = start(folder, dtype="float32")
    widened = type(model).from_pretrained(folder, dtype=torch.float32)
    oracle.assert_matches(widened, engine.infer([request()], rollout(seed=None)))


def test_merge_that_rounds_an_adapter_away_must_be_asked_for(here, tmp_path):
    base = models.save(models.tiny().bfloat16(), tmp_path / "base")
    policy = models.with_lora(AutoModelForCausalLM.from_pretrained(base), lora_alpha=1e-3)
    policy.save_pretrained(tmp_path / "adapter")
    (tmp_path / "rows.txt").write_text("Hello\n")
    command = ["--adapters", tmp_path / "adapter", "--infer_backend", "xllm", "--xllm_block_size", 16]
    command += ["--torch_dtype", "bfloat16", "--max_new_tokens", 2, "--val_dataset", tmp_path / "rows.txt"]
    command += ["--result_path", tmp_path / "out.jsonl"]
    with pytest.raises(WeightSyncError, match=r"would round away \d+% .*--merge_lora true"):
        infer.run([*map(str, command)])
    assert infer.run([*map(str, command), "--merge_lora", "true"]) == 0


def test_vision_model_takes_no_live_module(start):
    model, processor = vision.tiny_vlm("qwen2_vl")
    with pytest.raises(UnsupportedError, match=r"live module.*vision-language"):
        start(model, tokenizer=processor)


@pytest.mark.usefixtures("here")
def test_older_releases(start, checkpoint, monkeypatch):

    import xllm

    def without(name):
        signature = inspect.signature(xllm.LLM)
        kept = [each for each in signature.parameters.values() if each.name != name]
        monkeypatch.setattr(xllm.LLM, "__signature__", signature.replace(parameters=kept), raising=False)

    without("enable_sleep_mode")
    engine, _ = start(checkpoint)
    assert not {Capability.WEIGHT_UPDATE, Capability.SLEEP} & engine.capabilities
    engine.infer([request()], rollout(seed=None))
    with pytest.raises(UnsupportedError, match=r"flush_cache.*no update_weights.*enable_prefix_cache=False"):
        engine.flush_cache()
    without("enable_prefix_cache")
    with pytest.raises(BackendUnavailableError, match=r"older than 0\.10"):
        start(checkpoint)


def test_absent_or_unrelated_package(checkpoint, tmp_path, monkeypatch):
    assert "text and images" in describe_backend("xllm")
    monkeypatch.delitem(sys.modules, "xllm", raising=False)
    monkeypatch.setattr(sys, "path", [place for place in sys.path if not Path(place, "xllm", "pybind").exists()])
    with pytest.raises(BackendUnavailableError, match=r"not installed.*not on PyPI"):
        load_engine(checkpoint, "xllm")
    (tmp_path / "xllm").mkdir()
    (tmp_path / "xllm" / "__init__.py").write_text("raise SystemExit")
    sys.path.append(str(tmp_path))
    with pytest.raises(BackendUnavailableError, match=r"unrelated.*pip uninstall xllm"):
        load_engine(checkpoint, "xllm")

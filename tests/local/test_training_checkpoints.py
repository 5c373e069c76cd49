"""Checkpoints and modules as training leaves them: with its settings on, with a scaled RoPE, or with another head."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.neftune import activate_neftune

from infer_engines.backends.external.checkpoint import open_checkpoint
from infer_engines.models.info import describe
from infer_engines.models.spec import ModelRequest
from swiftlite import RequestConfig, UnsupportedError
from tests.support import models, oracle, rope, vision
from tests.support.engines import ids_of, probe, request, rollout

LEFT_ON = {
    **dict.fromkeys(("output_router_logits", "output_hidden_states", "output_attentions"), True),
    **dict.fromkeys(("return_dict", "use_cache"), False),
}
NOISY = {"attention_dropout": 0.5, "router_jitter_noise": 0.5, "num_local_experts": 4}
GENERATION = {"cache_implementation": "offloaded", "use_cache": False, "return_dict_in_generate": True}


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def leave_on(config):
    config._attn_implementation = "eager"  # transformers takes `output_attentions` with no other
    for name, value in LEFT_ON.items():
        setattr(config, name, value)


def open_elsewhere(model):
    """As vLLM, SGLang, LMDeploy and xLLM do before their library starts."""
    return open_checkpoint(ModelRequest(model, models.smol_tokenizer(), "float32", "cpu", None, None, False), "vllm")


def assert_runs_as(engine, model, caplog):
    oracle.assert_matches(model, engine.infer([request(5), request(40)], rollout(n=2)))
    ids = request(12).token_ids
    assert engine.score([ids])[0] == pytest.approx(oracle.logprobs(model, ids[:1], ids[1:]).tolist(), abs=1e-4)
    assert "model.generate" not in caplog.text
    beams = engine.infer([request(12)], RequestConfig(num_beams=2, n=2, max_tokens=3, ignore_eos=True))
    assert ids_of(beams) == [rope.search(model, ids, 3, width=2)]


def test_training_settings_in_a_folder(start, tmp_path, caplog):
    folder = models.save(model := models.small("mixtral", **NOISY), tmp_path)
    edit_json(tmp_path / "config.json", **LEFT_ON, gradient_checkpointing=True)
    edit_json(tmp_path / "generation_config.json", **GENERATION, output_hidden_states=True)
    assert_runs_as(start(folder), model, caplog)


@pytest.mark.parametrize("share_weights", [True, False])
def test_training_settings_on_a_module_stay_the_trainers(start, share_weights, caplog):
    trainer = models.small("mixtral", **NOISY).train()
    leave_on(trainer.config)
    vars(trainer.generation_config).update(GENERATION)
    trainer.gradient_checkpointing_enable()
    trainer.enable_input_require_grads()
    activate_neftune(trainer, 50.0)
    before = trainer.config.to_dict(), trainer.generation_config.to_dict()

    engine = start(trainer, share_weights=share_weights)
    engine.update_weights(trainer)
    assert_runs_as(engine, models.small("mixtral", **NOISY), caplog)
    assert (trainer.config.to_dict(), trainer.generation_config.to_dict()) == before
    assert trainer.training
    assert trainer.is_gradient_checkpointing


def test_training_settings_in_the_parts_of_a_multimodal_config(start):
    model, processor = vision.tiny_vlm("llava")
    trainer, _ = vision.tiny_vlm("llava")
    for config in (trainer.config, trainer.config.text_config, trainer.config.vision_config):
        leave_on(config)
    chats = [vision.chat([vision.picture(), "What is it?"])]
    responses = start(trainer, tokenizer=processor).infer([{"messages": chats[0]}], rollout())
    vision.assert_matches(model, processor, chats, responses)


def test_another_library_gets_a_config_that_asks_for_no_further_outputs():
    leave_on((trainer := models.small("mixtral", **NOISY)).config)
    with open_elsewhere(trainer) as checkpoint:
        saved = transformers.AutoConfig.from_pretrained(checkpoint.place)
    assert [name for name, value in LEFT_ON.items() if getattr(saved, name) == value] == ["use_cache"]


def yarn(factor=4.0, original=64):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


def gemma(sliding, full):
    ropes = {"sliding_attention": {"rope_theta": 1e4} | sliding, "full_attention": {"rope_theta": 1e5} | full}
    return {"model_type": "gemma3_text", "layer_types": [*ropes], "rope_parameters": ropes}


PLAIN, LINEAR = {"rope_type": "default"}, {"rope_type": "linear", "factor": 4.0}
LLAMA3 = yarn(32.0, 16) | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONTEXTS = {  # of a config that states 64
    "yarn": ({"rope_scaling": yarn()}, 256),
    "yarn without its original context": ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, 128),
    "yarn from a shorter context, as in Qwen3": ({"rope_scaling": yarn(original=48)}, 192),
    "yarn that is included": ({"rope_scaling": yarn(original=16)}, 64),
    "yarn that ends sooner": ({"rope_scaling": yarn(2.0, 16)}, 64),
    "linear": ({"rope_scaling": LINEAR}, 256),
    "llama3, whose factor says nothing of the context": ({"rope_scaling": LLAMA3}, 64),
    "dynamic": ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, 64),
    "longrope": ({"rope_scaling": yarn(4.0, 32) | {"rope_type": "longrope", **rope.FACTORS}}, 32),
    "yarn on the full layers": (gemma(PLAIN, yarn()), 256),
    "yarn on the windows alone": (gemma(yarn(), PLAIN), 64),
    "linear, which Gemma 3 includes": (gemma(PLAIN, LINEAR), 64),
}


@pytest.mark.parametrize("case", CONTEXTS)
def test_default_context_follows_the_scaling(case):
    settings, expected = CONTEXTS[case]
    model = models.small(max_position_embeddings=64, **json.loads(json.dumps(settings)))
    assert describe("model", model, models.smol_tokenizer(), None).max_model_len == expected


def test_yarn_added_to_a_folder_serves_a_prompt_past_the_old_context(start, tmp_path):
    folder = models.save(models.small("qwen2", max_position_embeddings=64), tmp_path)
    edit_json(tmp_path / "config.json", rope_scaling=yarn())
    responses = start(folder).infer([request(10), request(250)], rollout(max_tokens=None, ignore_eos=True))
    assert [response.usage.total_tokens for response in responses] == [256, 256]
    oracle.assert_matches(transformers.AutoModelForCausalLM.from_pretrained(folder), responses)


def tied():
    return models.small(tie_word_embeddings=True)


def save_as(task, **options):
    def save(folder):
        getattr(transformers, f"AutoModelFor{task}").from_config(tied().config).save_pretrained(folder, **options)
        models.smol_tokenizer().save_pretrained(folder)

    return save


def save_with(tensor):
    def save(folder):
        weights = Path(models.save(tied(), folder), "model.safetensors")
        save_file({name: t.clone() for name, t in load_file(weights).items()} | {tensor: torch.ones(1, 64)}, weights)

    return save


def save_unnamed_shards(folder):
    save_as("SequenceClassification", max_shard_size="100KB")(folder)
    edit_json(folder / "config.json", architectures=None)


def save_pickled(folder):
    Path(models.save(model := tied(), folder), "model.safetensors").unlink()
    torch.save(model.state_dict() | {"value_head.weight": torch.ones(1, 64)}, folder / "pytorch_model.bin")


def save_head_apart(folder):
    models.save(tied(), folder)
    save_file({"v_head.summary.weight": torch.ones(1, 64)}, folder / "value_head.safetensors")


def save_adapter(folder):
    base = models.save(tied(), folder / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(folder)


HEADS = {
    "is a LlamaForSequenceClassification": save_as("SequenceClassification"),
    "is a LlamaForTokenClassification": save_as("TokenClassification"),
    "v_head.summary.weight": save_with("v_head.summary.weight"),
    "score.weight": save_unnamed_shards,
    "value_head.weight": save_pickled,
    "value_head.safetensors": save_head_apart,
    "SEQ_CLS": save_adapter,
}


@pytest.mark.parametrize("named", HEADS)
def test_another_head_is_refused_by_name(load, tmp_path, named):
    HEADS[named](tmp_path)
    for backend in ("native", "transformers"):
        with pytest.raises(UnsupportedError, match=named):
            load(str(tmp_path), backend)
    with pytest.raises(UnsupportedError, match=named), open_elsewhere(str(tmp_path)):
        pass


def test_refused_folder_runs_as_the_module_that_the_error_suggests(load, tmp_path):
    save_as("SequenceClassification")(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    oracle.assert_matches(model, probe(load(model)))


def test_unused_tensor_is_no_head(load, tmp_path):
    save_with("mtp.layers.0.score.weight")(tmp_path)
    oracle.assert_matches(tied(), probe(load(str(tmp_path))))

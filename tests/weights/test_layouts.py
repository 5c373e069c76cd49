"""Runtime names and checkpoint names give the same engine. transformers' own saved files supply the latter."""

import json
import random
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers import AutoModelForCausalLM, LlavaConfig, LlavaForConditionalGeneration

from swiftlite import WeightSyncError, check_parity, gather_weights
from tests.support import models, oracle
from tests.support.engines import probe

EXPERT = "model.layers.1.mlp.experts.10.up_proj.weight"


def llava(seed):
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **vision},
        text_config=models.small().config,
        image_token_index=1023,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return LlavaForConditionalGeneration(config).eval()


MAKERS = {
    "qwen3_moe": lambda seed: models.small("qwen3_moe", seed),
    "mixtral": lambda seed: models.small("mixtral", seed, num_local_experts=3),
    "llava": llava,
    "tied": lambda seed: models.small(seed=seed, tie_word_embeddings=True),
}


def saved_tensors(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("kind", MAKERS)
def test_either_layout_in_any_order(load, tmp_path, kind):
    trained = MAKERS[kind](1)
    saved = saved_tensors(trained, tmp_path)
    assert saved.keys() != trained.state_dict().keys()
    shuffled = iter(random.Random(0).sample(list(saved.items()), len(saved)))
    for source in (trained.state_dict(), saved, shuffled, tmp_path):
        engine = load(MAKERS[kind](0), share_weights=False)
        report = engine.update_weights(source)
        assert (report.tensors, report.missing, report.skipped) == (len([*trained.parameters()]), (), ())
        assert check_parity(engine, trained).weights_match
        oracle.assert_matches(trained, probe(engine))


def test_experts_and_an_untied_head_from_one_reused_buffer(load, tmp_path):
    trained, buffer = MAKERS["qwen3_moe"](1), torch.empty(1024 * 64)
    saved = saved_tensors(trained, tmp_path)
    engine = load(models.small("qwen3_moe", tie_word_embeddings=True), share_weights=False)
    engine.update_weights((name, buffer[: t.numel()].view_as(t).copy_(t)) for name, t in saved.items())
    oracle.assert_matches(trained, probe(engine))


@pytest.mark.parametrize(
    ("cause", "damage"),
    [
        (f"missing.*{EXPERT[6:]}", lambda saved: saved.pop(EXPERT)),
        ("unknown.*experts.12", lambda saved: saved.update({EXPERT.replace("10", "12"): saved.pop(EXPERT)})),
        ("do not fit.*layers.1.mlp.experts.gate_up_proj", lambda saved: saved.update({EXPERT: saved[EXPERT].T})),
        ("NaN.*layers.1.mlp.experts.gate_up_proj", lambda saved: saved.update({EXPERT: saved[EXPERT] * torch.nan})),
    ],
    ids=["missing", "misnumbered", "transposed", "NaN"],
)
def test_faulty_expert_is_named(load, tmp_path, cause, damage):
    old = MAKERS["qwen3_moe"](0)
    engine, saved = load(old, share_weights=False), saved_tensors(MAKERS["qwen3_moe"](1), tmp_path)
    damage(saved)
    with pytest.raises(WeightSyncError, match=cause):
        engine.update_weights(saved, partial=True)
    oracle.assert_matches(old, probe(engine))


def test_text_model_is_not_taken_for_a_vision_language_one(load):
    with pytest.raises(WeightSyncError, match=r"(?s)unknown.*model.embed_tokens.*missing.*vision_tower"):
        load(llava(0), share_weights=False).update_weights(models.small())


def test_old_checkpoint_with_no_prefix_and_stored_masks(load, tmp_path):
    trained = models.small("gpt2", seed=1)
    torch.save(trained.transformer.state_dict() | {"h.0.attn.bias": torch.ones(4, 4)}, tmp_path / "pytorch_model.bin")
    engine = load(models.small("gpt2", tie_word_embeddings=True), share_weights=False)
    assert engine.update_weights(str(tmp_path)).skipped == ("h.0.attn.bias",)
    trained.lm_head.weight = trained.transformer.wte.weight
    oracle.assert_matches(trained, probe(engine))


def last_shard(folder):
    return folder / max(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())


@pytest.mark.parametrize(
    ("cause", "damage"),
    [
        ("lacks model-", lambda folder: last_shard(folder).unlink()),
        ("cannot read", lambda folder: last_shard(folder).write_bytes(last_shard(folder).read_bytes()[:-9])),
        ("cannot read", lambda folder: (folder / "model.safetensors.index.json").write_text("{")),
        ("save_pretrained", lambda folder: (folder / "model.safetensors.index.json").unlink()),
        ("no checkpoint folder", lambda folder: folder.rename(folder.with_name("moved"))),
    ],
    ids=["lost shard", "torn shard", "torn index", "no index", "no folder"],
)
def test_damaged_checkpoint_changes_nothing(load, tmp_path, cause, damage):
    old, folder = models.small(), tmp_path / "checkpoint"
    models.small(seed=1).save_pretrained(folder, max_shard_size="300KB")
    damage(folder)
    engine = load(old, share_weights=False)
    with pytest.raises(WeightSyncError, match=cause):
        engine.update_weights(folder)
    oracle.assert_matches(old, probe(engine))


def test_checkpoint_may_be_overwritten_once_it_is_read(load, tmp_path):
    models.small(seed=1).save_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).double().float()
    engine = load(models.small(), share_weights=False)
    engine.update_weights(tmp_path)
    file = tmp_path / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    oracle.assert_matches(expected, probe(engine))


def test_compiled_and_checkpointed_policy(load):
    policy = models.with_lora(models.small(seed=1))
    apply_activation_checkpointing(policy, check_fn=lambda module: type(module).__name__ == "LlamaDecoderLayer")
    compiled = torch.compile(policy, backend="eager")
    assert dict(gather_weights(compiled)).keys() == models.small().state_dict().keys()
    engine = load(models.small(), share_weights=False)
    engine.update_weights(compiled)
    oracle.assert_matches(policy, probe(engine))


@pytest.mark.parametrize("kind", ["tied", "qwen3_moe"])
def test_update_holds_only_a_few_of_an_iterators_tensors(load, tmp_path, kind):
    saved, alive, most = saved_tensors(MAKERS[kind](1), tmp_path), weakref.WeakSet(), 0

    def fresh_tensors():
        nonlocal most
        for name, tensor in saved.items():
            alive.add(tensor := tensor.clone())
            most = max(most, len(alive))
            yield name, tensor

    load(MAKERS[kind](0), share_weights=False).update_weights(fresh_tensors())
    assert 0 < most <= 3

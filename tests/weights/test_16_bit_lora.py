"""By default, an update that is smaller than the rounding of 16-bit weights either arrives or is refused."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from infer_engines.backends.local import LocalBackend
from swiftlite import InvalidRequestError, UnsupportedError, WeightSyncError, check_parity
from tests.support import models, oracle
from tests.support.engines import probe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = [5, 6, 7, 8]
EXPERTS = {"target_modules": [], "target_parameters": ["experts.down_proj"]}


def score(model):
    return oracle.logprobs(model, IDS[:-1], IDS[-1:]).item()


@pytest.fixture(params=["bfloat16", "float16"])
def case(request, tmp_path):
    """A policy in float32 whose update is a quarter of a step of each weight, and the options to load it with."""
    dtype = getattr(torch, request.param)
    base = models.small(hidden_size=512).to(dtype).float()
    hidden = base.model(torch.tensor([IDS])).last_hidden_state[0, -2]
    # Alternating signs put the token's logit near 0, where its own rounding is far smaller than the update.
    base.lm_head.weight.data[IDS[-1], hidden.argsort()] = torch.tensor([3 / 16, -3 / 16]).repeat(256)
    base.to(dtype).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    policy = models.with_lora(base, target_modules=["lm_head"], r=1, lora_alpha=1)
    base.lm_head.lora_A["default"].weight.data[0] = hidden.sign()
    base.lm_head.lora_B["default"].weight.data.zero_()[IDS[-1]] = torch.finfo(dtype).eps / 32
    policy.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    return policy, {"dtype": request.param, "tokenizer": models.smol_tokenizer()}


@pytest.mark.parametrize("route", ["update", "update from a folder", "load", "load a folder"])
def test_small_update_arrives(load, case, tmp_path, route):
    policy, options = case
    source = str(tmp_path / "adapter") if route.endswith("folder") else policy
    with policy.disable_adapter():
        before = score(policy)

    def gain(**merging):
        engine = load(source if route.startswith("load") else str(tmp_path / "base"), **options, **merging)
        if route.startswith("update"):
            engine.update_weights(source)
        return engine.score([IDS])[0][-1] - unadapted

    unadapted = load(str(tmp_path / "base"), **options).score([IDS])[0][-1]
    assert gain() == pytest.approx(score(policy) - before, rel=0.1)
    assert gain(merge_lora=True) == 0


def bf16(model_type="llama", **settings):
    return AutoModelForCausalLM.from_config(
        copy.deepcopy(models.small(model_type, **settings).config), dtype="bfloat16"
    )


def scaled(policy, factor):
    for name, parameter in policy.named_parameters():
        if "lora_B" in name:
            parameter.data *= factor
    return policy


def test_adapter_alone_follows_a_load_of_the_same_base(load):
    engine = load(policy := models.with_lora(bf16()), share_weights=False)
    assert engine.update_weights(scaled(policy, 2)).bytes == sum(
        p.nbytes for p in policy.parameters() if p.requires_grad
    )
    assert check_parity(engine, policy).weights_match


def test_lora_that_cannot_be_kept_apart_is_merged_only_if_little_is_lost(load):
    engine, policy = load(bf16("qwen3_moe"), share_weights=False), models.with_lora(bf16("qwen3_moe"), **EXPERTS)
    engine.update_weights(policy)
    assert check_parity(engine, policy).weights_match
    kept = copy.deepcopy(policy)
    scaled(policy, 1e-3)
    refusal = r"round away \d\d% .*fused experts.*merge_lora=True"
    for call in (engine.update_weights, lambda model: load(model, share_weights=False)):
        with pytest.raises(WeightSyncError, match=refusal):
            call(policy)
    assert (engine.weight_version, check_parity(engine, kept).weights_match) == (1, True)
    engine.update_weights(policy, merge_lora=True)
    assert check_parity(engine, policy).weights_match
    assert load(policy, merge_lora=True).update_weights(policy).bytes > 0


def test_untrained_lora_loses_nothing_in_a_merge(load):
    policy = scaled(models.with_lora(bf16("qwen3_moe"), **EXPERTS), 0)
    assert check_parity(load(policy, share_weights=False), policy).weights_match


def test_tensors_trained_whole_go_into_the_weights_of_a_backend_that_takes_only_lora(load, monkeypatch):
    def check_adapter(backend, adapter):  # as vLLM's
        if adapter.replaced:
            raise UnsupportedError("no whole tensors")

    monkeypatch.setattr(LocalBackend, "check_adapter", check_adapter)
    policy = scaled(models.with_lora(bf16(tie_word_embeddings=True), modules_to_save=["lm_head"]), 1e-3)
    head = policy.base_model.model.lm_head
    trained, head.modules_to_save["default"].weight.data = head.weight.data, head.original_module.weight.data.clone()
    engine = load(bf16(tie_word_embeddings=True), share_weights=False)
    engine.update_weights(policy)
    head.modules_to_save["default"].weight.data = trained  # so the unchanged embedding is no longer the head
    engine.update_weights(policy)
    assert check_parity(engine, policy).weights_match
    with pytest.raises(UnsupportedError, match="merged in"):
        probe(engine, "base")


def test_base_is_sent_again_after_it_was_discarded(load):
    engine = load(policy := models.with_lora(bf16()), share_weights=False)
    engine.sleep(level=2)
    engine.update_weights(policy)
    engine.wake_up()
    assert check_parity(engine, policy).weights_match


def test_sharing_engine_has_the_base_by_name_and_never_merges_in_passing(load):
    policy = models.with_lora(models.small())
    oracle.assert_matches(models.small(), probe(load(policy), "base"))
    with pytest.raises(WeightSyncError, match="share_weights=False"):
        load(models.with_lora(bf16())).update_weights({"model.norm.weight": torch.ones(64)}, partial=True)


def test_options_that_contradict_a_merge_are_refused(load):
    policy = models.with_lora(models.small())
    with pytest.raises(UnsupportedError, match="merge_lora=True needs a copy"):
        load(policy, merge_lora=True, share_weights=True)
    with pytest.raises(InvalidRequestError, match="does not go with adapter="):
        load(models.small()).update_weights(policy, adapter="a", merge_lora=True)
    with pytest.raises(InvalidRequestError, match="merge_lora"):
        load(policy, merge_lora="yes")

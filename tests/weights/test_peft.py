"""Each kind of PEFT model by each route, against PEFT's own forward pass."""

from functools import partial

import pytest
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from swiftlite import (
    AdapterRequest,
    InvalidRequestError,
    UnsupportedError,
    WeightSyncError,
    check_parity,
    gather_weights,
    load_engine,
)
from tests.conformance.test_adapters import rename_keys
from tests.support import models, oracle
from tests.support.engines import probe
from tests.support.training import assert_unchanged, snapshot, train_step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"tie_word_embeddings": True}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
KINDS = {  # the model's settings, and the adapter's
    "rslora": ({}, {"use_rslora": True}),
    "ranks by module": ({}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
    "dora": ({"attention_bias": True}, {"use_dora": True}),
    "embedding and head": ({}, ENDS),
    "tied embedding and head": (TIED, ENDS),
    "dora on a scaled embedding": ({"model_type": "gemma2"}, {"use_dora": True, **ENDS}),
    "saved modules": (TIED, {"modules_to_save": ["norm", "lm_head"]}),
    "trained biases": ({"attention_bias": True}, {"bias": "all"}),
    "transposed layers": ({"model_type": "gpt2"}, {"fan_in_fan_out": True, "use_dora": True}),
}


def base_and_policy(kind, folder):
    settings, options = KINDS[kind]
    base = models.small(**settings)
    base.save_pretrained(folder / "base")
    policy = models.with_lora(AutoModelForCausalLM.from_pretrained(folder / "base"), **options)
    policy.save_pretrained(folder / "adapter")
    return base, policy


@pytest.mark.parametrize("kind", KINDS)
def test_merging(load, tmp_path, kind):
    _, policy = base_and_policy(kind, tmp_path)
    before = snapshot(policy)
    for source in (policy, dict(gather_weights(policy)), tmp_path / "adapter"):
        engine = load(models.small(seed=1, **KINDS[kind][0]), share_weights=False)
        engine.update_weights(source)
        oracle.assert_matches(policy, probe(engine))
        assert check_parity(engine, policy).weights_match
    oracle.assert_matches(policy, probe(load(str(tmp_path / "adapter"), tokenizer=models.smol_tokenizer())))
    assert_unchanged(policy, before)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_keeping_the_adapter_apart(load, tmp_path, kind, share):
    base, policy = base_and_policy(kind, tmp_path)
    before, engine = snapshot(base), load(base, share_weights=share)
    engine.update_weights(policy, adapter="live")
    for adapter in (("live", None), ("saved", tmp_path / "adapter")):
        oracle.assert_matches(policy, probe(engine, *adapter))
        assert check_parity(engine, policy, adapter_request=AdapterRequest(*adapter)).weights_match
    oracle.assert_matches(base, probe(engine))
    assert_unchanged(base, before)


@pytest.mark.parametrize("kind", KINDS)
def test_default_adapter(load, tmp_path, kind):
    _, policy = base_and_policy(kind, tmp_path)
    started = [load(policy, merge_lora=False, share_weights=False)]
    started.append(load(str(tmp_path / "adapter"), merge_lora=False, tokenizer=models.smol_tokenizer()))
    for source in (policy, tmp_path / "adapter"):
        started.append(load(models.small(seed=1, **KINDS[kind][0]), share_weights=False))
        started[-1].update_weights(source, merge_lora=False)
    for engine in started:
        oracle.assert_matches(policy, probe(engine))
        assert check_parity(engine, policy).weights_match
    with policy.disable_adapter():
        oracle.assert_matches(policy, probe(started[0], "base"))


def test_lora_on_fused_experts_merges_and_cannot_be_kept_apart(load):
    experts = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    policy = models.with_lora(models.small("qwen3_moe"), **experts)
    engine = load(models.small("qwen3_moe"), share_weights=False)
    with pytest.raises(UnsupportedError, match=r"experts.gate_up_proj.*merge it"):
        engine.update_weights(policy, adapter="a")
    engine.update_weights(policy)
    oracle.assert_matches(policy, probe(engine))


def test_active_adapters_add_up_and_others_do_not_count(load):
    policy = models.with_lora(models.small(), use_dora=True)
    for name in ("second", "idle"):
        policy.add_adapter(name, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    policy.base_model.set_adapter(["default", "second"])
    engine = load(models.small(), share_weights=False)
    engine.update_weights(policy, adapter="a")
    oracle.assert_matches(policy, probe(engine, "a"))
    engine.update_weights(policy)
    oracle.assert_matches(policy, probe(engine))


def test_named_adapter_replaces_that_of_a_shared_model(load):
    policy, other = (models.with_lora(models.small(), seed=seed, modules_to_save=["norm"]) for seed in (1, 2))
    engine = load(policy)
    engine.update_weights(other, adapter="a")
    oracle.assert_matches(other, probe(engine, "a"))
    oracle.assert_matches(policy, probe(engine))
    assert engine.shares_weights


def test_private_copy_of_an_untrained_policy_takes_its_adapter(load):
    policy = get_peft_model(models.small(), LoraConfig(target_modules="all-linear", modules_to_save=["norm"]))
    engine = load(policy, share_weights=False)
    train_step(policy)
    engine.update_weights(policy, adapter="a")
    oracle.assert_matches(policy, probe(engine, "a"))
    with pytest.raises(UnsupportedError, match="merged in"):
        load(policy, share_weights=False).update_weights(policy, adapter="a")


def test_merged_lora_is_not_added_twice(load):
    policy = models.with_lora(models.small())
    policy.merge_adapter()
    oracle.assert_matches(policy, probe(load(policy, share_weights=False)))
    with pytest.raises(WeightSyncError, match="unmerge_adapter"):
        list(gather_weights(policy, part="base"))


def test_other_method_of_peft_is_refused(load):
    engine = load(base := models.small(), share_weights=False)
    for adapter in (None, "a"):
        with pytest.raises(WeightSyncError, match="ia3"):
            engine.update_weights(get_peft_model(models.small(), IA3Config()), adapter=adapter)
    oracle.assert_matches(base, probe(engine))


def test_checkpoint_whose_adapter_matches_nothing_does_not_load(tmp_path):
    base_and_policy("rslora", tmp_path)
    rename_keys(tmp_path / "adapter", lambda name: name.replace("model.layers", "model.language_model.layers"))
    with pytest.raises(InvalidRequestError, match="matching no module"):
        load_engine(tmp_path / "adapter", tokenizer=models.smol_tokenizer())


def test_100_syncs_leave_a_bf16_trainer_bit_identical(load):
    policy = models.with_lora(models.small().bfloat16())
    before, engine = snapshot(policy), load(policy, share_weights=False)

    def failing():
        yield from list(gather_weights(policy))[:9]
        raise OSError("the link is down")

    for sync in range(100):
        if sync == 50:
            with pytest.raises(WeightSyncError, match="link"):
                engine.update_weights(failing())
        engine.update_weights(policy, merge_lora=sync % 3 == 0)
    assert_unchanged(policy, before)


def quantised(folder, **options):
    models.small(intermediate_size=128).save_pretrained(folder)
    config = BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **options)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


@pytest.mark.parametrize("route", ["update", "copy", "share", "adapter"])
def test_4_bit_base_is_dequantised(load, tmp_path, route):
    policy = models.with_lora(quantised(tmp_path, load_in_4bit=True)).train()
    before = snapshot(policy)
    if route in ("copy", "share"):
        engine = load(policy, share_weights=route == "share")
    else:
        engine = load(models.small(seed=1, intermediate_size=128), share_weights=False)
        engine.update_weights(policy if route == "update" else gather_weights(policy, part="base"))
    if route == "adapter":
        engine.update_weights(policy, adapter="a")
    oracle.assert_matches(policy, probe(engine, "a" if route == "adapter" else None))
    assert check_parity(engine, policy).weights_match == {"share": None, "adapter": False}.get(route, True)
    assert_unchanged(policy, before)


def test_comparing_a_forward_does_not_let_bitsandbytes_repack_the_trainers_weights(load, tmp_path):
    model = quantised(tmp_path, load_in_4bit=True).eval()
    model.model.norm.forward = partial(type(model.model.norm).forward, model.model.norm)
    before = snapshot(model)
    load(model)
    assert_unchanged(model, before)
    assert not any(module.training for module in model.modules())


def test_8_bit_base_is_refused_with_the_way_out(load, tmp_path):
    policy = models.with_lora(quantised(tmp_path, load_in_8bit=True))
    engine = load(models.small(intermediate_size=128), share_weights=False)
    with pytest.raises(WeightSyncError, match=r"quantised.*adapter=name"):
        engine.update_weights(policy)
    assert engine.update_weights(policy, adapter="a").tensors == 28

"""Routing replay on each kind of router in transformers."""

import pytest
import torch

from infer_engines.routing.replay import replaying
from swiftlite import UnsupportedError
from tests.support.architectures import tiny_of
from tests.support.models import random_ids
from tests.support.routing import assert_same_experts, own_record, used_by, watched

TOKENS = random_ids(12)
INPUT_IDS = torch.tensor([TOKENS])
GROUPS = {"n_group": 4, "topk_group": 2}
KINDS = {
    **{name: {} for name in ("qwen3_moe", "qwen3_5_moe", "mixtral", "gpt_oss", "granitemoe")},
    **{name: {} for name in ("glm4_moe", "minimax_m2", "ernie4_5_moe", "lfm2_moe", "nemotron_h", "inkling_text")},
    "deepseek_v2": GROUPS | {"topk_method": "group_limited_greedy", "num_experts_per_tok": 2},
    "deepseek_v3": GROUPS,
    "deepseek_v4": {},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    "llama4_text": {"attn_temperature_tuning": False},
    "zaya": {"num_experts_per_tok": 1},
}


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


# From the router's logits and the chosen experts, as each family's paper has it.
WEIGHTS = {
    "mixtral": lambda logits, chosen, config: normalised(logits.softmax(-1).gather(1, chosen)),
    "qwen3_moe": lambda logits, chosen, config: logits.softmax(-1).gather(1, chosen),
    "gpt_oss": lambda logits, chosen, config: logits.gather(1, chosen).softmax(-1),
    "deepseek_v2": lambda logits, chosen, config: logits.softmax(-1).gather(1, chosen) * config.routed_scaling_factor,
    "deepseek_v3": lambda logits, chosen, config: (
        normalised(logits.sigmoid().gather(1, chosen)) * config.routed_scaling_factor
    ),
}


def logits_and_gradients(model):
    model.zero_grad()
    logits = model(INPUT_IDS, use_cache=False).logits
    logits.square().mean().backward()
    return logits, {name: weight.grad for name, weight in model.named_parameters()}


def other_than(record):
    return record._replace(experts=(record.experts + 3) % 8)


@pytest.mark.parametrize("kind", KINDS)
def test_own_choices_give_the_models_own_logits_and_gradients_and_others_are_obeyed(kind):
    model = tiny_of(kind, **KINDS[kind])
    if kind == "zaya":  # it can skip the experts, which they are told as expert 0 with no weight
        for name, biases in model.named_buffers():
            if name.endswith("balancing_biases"):
                biases[-1] = -9
    expected, record = logits_and_gradients(model), own_record(model, TOKENS)
    with replaying(model, [record]):
        torch.testing.assert_close(logits_and_gradients(model), expected, atol=0, rtol=0)

    other = other_than(record)
    for index, layer_type in enumerate(getattr(model.config, "mlp_layer_types", None) or ()):
        if layer_type == "hash_moe":
            other.experts[:, index] = record.experts[:, index]
    assert not torch.equal(other.experts, record.experts)
    with replaying(model, [other]), watched(model) as calls:
        model(INPUT_IDS, use_cache=False)
    assert_same_experts(used_by(calls), other.experts)
    assert all(weights.all() and weights.requires_grad for _, weights in calls)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_of_other_experts_follow_the_familys_own_rule(kind):
    model, logits = tiny_of(kind, **KINDS[kind]), []
    other = other_than(own_record(model, TOKENS))
    for name, module in model.named_modules():
        if name.endswith((".gate", ".router")):
            module.register_forward_hook(lambda module, args, output: logits.append(output[0]))
    with replaying(model, [other]), watched(model) as calls:
        model(INPUT_IDS, use_cache=False)
    for index, (own, (_, weights)) in enumerate(zip(logits, calls, strict=True)):
        torch.testing.assert_close(weights, WEIGHTS[kind](own, other.experts[:, index].long(), model.config))


def test_replay_undoes_a_new_bias_which_decides_only_the_choice():
    model = tiny_of("deepseek_v3", **GROUPS)
    expected, record = model(INPUT_IDS).logits, own_record(model, TOKENS)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_()
    assert not torch.allclose(model(INPUT_IDS).logits, expected, atol=1e-2)
    with replaying(model, [record]):
        assert torch.equal(model(INPUT_IDS).logits, expected)


@pytest.mark.parametrize(
    ("kind", "words"),
    [("phimoe", r"layers.0.mlp \(PhimoeTopKRouter\).*one topk"), ("deepseek_v4", "DeepseekV4HashRouter.*table")],
)
def test_router_that_cannot_be_told_its_experts_is_refused_by_name(kind, words):
    model = tiny_of(kind)
    with replaying(model, [other_than(own_record(model, TOKENS))]), pytest.raises(UnsupportedError, match=words):
        model(INPUT_IDS, use_cache=False)


@pytest.mark.parametrize(("kind", "words"), [("llama", "LlamaFor.*no MoE layer"), ("jetmoe", "JetMoeFor.*one router")])
def test_model_of_another_form_is_refused_by_name(kind, words):
    with pytest.raises(UnsupportedError, match=words), replaying(tiny_of(kind), []):
        pass

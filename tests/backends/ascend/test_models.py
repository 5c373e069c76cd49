"""The patches to how vllm-ascend configures and runs a model. Its operators only record their arguments."""

import ast
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from torch import nn

import patches
from tests.backends.contracts import Source

ADAPTOR = "vllm_ascend.device.device_op:BaseDeviceAdaptor"
ROUTING = {"active_num": 6, "expert_num": 3, "active_expert_range": [0, 3]}


@pytest.fixture
def operators(npus):
    operators = Mock()
    sys.modules["torch_npu"].npu_moe_init_routing_v2 = operators.standard
    return operators


def adaptor_of(release, operators):
    torch = SimpleNamespace(ops=SimpleNamespace(_C_ascend=Mock(npu_moe_init_routing_custom=operators.custom)))
    return release.load(ADAPTOR, ["npu_moe_init_routing"], torch=torch, torch_npu=sys.modules["torch_npu"])


@pytest.mark.parametrize(("version", "extra"), [("0.18.0", {}), ("0.24.0rc1", {"act_quant_type": None})])
def test_unquantised_experts_are_routed_as_later_releases_do_it(release, operators, extra):
    old = adaptor_of(release, operators)
    assert old.npu_moe_init_routing("hidden", "ids", **ROUTING, **extra) is operators.custom.return_value

    assert patches.apply("ascend-expert-routing")
    for quantised in ({"quant_mode": 1}, {"scale": "scales"}):
        assert old.npu_moe_init_routing("hidden", "ids", **ROUTING, **quantised) is operators.custom.return_value
    routed = old().npu_moe_init_routing("hidden", "ids", scale=None, **ROUTING, **extra)
    assert routed is operators.standard.return_value

    release.source = Source.of("vllm-ascend", "0.25.1rc1")
    adaptor_of(release, operators).npu_moe_init_routing("hidden", "ids", **ROUTING)
    ours, theirs = operators.standard.call_args_list
    assert ours == theirs


@pytest.mark.parametrize(("version", "of_vllm"), [("0.18.0", "0.18.0"), ("0.22.1rc1", "0.22.1")])
def test_lora_leaves_out_the_experts(release, of_vllm):
    class Experts(nn.Module):
        w13_weight = None

    function = Source.of("vllm", of_vllm).find("vllm.lora.model_manager:get_supported_lora_modules")
    manager = release.module("vllm.lora.model_manager", nn=nn, LinearBase=nn.Linear, FusedMoE=Experts)
    exec(ast.unparse(function.node), vars(manager))
    model = nn.ModuleDict({"mlp": nn.ModuleDict({"gate": nn.Linear(1, 1), "experts": Experts()})})

    assert sorted(manager.get_supported_lora_modules(model)) == ["experts", "gate"]
    patches.apply("ascend-expert-lora")
    assert manager.get_supported_lora_modules(model) == ["gate"]


@pytest.mark.parametrize("version", ["0.35.0rc1"])
@pytest.mark.parametrize(
    ("given", "seen"),
    [
        (None, {"weight_nz_mode": 0}),
        ({"refresh": True}, {"weight_nz_mode": 0, "refresh": True}),
        ({"weight_nz_mode": 2}, {"weight_nz_mode": 2}),
    ],
)
def test_the_nz_format_is_off_unless_it_is_asked_for(release, given, seen):
    """The real method needs a whole engine. The contract tests show that it reads this key."""

    class NPUPlatform:
        @classmethod
        def check_and_update_config(cls, vllm_config):
            cls.seen = vllm_config.additional_config

    release.module("vllm_ascend.platform", NPUPlatform=NPUPlatform)
    assert patches.apply("ascend-nz-config", "ascend-nz-variable") == ["ascend-nz-config"]
    NPUPlatform().check_and_update_config(SimpleNamespace(additional_config=given))
    assert NPUPlatform.seen == seen

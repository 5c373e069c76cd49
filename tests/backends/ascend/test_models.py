"""The patches to how vllm-ascend configures and runs a model. Its operators only record their arguments."""

import ast
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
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
    with_custom = Mock(**{"ops._C_ascend.npu_moe_init_routing_custom": operators.custom})
    return release.load(ADAPTOR, ["npu_moe_init_routing"], torch=with_custom, torch_npu=sys.modules["torch_npu"])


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


@pytest.mark.parametrize("version", ["0.18.0"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_two_loras_fill_the_four_slices_of_qwen3_5(release, ranks):
    release.source, sizes = Source.of("vllm", "0.18.0"), [4, 4, 6, 6]
    merged = "vllm.lora.layers.column_parallel_linear:MergedColumnParallelLinearWithLoRA"
    layer = release.load(merged, ["set_lora", "reset_lora", "slice_lora_a", "slice_lora_b"])()
    layer.base_layer, layer.n_slices, layer.tp_size = SimpleNamespace(output_sizes=sizes), 4, ranks
    layer.output_slices, layer.output_ids = [size // ranks for size in sizes], [ranks - 1] * 4  # the last rank
    layer.lora_a_stacked = [torch.zeros(1, 1, 2, 5) for _ in sizes]
    layer.lora_b_stacked = [torch.zeros(1, 1, rows, 2) for rows in layer.output_slices]

    def deltas():
        return [up[0, 0] @ down[0, 0] for down, up in zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)]

    downs, ups = [torch.randn(2, 5), torch.randn(2, 5)], [torch.randn(14, 2), torch.randn(6, 2)]
    for_warming_up = [torch.zeros(2, 5)] * 2, [torch.zeros(rows, 2) for rows in layer.output_slices[:2]]
    with pytest.raises(IndexError):
        layer.set_lora(0, *for_warming_up)

    patches.apply("ascend-packed-lora")
    layer.set_lora(0, downs, ups)
    whole = torch.cat([up @ down for down, up in zip(downs, ups, strict=True)])
    torch.testing.assert_close(deltas(), [part.chunk(ranks)[-1] for part in whole.split(sizes)])
    layer.set_lora(0, [None, downs[1]], [None, ups[1]])
    assert [bool(delta.any()) for delta in deltas()] == [False, False, False, True]
    layer.set_lora(0, *for_warming_up)
    assert not any(delta.any() for delta in deltas())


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

"""What the patches to vLLM and vllm-ascend take for granted, against the published wheels."""

import pytest

from patches.catalog import PATCHES
from patches.patch import in_range
from tests.backends.contracts import Source
from tests.backends.vllm_releases.contracts.releases import ASCEND, LEGACY, VLLM, ascend, vllm

RELEASES = {"vllm": (VLLM, vllm), "vllm-ascend": (ASCEND, ascend)}
OURS = {patch.name: patch for patch in PATCHES if patch.package in RELEASES}
WORKER = "vllm_ascend.worker.worker:NPUWorker"


def covers(name, version):
    return in_range(version, OURS[name].versions)


@pytest.mark.parametrize("name", OURS)
def test_every_symbol_is_in_every_release_of_the_range(name):
    versions, source_of = RELEASES[OURS[name].package]
    sources = [source_of(version) for version in versions if covers(name, version)]
    assert sources
    for source in sources:
        for symbol in OURS[name].symbols:
            if symbol.startswith("torch_npu:"):  # a native operator, which vllm-ascend calls too
                assert symbol.replace(":", ".") in source.find("vllm_ascend.device.device_op").text
            elif not symbol.startswith("torch."):  # which vLLM's wheel does not hold
                source.find(symbol)


def test_the_wrappers_for_parallel_samples_restate_the_right_signatures():
    from_seq_group, abort = OURS["vllm-parallel-samples"].wraps
    assert vllm(LEGACY).parameters(from_seq_group) == ["seq_group", "use_cache", "seq_id_to_seq_group"]
    assert vllm(LEGACY).parameters(abort) == ["request_id"]
    assert vllm(LEGACY).find(from_seq_group).decorators == ["classmethod"]


def test_the_wrappers_for_the_scheduler_restate_the_right_signatures():
    prepare = ["seq_group_metadata_list", "seq_lens", "query_lens", "device", "generators", "cache"]
    symbols = [*OURS["vllm-preemption"].wraps, *OURS["vllm-cache-hits"].wraps]
    assert [*map(vllm(LEGACY).parameters, symbols)] == [["seq_group"], prepare, ["seq"], ["seq_group"]]


@pytest.mark.parametrize("version", VLLM[1:])
def test_the_worker_chooses_its_device_and_then_calls_the_set_up_by_the_patched_name(version):
    before, call, _ = (
        vllm(version)
        .find("vllm.v1.worker.gpu_worker:Worker.init_device")
        .text.partition(" init_worker_distributed_environment(")
    )
    assert call
    assert "set_device(self.device)" in before or "set_device_index(self.device)" in before


@pytest.mark.parametrize("version", ASCEND)
def test_each_ascend_patch_covers_the_releases_with_its_fault(version):
    source = ascend(version)
    routing = source.find(*OURS["ascend-expert-routing"].wraps)
    has_the_variable = "'VLLM_ASCEND_ENABLE_NZ'" in source.find("vllm_ascend.envs").text
    faults = {
        "ascend-expert-layout": "transpose(1, 2)" in source.find(f"{WORKER}.wake_up").text,
        "ascend-own-device": "torch.npu.mem_get_info()" in source.find(f"{WORKER}.sleep").text,
        "ascend-nz-variable": has_the_variable,
        "ascend-nz-config": not has_the_variable,
        "ascend-expert-routing": "npu_moe_init_routing_custom" in routing.text,
        "ascend-packed-lora": not (
            source.has("vllm.lora.layers:MergedColumnParallelLinearWithLoRA.expand_packed_lora")
        ),
        "ascend-expert-lora": not source.has("vllm_ascend.lora.fused_moe"),
    }
    assert faults == {name: covers(name, version) for name in OURS if name.startswith("ascend")}
    assert routing.decorators == ["staticmethod"]
    assert "self.device = " in source.find(f"{WORKER}.init_device").text
    assert "vllm_ascend.patch import platform" in source.find("vllm_ascend.utils:adapt_patch").text


@pytest.mark.parametrize("version", ASCEND)
def test_the_nz_setting_is_read_from_where_it_is_put(version):
    source = ascend(version)
    if covers("ascend-nz-config", version):
        [check] = OURS["ascend-nz-config"].wraps
        assert (source.find(check).decorators, source.parameters(check)) == (["classmethod"], ["vllm_config"])
        assert "init_ascend_config(vllm_config)" in source.find(check).text
        assert "vllm_config.additional_config" in source.find("vllm_ascend.ascend_config:init_ascend_config").text
        assert source.find("vllm_ascend.ascend_config:AscendConfig.weight_nz_mode").text == "weight_nz_mode: int = 1"
    elif source.has(setting := "vllm_ascend.ascend_config:AscendConfig.weight_nz_mode"):
        assert "ascend_envs.VLLM_ASCEND_ENABLE_NZ" in source.find(setting).text
    else:
        assert "envs_ascend.VLLM_ASCEND_ENABLE_NZ" in source.find("vllm_ascend.utils:_should_trans_nz").text


def test_torch_npu_answers_for_the_current_device():
    source = Source.of("torch-npu", "2.10.0.post4")  # which vllm-ascend 0.23.0 pins
    assert "device = torch_npu.npu.current_device()" in source.find("torch_npu.npu:mem_get_info").text
    source.assert_binds("torch_npu.npu:device", 1)
    source.find("torch_npu.npu:device.__enter__")
    for function in ("current_stream", "stream", "synchronize", "set_rng_state_all"):  # which `devices.py` calls
        source.assert_binds(f"torch_npu.npu:{function}", 1)
    source.assert_binds("torch_npu.npu:get_rng_state_all")

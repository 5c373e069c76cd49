"""The patches to vllm-ascend's worker, on the real text of its methods and of its experts' post-load pass.

`torch.npu` and the memory pool are faked, and the rest of the worker is inert. Reloading is the real vLLM's.
"""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import reload

import patches

HIDDEN, EXPERTS, OWN = 8, 3, 2


class Pool:
    """Sleep frees a GiB on the engine's NPU, while a trainer takes one on the first."""

    def __init__(self, npus):
        self._npus = npus
        self.woken_on = None

    def get_instance(self):
        return self

    def sleep(self, *_, **__):
        self._npus.free[OWN] += 1 << 30
        self._npus.free[0] -= 1 << 30

    suspend = sleep

    def wake_up(self, tags):
        self.woken_on = self._npus.current_device()


class Unquantised(QuantizeMethodBase):
    create_weights = apply = None

    def _maybe_pad_weight(self, weight):
        return weight


@pytest.fixture
def pool(npus):
    return Pool(npus)


@pytest.fixture
def worker(release, pool, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "0")
    config = SimpleNamespace(weight_nz_mode=0, rl_config=SimpleNamespace(enabled=False))
    kind = release.load(
        "vllm_ascend.worker.worker:NPUWorker",
        ["sleep", "wake_up", "determine_available_memory", "compile_or_warm_up_model"],
        torch=torch,
        CaMemAllocator=pool,
        GiB_bytes=1 << 30,
        envs_ascend=release.load_module("vllm_ascend.envs"),
        get_ascend_config=lambda: config,
        has_kv_transfer_group=lambda: False,
        logger=Mock(),
        global_te=Mock(),
    )
    worker = kind()
    worker.device = torch.device("npu", OWN)
    worker.model_runner = Mock(model=nn.Module())
    worker.vllm_config = Mock(quant_config=None, **{"model_config.hf_text_config.hidden_size": HIDDEN})
    worker.sleep_mode_backend, worker.synchronize_device, worker._sleep_saved_buffers = pool, Mock(), {}
    return worker


@pytest.mark.parametrize("version", ["0.18.0", "0.23.0", "0.35.0rc1"])
def test_sleep_asks_the_engines_own_npu(worker, npus):
    with pytest.raises(AssertionError, match="Memory usage increased after sleeping"):
        worker.sleep()
    assert npus.asked == [0, 0]

    assert patches.apply("ascend-own-device")
    worker.sleep(level=1)
    torch.npu.mem_get_info()  # the trainer's
    assert npus.asked[2:] == [OWN, OWN, 0]


@pytest.mark.parametrize("version", ["0.18.0", "0.23.0"])
def test_waking_is_on_the_engines_own_npu(worker, pool, npus):
    worker.wake_up()
    assert pool.woken_on == 0
    patches.apply("ascend-own-device", "ascend-expert-layout")
    worker.wake_up(tags=["weights"])
    assert (pool.woken_on, npus.current_device()) == (OWN, 0)


@pytest.mark.parametrize("version", ["0.18.0"])
def test_the_nz_format_is_off_so_that_the_worker_wakes(worker, pool, monkeypatch):
    monkeypatch.delenv("VLLM_ASCEND_ENABLE_NZ")
    with pytest.raises(ValueError, match="FRACTAL_NZ mode is enabled"):
        worker.wake_up()
    patches.apply("ascend-nz-variable")
    worker.wake_up()
    assert pool.woken_on is not None


def checkpoint_of(width, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "w13_weight": torch.randn(EXPERTS, 2 * width, HIDDEN, generator=generator),
        "w2_weight": torch.randn(EXPERTS, HIDDEN, width, generator=generator),
    }


def load_experts(release, worker, checkpoint):
    method = release.load(
        "vllm_ascend.ops.fused_moe.fused_moe:AscendUnquantizedFusedMoEMethod",
        ["process_weights_after_loading"],
        bases=["UnquantizedFusedMoEMethod"],
        UnquantizedFusedMoEMethod=Unquantised,
        torch=torch,
        envs_ascend=SimpleNamespace(VLLM_ASCEND_ENABLE_FUSED_MC2=0),
        get_ascend_config=lambda: SimpleNamespace(enable_fused_mc2=0),
        maybe_trans_nz=lambda weight: weight,
    )
    model = worker.model_runner.model
    model.experts = nn.Module()
    for name, tensor in checkpoint.items():
        model.experts.register_parameter(name, nn.Parameter(tensor.clone(), requires_grad=False))
    reload.record_metadata_for_reloading(model)
    model.experts.quant_method = method()
    model.experts.quant_method.process_weights_after_loading(model.experts)
    return model


def reload_experts(model, checkpoint):
    reload.initialize_layerwise_reload(model)
    for name, tensor in checkpoint.items():
        parameter = getattr(model.experts, name)
        parameter.weight_loader(parameter, tensor)
    reload.finalize_layerwise_reload(model, Mock())


def is_as_the_kernels_need(model, checkpoint):
    weights = {name: getattr(model.experts, name) for name in checkpoint}
    return all(weight.is_contiguous() and weight.equal(checkpoint[name].mT) for name, weight in weights.items())


@pytest.mark.parametrize("version", ["0.18.0", "0.23.0"])
@pytest.mark.parametrize("width", [6, HIDDEN // 2, HIDDEN], ids=["oblong", "square w13", "square w2"])
@pytest.mark.parametrize("is_patched", [False, True])
def test_experts_keep_their_layout_through_sleep_and_reloads(release, worker, npus, width, is_patched):
    npus.set_device(OWN)
    patches.apply(*["ascend-expert-layout"] * is_patched)
    model = load_experts(release, worker, checkpoint_of(width, 0))
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert is_as_the_kernels_need(model, checkpoint_of(width, 0))

    worker.sleep(level=1)
    worker.wake_up()
    assert is_as_the_kernels_need(model, checkpoint_of(width, 0)) == is_patched
    if not is_patched:
        with pytest.raises(RuntimeError, match="size of tensor"):
            reload_experts(model, checkpoint_of(width, 1))
        return
    for seed in (1, 2):
        worker.sleep(level=2)
        worker.wake_up(tags=["weights"])
        reload_experts(model, checkpoint_of(width, seed))
        worker.wake_up(tags=["kv_cache"])
        assert is_as_the_kernels_need(model, checkpoint_of(width, seed))
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses  # captured graphs hold them


@pytest.mark.parametrize("version", ["0.26.0rc1"])
def test_later_releases_keep_the_layout_themselves(worker):
    model = worker.model_runner.model
    model.w2_weight = before = nn.Parameter(torch.zeros(EXPERTS, 6, HIDDEN))
    assert not patches.apply("ascend-expert-layout")
    worker.wake_up()
    assert model.w2_weight is before

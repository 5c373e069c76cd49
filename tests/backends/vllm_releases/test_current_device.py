"""The patch for the current device, on the real distributed set-up of a recent vLLM's GPU worker.

The device is faked: CUDA's notion of a current one, and a native communicator that leaves the first GPU current.
"""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, model_parallel_is_initialized
from vllm.v1.worker import gpu_worker

import patches

PATCH = "vllm-current-device"


@pytest.fixture
def set_up(monkeypatch, tmp_path):
    """As a worker on the third GPU calls it."""

    def set_up():
        torch.cuda.set_device(2)
        with set_current_vllm_config(config):
            gpu_worker.init_worker_distributed_environment(config, 0, f"file://{tmp_path / 'store'}", 2, "gloo")

    def new_group(*arguments, create=torch.distributed.new_group, **options):
        torch.cuda.set_device(0)
        return create(*arguments, **options)

    config, current = VllmConfig(), []
    monkeypatch.delenv("VLLM_TARGET_DEVICE")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.distributed, "new_group", new_group)
    yield set_up
    patches.revert(PATCH)
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize("is_patched", [False, True])
def test_the_workers_device_survives(set_up, is_patched):
    patches.apply(*[PATCH] * is_patched)
    set_up()
    assert model_parallel_is_initialized()
    assert torch.cuda.current_device() == (2 if is_patched else 0)


def test_it_also_survives_a_failure(set_up, monkeypatch):
    monkeypatch.setattr(gpu_worker, "ensure_model_parallel_initialized", lambda *_: 1 / 0)
    patches.apply(PATCH)
    with pytest.raises(ZeroDivisionError):
        set_up()
    assert torch.cuda.current_device() == 2


@pytest.mark.parametrize(("target", "gpus", "detail"), [("cpu", 4, "on the CPU"), ("cuda", 0, "no CUDA device")])
def test_other_platforms_are_left_alone(monkeypatch, target, gpus, detail):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", target)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert not patches.apply(PATCH)
    assert detail in {status.name: status.detail for status in patches.status()}[PATCH]

"""`device="npu:N"` through `load_engine` and the real vLLM's config and executor, up to the worker that they start.

`torch.npu` is faked, and vLLM's CPU platform goes by the name of Ascend's.
"""

import os
from unittest.mock import Mock

import pytest
import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed

import patches
from swiftlite import BackendUnavailableError, EngineError, UnsupportedError, load_engine

NEEDING_NO_IMPORT = [patch for patch in patches.catalog.PATCHES if patch.package == "vllm" or not patch.symbols]
started = []


class Worker:
    def __init__(self, vllm_config, local_rank, **_):
        started.append((vllm_config, local_rank, torch.npu.current_device()))
        set_random_seed(vllm_config.model_config.seed)
        raise LookupError("here an NPU is needed")


@pytest.fixture
def start(checkpoint, npus, monkeypatch):
    def start(device, **options):
        load_engine(checkpoint, "vllm", device=device, dtype="float32", worker_cls=f"{__name__}.Worker", **options)

    monkeypatch.setattr(type(current_platform), "device_type", "npu")
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    started.clear()
    return start


@pytest.mark.parametrize(("device", "index"), [("npu:2", 2), ("npu:0", 0), ("npu", 1), ("auto", 1)])
def test_the_device_reaches_the_config_and_the_worker(start, npus, device, index):
    npus.set_device(1)
    with pytest.raises(EngineError, match="here an NPU is needed"):
        start(device)
    [(config, local_rank, current)] = started
    assert (config.device_config.device, local_rank, current) == (torch.device("npu", index), index, index)
    assert npus.current_device() == 1


def test_no_devices_generator_is_reseeded(start, npus):
    npus.manual_seed_all(7)
    with pytest.raises(EngineError, match="here an NPU is needed"):
        start("npu:1")
    assert [generator.initial_seed() for generator in npus.generators] == [7] * 4


@pytest.mark.parametrize("version", ["0.35.0rc1"])
def test_an_engine_without_sleep_does_not_take_it_from_the_next(start, release, monkeypatch):
    platform = release.load_function("vllm_ascend.platform:_set_pytorch_npu_alloc_env", os=os, logger=Mock())
    monkeypatch.setattr(type(current_platform), "check_and_update_config", staticmethod(platform))
    monkeypatch.setattr(type(current_platform), "is_sleep_mode_available", lambda _: True)
    monkeypatch.setattr(patches.registry, "PATCHES", NEEDING_NO_IMPORT)
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "page_size:1g")
    for options in ({"enable_sleep_mode": False}, {}):
        with pytest.raises(EngineError, match="here an NPU is needed"):
            start("npu:0", **options)
    assert [config.model_config.enable_sleep_mode for config, *_ in started] == [False, True]
    assert os.environ["PYTORCH_NPU_ALLOC_CONF"] == "page_size:1g"


def test_a_device_that_would_not_be_used_is_refused(start):
    with pytest.raises(BackendUnavailableError, match="torch sees 4 npu devices"):
        start("npu:4")
    with pytest.raises(UnsupportedError, match="runs on npu"):
        start("cpu")
    with pytest.raises(UnsupportedError, match="not from npu:2"):
        start("npu:2", distributed_executor_backend="mp")


@pytest.mark.parametrize("version", ["0.23.0"])
def test_loading_applies_the_patches_before_the_worker_starts(start, release, monkeypatch):
    monkeypatch.setattr(patches.registry, "PATCHES", NEEDING_NO_IMPORT)
    with pytest.raises(EngineError, match="here an NPU is needed"):
        start("npu:2")
    assert os.environ["VLLM_ASCEND_ENABLE_NZ"] == "0"

"""`device="npu:N"` through `load_engine` and the real vLLM's config and executor, up to the worker that they start.

`torch.npu` is faked, and vLLM's CPU platform goes by the name of Ascend's.
"""

import os

import pytest
import torch
from vllm.platforms import current_platform

import patches
from swiftlite import BackendUnavailableError, EngineError, UnsupportedError, load_engine

started = []


class Worker:
    def __init__(self, vllm_config, local_rank, **_):
        started.append((vllm_config, local_rank, torch.npu.current_device()))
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


def test_a_device_that_would_not_be_used_is_refused(start):
    with pytest.raises(BackendUnavailableError, match="torch sees 4 npu devices"):
        start("npu:4")
    with pytest.raises(UnsupportedError, match="runs on npu"):
        start("cpu")
    with pytest.raises(UnsupportedError, match="not from npu:2"):
        start("npu:2", distributed_executor_backend="mp")


@pytest.mark.parametrize("version", ["0.23.0"])
def test_loading_applies_the_patches_before_the_worker_starts(start, release, monkeypatch):
    needing_no_import = [patch for patch in patches.catalog.PATCHES if patch.package == "vllm" or not patch.symbols]
    monkeypatch.setattr(patches.registry, "PATCHES", needing_no_import)
    with pytest.raises(EngineError, match="here an NPU is needed"):
        start("npu:2")
    assert os.environ["VLLM_ASCEND_ENABLE_NZ"] == "0"

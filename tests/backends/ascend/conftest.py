import sys
import types

import pytest
import torch

import patches
from tests.backends.ascend.excerpts import Release
from tests.backends.ascend.fake_npu import Npus

# As torch_npu does. It cannot be undone, so this suite has a process of its own.
torch.utils.rename_privateuse1_backend("npu")
torch.npu = Npus()


@pytest.fixture
def npus(monkeypatch):
    npus = Npus()
    monkeypatch.setattr(torch, "npu", npus)
    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    sys.modules["torch_npu"].npu = npus
    return npus


@pytest.fixture
def release(version, npus, tmp_path, monkeypatch):
    yield Release(version, tmp_path, monkeypatch)
    patches.revert("vllm-ascend")

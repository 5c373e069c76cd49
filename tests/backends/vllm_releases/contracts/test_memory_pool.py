"""When sleep is on by default, against the code of each release's memory pool. CUDA's allocator is faked."""

import ast
import contextlib
import os
import runpy
from unittest.mock import MagicMock, Mock

import pytest

from infer_engines.backends.vllm import process
from patches import patch
from tests.backends.environments import wheel_source
from tests.backends.vllm_releases.contracts.releases import LEGACY, RECENT, vllm

ON = "expandable_segments:True"
ALLOCATOR = "vllm.device_allocator.cumem:CuMemAllocator"


def turns_them_off(version):
    """Whether expandable segments are off inside its pool."""
    settings, torch = [ON], MagicMock()
    torch.cuda.memory._set_allocator_settings = settings.append
    names = {"os": os, "torch": torch, "contextmanager": contextlib.contextmanager}
    names["use_memory_pool_with_allocator"] = MagicMock()
    if (file := wheel_source("vllm", version) / "vllm/device_allocator/alloc_conf.py").exists():
        names |= runpy.run_path(file) | {"set_alloc_conf": settings.append}
    method = vllm(version).find(f"{ALLOCATOR}.use_memory_pool").node
    exec(f"from __future__ import annotations\n{ast.unparse(method)}", names)
    with names["use_memory_pool"](MagicMock(), "weights"):
        return ON not in settings[-1]


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize("version", [LEGACY, "0.20.0", "0.20.1", *RECENT])
def test_sleep_with_expandable_segments(monkeypatch, version, variable):
    monkeypatch.setattr(patch, "installed_version", lambda _: version)
    monkeypatch.setenv(variable, ON)
    assert process.can_sleep(Mock(is_cuda=lambda: True)) == turns_them_off(version)
    assert not process.can_sleep(Mock(is_cuda=lambda: False))

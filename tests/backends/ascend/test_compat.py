"""`patch_npu_vllm` over a faked `torch.npu`. Of the patches it applies, only those that import nothing are here."""

import os

import pytest

import patches
from swiftlite.compat import patch_npu_vllm


@pytest.mark.parametrize("version", ["0.23.0"])
@pytest.mark.parametrize(("device", "is_npu"), [("npu:2", True), (2, True), ("cuda:2", False)])
def test_the_npu_is_current_inside_the_block(release, npus, monkeypatch, device, is_npu):
    monkeypatch.setattr(patches.registry, "PATCHES", [patch for patch in patches.catalog.PATCHES if not patch.symbols])
    monkeypatch.delenv("VLLM_ASCEND_ENABLE_NZ", raising=False)
    with patch_npu_vllm(device, colocate=True):
        npus.mem_get_info()
    assert (npus.asked, npus.current_device()) == ([2 if is_npu else 0], 0)
    assert ("VLLM_ASCEND_ENABLE_NZ" in os.environ) == is_npu

"""`patch_vllm_triton_device_guard`, on the real distributed set-up of vLLM's GPU worker, over a faked CUDA."""

import torch

from swiftlite.compat import patch_vllm_triton_device_guard
from tests.backends.vllm_releases.test_current_device import set_up  # noqa: F401


def test_the_workers_device_survives(set_up):  # noqa: F811
    patch_vllm_triton_device_guard()
    patch_vllm_triton_device_guard()
    set_up()
    assert torch.cuda.current_device() == 2

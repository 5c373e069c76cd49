"""ms-swift's names for our patches. Each does nothing where its package is absent or does not need it."""

import contextlib
from typing import Any

from infer_engines.patching import patches


def patch_lmdeploy(load_weights: bool = False) -> None:
    """Up to 0.8, TurboMind then takes its config's `devices`, and with `load_weights` has a method of that name."""
    patches.apply("lmdeploy")
    if any(patch.name == "turbomind-devices-and-reload" and patch.state == "applied" for patch in patches.status()):
        from lmdeploy.turbomind.turbomind import TurboMind

        TurboMind.reloadable_by_default = load_weights


def patch_npu_vllm(vllm_device: str | int, *, colocate: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Start vLLM inside the block, where that NPU is current. The patches are the same with and without `colocate`."""
    from infer_engines import devices

    if isinstance(vllm_device, int):
        vllm_device = f"{devices.resolve_device('auto').type}:{vllm_device}"
    if not str(vllm_device).startswith("npu"):
        return contextlib.nullcontext()
    device = devices.resolve_device(vllm_device)
    patches.apply("vllm-ascend")
    return devices.activate(device)


def patch_vllm_triton_device_guard() -> None:
    patches.apply("vllm-current-device")


def patch_vllm_memory_leak() -> None:
    patches.apply("vllm-parallel-samples")

"""Patches to vLLM on a CPU."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .patch import Patch, installed_version


def _with_private_noise(forward_cpu: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    generator = torch.Generator()
    generator.seed()

    # A mode holds for one thread. Saving and restoring the global state would undo another thread's draws.
    class PrivateNoise(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            options = options or {}
            if function in (torch.randint, torch.Tensor.exponential_) and options.get("generator") is None:
                options = options | {"generator": generator}
            return function(*arguments, **options)

    @functools.wraps(forward_cpu)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        with PrivateNoise():
            return forward_cpu(*arguments, **options)

    return wrapped


def _sparing_unfinished_prompts(sample_tokens: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM draws for them too, and then rewinds their generators, as only a GPU's can be."""

    @functools.wraps(sample_tokens)
    def wrapped(runner: Any, *arguments: Any, **options: Any) -> Any:
        generators, is_unfinished = runner.input_batch.generators, runner.discard_request_mask.np
        spared = {row: generators.pop(row) for row in list(generators) if is_unfinished[row]}
        try:
            return sample_tokens(runner, *arguments, **options)
        finally:
            generators.update(spared)

    return wrapped


def _packing_again(set_up_kernel: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_up_kernel)
    def wrapped(method: Any, layer: Any, *arguments: Any, **options: Any) -> None:
        is_reload = method.moe_kernel is not None
        set_up_kernel(method, layer, *arguments, **options)
        if is_reload:
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    return wrapped


def is_cpu_build() -> bool:
    """As vLLM decides it, without importing it."""
    is_asked_for = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    return is_asked_for or sys.platform == "darwin" or "cpu" in (installed_version("vllm") or "")


def _why_not_on_cpu() -> str | None:
    return None if is_cpu_build() else "this vLLM is not built for the CPU"


_EXPERTS = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod"

PATCHES = (
    Patch(
        name="vllm-cpu-private-noise",
        package="vllm",
        versions=">=0.18,<0.34",
        reason="the CPU sampler draws from torch's global generator, which is the trainer's too",
        wraps={"vllm.v1.sample.ops.topk_topp_sampler:TopKTopPSampler.forward_cpu": _with_private_noise},
        unless=_why_not_on_cpu,
    ),
    Patch(
        name="vllm-cpu-seeded-chunks",
        package="vllm",
        versions=">=0.18,<0.34",
        reason="on a CPU a seeded request crashes the engine if its prompt is read in chunks",
        wraps={"vllm.v1.worker.cpu_model_runner:CPUModelRunner.sample_tokens": _sparing_unfinished_prompts},
        unless=_why_not_on_cpu,
    ),
    Patch(
        name="vllm-cpu-expert-layout",
        package="vllm",
        versions=">=0.28,<0.36",
        reason="on a CPU reloaded MoE experts are not packed for their kernel, which then computes nonsense",
        wraps={f"{_EXPERTS}._setup_kernel": _packing_again},
        unless=_why_not_on_cpu,
    ),
)

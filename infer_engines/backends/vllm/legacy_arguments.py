"""The engine arguments of vLLM 0.7.3, from those of a recent release."""

import os
from typing import Any

from infer_engines.errors import UnsupportedError
from infer_engines.weights.sharding import in_process_group

# Prefix caching is left off, as that release has it: it rules out sliding windows, and on a CPU needs IPEX.
_RECENT_DEFAULTS = ("logprobs_mode", "kv_cache_memory_bytes", "enable_prefix_caching")
# With other values a step would not run the model once, in this process, and return all that it has sampled.
_ONLY = {
    "disable_async_output_proc": (True,),
    "distributed_executor_backend": (None, "uni", "external_launcher"),
    "num_scheduler_steps": (1,),
    "pipeline_parallel_size": (1,),
    "preemption_mode": (None, "recompute"),
    "scheduler_cls": ("vllm.core.scheduler.Scheduler",),
    "speculative_model": (None,),
}
_REFUSED_VARIABLES = {
    "VLLM_USE_V1": "its V1 engine cannot be stepped as recent ones are",
    "VLLM_USE_FLASHINFER_SAMPLER": "that sampler ignores seeds",
}


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"the vllm backend on vLLM 0.7.3 cannot take {what}")


def check_options(options: dict[str, Any]) -> None:
    if "logprobs_mode" in options:
        raise refusal("logprobs_mode as an engine option: that release always reports sampled logprobs")
    for name, allowed in _ONLY.items():
        if name in options and options[name] not in allowed:
            raise refusal(f"{name}={options[name]!r}")
    for variable, reason in _REFUSED_VARIABLES.items():
        if os.environ.get(variable, "0") != "0":
            raise refusal(f"{variable}: {reason}")


def adapted(arguments: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """`options` are those of `arguments` that the caller gave."""
    arguments = {name: value for name, value in arguments.items() if name in options or name not in _RECENT_DEFAULTS}
    if arguments.get("enable_sleep_mode") and "enable_sleep_mode" not in options:
        arguments["enable_sleep_mode"] = _is_memory_pool_free()
    return arguments | {
        "disable_async_output_proc": True,
        "distributed_executor_backend": _executor(arguments),
        "generation_config": None,
        "max_model_len": None if arguments["max_model_len"] == -1 else arguments["max_model_len"],
    }


def _executor(arguments: dict[str, Any]) -> str:
    workers = arguments.get("tensor_parallel_size", 1)
    if arguments.get("distributed_executor_backend") != "external_launcher":
        if workers > 1:
            raise refusal(
                "tensor_parallel_size without torchrun: its worker processes would take over "
                "this process's default process group"
            )
        return "uni"
    if not in_process_group() and workers != int(os.environ.get("WORLD_SIZE", "1")):
        raise refusal("a tensor_parallel_size below torchrun's ranks before torch.distributed is initialised")
    return "external_launcher"


def _is_memory_pool_free() -> bool:
    """A process has one, and it serves one engine."""
    from vllm.device_allocator.cumem import CuMemAllocator

    return CuMemAllocator.instance is None or not CuMemAllocator.instance.get_current_usage()

"""From the arguments of `load_engine` to a running vLLM."""

import contextlib
import dataclasses
import math
import os
from typing import Any

from torch import nn

from infer_engines import checks
from infer_engines.backends.base import ModelRequest, check_options
from infer_engines.backends.external import limits, memory
from infer_engines.backends.external.backend import apply_patches, starting
from infer_engines.backends.external.checkpoint import Checkpoint, open_checkpoint
from infer_engines.backends.vllm import determinism, legacy, process, speculation
from infer_engines.backends.vllm.adapters import lora_options
from infer_engines.backends.vllm.backend import VllmBackend
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.legacy import LegacyBackend, LegacyDriver
from infer_engines.backends.vllm.support import LEGACY, RELEASES
from infer_engines.devices import resolve_device
from infer_engines.errors import UnsupportedError
from infer_engines.models.info import fixed_rope_length
from infer_engines.models.processors import has_vision
from infer_engines.requests import MAX_TOP_LOGPROBS

_ALWAYS_SCALES_ROPE = "<0.22"
_BUCKETED_TRANSFER = ">=0.23"  # before, its API took a whole model in one call
_CPU_CACHE_BYTES = 1 << 30  # vLLM would take nearly all of the machine's memory
_DEFAULT_RANK = 16  # vLLM's
_LOGPROBS_MODES = ("processed_logprobs", "raw_logprobs")
_EXTENSIBLE_CACHE = "enable_extensible_kv_cache"
_NORMALISES = "mm_device_do_normalize"
# Our engine does their work, or relies on their values.
_RESERVED = {
    "data_parallel_size",
    "generation_config",
    "max_logprobs",
    "mm_processor_cache_gb",
    "override_generation_config",
    "reasoning_parser",  # vLLM would not apply a grammar until it has seen a thought end
    "skip_tokenizer_init",
    "stream_interval",
    "structured_outputs_config",
    "weight_transfer_config",
}
# They would reach vLLM, and not the tokenizer and the config that we read.
_OTHER_FILES = {"code_revision", "hf_config_path", "hf_overrides", "revision", "tokenizer_revision"}


def load(
    request: ModelRequest,
    *,
    deterministic: bool = False,
    draft_model: str | None = None,
    num_speculative_tokens: int | None = None,
    **options: Any,
) -> VllmBackend:
    """`options` are vLLM's own `EngineArgs`."""
    if process.is_under_torchrun() and request.device == "auto" and not isinstance(request.model, nn.Module):
        request = dataclasses.replace(request, device=f"{resolve_device('auto').type}:{process.local_rank()}")
    with open_checkpoint(request, "vllm") as checkpoint:
        if (built_for := _platform().device_type) != checkpoint.device.type:
            raise UnsupportedError(f"the vllm backend here runs on {built_for}, so not on device={checkpoint.device}")
        _check_options(options)
        options |= speculation.engine_arguments(checkpoint, _platform(), options, draft_model, num_speculative_tokens)
        if deterministic:
            options |= determinism.engine_arguments(checkpoint.device, options)
        if RELEASES.is_in(_ALWAYS_SCALES_ROPE):
            limits.check_dynamic_rope(checkpoint, "vllm")
        limits.check_fixed_rope(checkpoint, "vllm")
        arguments = _defaults(checkpoint, request, options) | options | _fixed(checkpoint, request)
        if is_legacy := RELEASES.is_in(LEGACY):
            arguments = legacy.engine_arguments(arguments, options)
        with (
            starting("vLLM"),
            process.preserving_state(checkpoint.device, checkpoint.layout.skeleton),
            determinism.for_new_workers() if deterministic else contextlib.nullcontext(),
        ):
            driver = (LegacyDriver if is_legacy else Driver)(arguments, checkpoint.device)
        try:
            return (LegacyBackend if is_legacy else VllmBackend)(checkpoint, driver)
        except BaseException:
            driver.close()
            raise


def probe() -> str:
    """What the installed release can do here."""
    platform = _platform()
    sleep = ["sleep"] if process.can_sleep(platform) else []
    features = ["streaming", "abort", "seeds", "score", "weight updates", "adapters", *sleep]
    return f"on {platform.device_type}: {', '.join(features)}"


def _platform() -> Any:
    RELEASES.require()
    process.silence()
    apply_patches("vllm-ascend", "vllm")
    with RELEASES.importing():
        from vllm.platforms import current_platform
    if not current_platform.device_type:
        raise RELEASES.unavailable("this build of vLLM finds no device that it can run on")
    return current_platform


def _check_options(options: dict[str, Any]) -> None:
    with RELEASES.importing():
        from vllm import EngineArgs
    if RELEASES.is_in(LEGACY):
        legacy.check_options(options)
    for name in options.keys() & {*_RESERVED, _NORMALISES}:
        raise UnsupportedError(f"the vllm backend sets {name} itself")
    if options.get("return_sampling_mask"):
        raise UnsupportedError(
            "the vllm backend takes return_sampling_mask in a RequestConfig, not as an engine option"
        )
    for name in _OTHER_FILES.intersection(options):
        raise UnsupportedError(f"the vllm backend cannot take {name}: pass a folder or a module that is that model")
    check_options("vllm", options, [field.name for field in dataclasses.fields(EngineArgs)])
    checks.one_of("logprobs_mode", options.get("logprobs_mode", _LOGPROBS_MODES[0]), _LOGPROBS_MODES)


def _defaults(checkpoint: Checkpoint, request: ModelRequest, options: dict[str, Any]) -> dict[str, Any]:
    from vllm import EngineArgs

    defaults: dict[str, Any] = {"logprobs_mode": _LOGPROBS_MODES[0], "enable_prefix_caching": True}
    if hasattr(EngineArgs, _EXTENSIBLE_CACHE):
        defaults[_EXTENSIBLE_CACHE] = False  # it caps what torch may allocate in the process, for a trainer too
    executor = options.get("distributed_executor_backend") or _executor(checkpoint, options)
    if executor is not None:
        defaults["distributed_executor_backend"] = executor
    if transport := _transport(checkpoint, executor, options):
        defaults["weight_transfer_config"] = {"backend": transport}
    keeps_apart = checkpoint.dtype.itemsize == 2 if request.merge_lora is None else not request.merge_lora
    if options.get("enable_lora", keeps_apart) and (rank := checkpoint.lora_rank):
        defaults |= lora_options(max(rank, _DEFAULT_RANK))
    if (defaults | options).get("enable_lora"):
        defaults["max_loras"] = 4
    if checkpoint.info.vision and not RELEASES.is_in(LEGACY):
        defaults["limit_mm_per_prompt"] = {"video": 0, "audio": 0}  # or it would set memory aside for the longest
    if process.can_sleep(_platform()):
        defaults["enable_sleep_mode"] = True
    if checkpoint.device.type == "cpu":
        defaults["enforce_eager"] = True  # compiling takes minutes, and a compiler
        if "gpu_memory_utilization" not in options and "VLLM_CPU_KVCACHE_SPACE" not in os.environ:
            defaults["kv_cache_memory_bytes"] = _CPU_CACHE_BYTES
    elif share := memory.share_of_total(request, beside_trainer=0.3, alone=0.9):
        defaults["gpu_memory_utilization"] = share
    return defaults


def _executor(checkpoint: Checkpoint, options: dict[str, Any]) -> str | None:
    if process.is_under_torchrun():
        return "external_launcher"
    # On an accelerator vLLM has one memory pool and one workspace a process.
    is_second = process.has_engine() and checkpoint.device.type != "cpu"
    return "mp" if is_second or _worker_count(options) > 1 or options.get("device_ids") else None


def _transport(checkpoint: Checkpoint, executor: object, options: dict[str, Any]) -> str | None:
    """How weights reach worker processes from `device` without passing through host memory, if they can."""
    device = checkpoint.device
    if executor != "mp" or device.type == "cpu" or not RELEASES.is_in(_BUCKETED_TRANSFER):
        return None
    worker_devices = options.get("device_ids") or range(_worker_count(options))
    if all(isinstance(index, int) and index != device.index for index in worker_devices):
        return "nccl" if device.type == "cuda" else "hccl"
    return "ipc" if device.type == "cuda" and not process.expandable_segments() else None


def _worker_count(options: dict[str, Any]) -> int:
    sizes = ("tensor_parallel_size", "pipeline_parallel_size")
    return math.prod(checks.integer(name, options.get(name, 1), low=1) for name in sizes)


def _fixed(checkpoint: Checkpoint, request: ModelRequest) -> dict[str, Any]:
    # Past that length vLLM would switch to another rotary embedding for short sequences too.
    is_stated = request.max_model_len or fixed_rope_length(checkpoint.text_config)
    return {
        "model": checkpoint.place,
        "dtype": checkpoint.dtype_name,
        "max_model_len": checkpoint.info.max_model_len if is_stated else -1,  # as much as the cache holds
        "trust_remote_code": request.trust_remote_code,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "max_logprobs": MAX_TOP_LOGPROBS,  # vLLM may warm up with this many for each token of a step
        **({} if checkpoint.has_weights else {"load_format": "dummy"}),
        **(_for_constraints(checkpoint) if checkpoint.info.tokenizer.is_fast and not RELEASES.is_in(LEGACY) else {}),
        **(_for_images(checkpoint) if has_vision(checkpoint.config) else {}),
    }


def _for_constraints(checkpoint: Checkpoint) -> dict[str, Any]:
    from vllm.config import StructuredOutputsConfig

    return {
        "skip_tokenizer_init": False,
        "tokenizer": checkpoint.save_without_weights(),
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance"),
    }


def _for_images(checkpoint: Checkpoint) -> dict[str, Any]:
    """vLLM's processor needs a tokenizer. Its cache would leave out pixels that it takes to be sent already."""
    from vllm import EngineArgs

    arguments: dict[str, Any] = {"skip_tokenizer_init": False, "tokenizer": checkpoint.save_without_weights()}
    if not RELEASES.is_in(LEGACY):
        arguments |= {"mm_processor_cache_gb": 0} | ({} if checkpoint.info.vision else {"language_model_only": True})
    if hasattr(EngineArgs, _NORMALISES):
        arguments[_NORMALISES] = False  # our pixels have been
    return arguments

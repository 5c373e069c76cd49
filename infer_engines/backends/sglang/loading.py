"""From the arguments of `load_engine` to a running SGLang."""

import logging
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from infer_engines import checks, devices
from infer_engines.backends.base import Backend, ModelRequest, check_options
from infer_engines.backends.external import limits, memory
from infer_engines.backends.external.checkpoint import Checkpoint, open_checkpoint
from infer_engines.backends.external.releases import Releases
from infer_engines.backends.sglang.backend import SglangBackend
from infer_engines.backends.sglang.driver import Driver
from infer_engines.devices import resolve_device
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.executors.child_process import in_child
from infer_engines.weights.sources import failing_on_all_ranks

RELEASES = Releases("sglang", (">=1.0.1",), tested="<1.1")
# Most of SGLang's several hundred are its HTTP server's, or change what is sampled. These do neither.
_PASSED_ON = frozenset(
    {
        *("tp_size", "ep_size", "gpu_id_step", "disable_custom_all_reduce", "enable_p2p_check", "dist_timeout"),
        *("mem_fraction_static", "max_total_tokens", "page_size", "kv_cache_dtype", "cpu_offload_gb"),
        *("chunked_prefill_size", "max_prefill_tokens", "enable_mixed_chunk", "schedule_conservativeness"),
        *("disable_radix_cache", "radix_eviction_policy", "schedule_policy"),
        *("swa_full_tokens_ratio", "disable_hybrid_swa_memory", "max_mamba_cache_size", "mamba_ssm_dtype"),
        *("attention_backend", "prefill_attention_backend", "decode_attention_backend", "mm_attention_backend"),
        *("moe_runner_backend", "model_impl", "quantization", "enable_fp32_lm_head", "enable_deterministic_inference"),
        *("disable_cuda_graph", "disable_prefill_cuda_graph", "cuda_graph_max_bs_decode", "enable_torch_compile"),
        *("enable_memory_saver", "watchdog_timeout", "log_level"),
    }
)
_SPARE_POSITIONS = 8  # SGLang keeps the last few of its context to itself

_OFF = {"pp_size": 1, "dp_size": 1, "enable_dp_attention": False, "enable_ep_moe": False}
_REFUSED = {  # by how their names begin
    "context_length": "pass max_model_len",
    "max_running_requests": "pass max_num_seqs",
    "base_gpu_id": "pass device",
    "random_seed": "each request has a seed",
    "dp_size": "pass replicas",
    "enable_ep_moe": "pass ep_size",
    **dict.fromkeys(("pp_size", "enable_dp_attention", "attn_dp_size"), "every rank must see all the logits"),
    **dict.fromkeys(("nnodes", "node_rank", "dist_init_addr", "disaggregation_"), "it runs on one machine"),
    **dict.fromkeys(("sampling_", "disable_overlap_schedule"), "swiftlite's sampler picks each token"),
    **dict.fromkeys(
        ("draft_model", "num_speculative_tokens", "speculative_"),
        "SGLang checks drafts with its own sampler, which would not keep a request's seed, settings or logprobs mode",
    ),
    **dict.fromkeys(("lora_", "enable_lora"), "load a PEFT checkpoint, or merge an adapter with update_weights"),
    **dict.fromkeys(("revision", "json_model_override_args"), "swiftlite would not see that model, so pass a folder"),
}


def load(request: ModelRequest, **options: Any) -> Backend:
    """SGLang kills every child of the process that shuts it down, and that process too when it crashes."""
    with failing_on_all_ranks(request.model):
        options = _checked(options)
        RELEASES.require()
    return in_child("sglang", _load_here, request, options)


def probe() -> str:
    """What the installed release can do here."""
    RELEASES.require()
    device = resolve_device("auto").type
    return f"on {device}: streaming, abort, seeds, score, weight updates{', sleep' if device == 'cuda' else ''}"


def _load_here(request: ModelRequest, **options: Any) -> SglangBackend:
    with open_checkpoint(request, "sglang") as checkpoint:
        limits.check_dynamic_rope(checkpoint, "sglang")
        limits.check_fixed_rope(checkpoint, "sglang")
        arguments, scratch = _server_arguments(checkpoint, request, options), Path(checkpoint.scratch.name)
        os.environ.update(_variables(checkpoint.device.type, scratch))
        with RELEASES.importing():
            import sglang.srt.entrypoints.engine  # noqa: F401
        logging.getLogger("swiftlite").setLevel(logging.WARNING)  # SGLang sets the root logger to errors only
        driver = Driver(arguments, checkpoint.info, scratch / "last-error")
        try:
            return SglangBackend(checkpoint, driver)
        except BaseException:
            driver.close()
            raise


def _variables(device_type: str, scratch: Path) -> dict[str, str]:
    """Its ranks are all on this machine, so none need listen beyond it or look for its public address."""
    local = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return local | {
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (scratch / "rendezvous").as_uri(),
        "SGLANG_USE_CPU_ENGINE": str(int(device_type == "cpu")),
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # for the spare positions, which no token reaches
        "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED": "0",  # each update would interleave the experts again, sent or not
    }


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that only say that a feature we lack is off."""
    options = {name: value for name, value in given.items() if name not in _OFF or value != _OFF[name]}
    for name in options:
        if reason := next((reason for start, reason in _REFUSED.items() if name.startswith(start)), None):
            raise UnsupportedError(f"the sglang backend does not take {name}: {reason}")
    check_options("sglang", options, {"max_num_seqs", "deterministic", *_PASSED_ON})
    return options


def _server_arguments(checkpoint: Checkpoint, request: ModelRequest, options: dict[str, Any]) -> dict[str, Any]:
    device, options = checkpoint.device, dict(options)
    first, step = device.index or 0, checks.integer("gpu_id_step", options.get("gpu_id_step", 1), low=1)
    ranks = checks.integer("tp_size", options.get("tp_size", 1), low=1)
    if device.type != "cpu":
        devices.resolve_device(f"{device.type}:{first + step * (ranks - 1)}")
    if checkpoint.is_quantised or options.get("quantization"):
        limits.check_first_update(checkpoint, "sglang", "the model has quantization")
    defaults: dict[str, Any] = {"enable_memory_saver": device.type == "cuda" and _can_unmap_memory()}
    if device.type != "cpu" and (share := memory.share_of_free(request, checkpoint, beside_trainer=0.4, alone=0.85)):
        defaults["mem_fraction_static"] = share  # for the weights and the KV cache
    if (max_num_seqs := options.pop("max_num_seqs", None)) is not None:
        defaults["max_running_requests"] = checks.integer("max_num_seqs", max_num_seqs, low=1)
    if options.pop("deterministic", False):
        if not options.setdefault("enable_deterministic_inference", True):
            raise InvalidRequestError("deterministic=True does not go with enable_deterministic_inference=False")
        if device.type == "cpu":
            raise UnsupportedError(
                "the sglang backend cannot take deterministic=True: "
                "SGLang has no batch-invariant mode on a CPU, where the native backend has"
            )
    chosen = defaults | options
    return chosen | {
        "model_path": checkpoint.place,
        "load_format": "auto" if checkpoint.has_weights else "dummy",
        "trust_remote_code": request.trust_remote_code,
        "dtype": checkpoint.dtype_name,
        "device": device.type,
        "base_gpu_id": first,
        "context_length": checkpoint.info.max_model_len + _SPARE_POSITIONS,
        "enable_weights_cpu_backup": checks.flag("enable_memory_saver", chosen["enable_memory_saver"]),
        "host": "127.0.0.1",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "sampling_backend": "pytorch",
        "disable_overlap_schedule": True,  # our sampler needs each token before it samples the next
        "incremental_streaming_output": True,
        "sleep_on_idle": True,  # or it would spin on a core of the trainer's
    }


def _can_unmap_memory() -> bool:
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    return find_spec("torch_memory_saver") is not None and "expandable_segments:True" not in allocator

"""From the arguments of `load_engine` to a backend in a child process.

xLLM takes over signal handlers and aborts on errors, so only the child imports it.
"""

import inspect
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from infer_engines import checks
from infer_engines.backends.base import Backend, ModelRequest, check_options
from infer_engines.backends.external import limits
from infer_engines.backends.external.backend import USUALLY_LACKING
from infer_engines.backends.external.checkpoint import Checkpoint, open_checkpoint
from infer_engines.backends.xllm import support
from infer_engines.backends.xllm.backend import XllmBackend
from infer_engines.backends.xllm.folder import ModelFolder
from infer_engines.backends.xllm.id_tokenizer import IMAGE_MODEL_TYPES
from infer_engines.backends.xllm.support import RELEASES
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.executors.child_process import in_child
from infer_engines.models import loading
from infer_engines.protocol import Capability
from infer_engines.weights.checkpoints import adapter_base
from infer_engines.weights.sources import failing_on_all_ranks

_MAX_DEVICES = 64
_REFUSED = {
    "max_seqs_per_batch": "pass max_num_seqs",
    "use_cpp_chat_template": "it renders prompts itself",
    "enable_schedule_overlap": "xLLM's offline generation does not support it",
    **dict.fromkeys(("task", "runner"), "it only generates"),
    **dict.fromkeys(("nnodes", "node_rank", "is_local"), "it runs on one machine"),
    **dict.fromkeys(
        ("enable_disagg_pd", "enable_pd_ooc", "instance_role", "kv_cache_transfer_mode"), "it runs one whole engine"
    ),
}


def load(request: ModelRequest, *, devices: object = None, **options: Any) -> Backend:
    """`options` are `max_num_seqs` and the keywords of `xllm.LLM`."""
    with failing_on_all_ranks(request.model):
        RELEASES.require()
        options["devices"] = _devices(devices, request)
        if "draft_model" in options or "draft_devices" in options:
            options["draft_devices"] = _device_list("draft_devices", options.get("draft_devices", options["devices"]))
    # xLLM drives the NPUs itself, and the child's Python only writes files.
    return in_child("xllm", _load_here, replace(request, device="cpu"), options)


def probe() -> str:
    RELEASES.require()
    return "text and images, with no streaming, abort, seeds or score. Its NPUs are checked when an engine starts"


def _devices(given: object, request: ModelRequest) -> str:
    device = str(request.device)
    if device != "auto" and not re.fullmatch(r"npu(:\d+)?", device):
        raise UnsupportedError(f"the xllm backend runs on Ascend NPUs, so it cannot use device={device!r}")
    if given is not None:
        devices = _device_list("devices", given)
        if ":" in device and device != devices.split(",")[0]:
            raise InvalidRequestError(f"device={device!r} is not the first of devices={devices!r}")
        return devices
    if ":" not in device and isinstance(request.model, nn.Module):
        device = str(loading.language_model(request.model).device)
    return device if device.startswith("npu:") else "npu:0"


def _device_list(name: str, given: object) -> str:
    """As xLLM takes them, from that form or from numbers."""
    parts = given.split(",") if isinstance(given, str) else checks.sized(name, given, _MAX_DEVICES)
    names = [f"npu:{str(part).strip().removeprefix('npu:')}" for part in parts]
    if not names or len(set(names)) < len(names) or not all(re.fullmatch(r"npu:\d+", each) for each in names):
        raise checks.refusal(name, 'different NPUs, as in "npu:0,npu:1" or [0, 1]', given)
    return ",".join(names)


def _load_here(request: ModelRequest, **options: Any) -> XllmBackend:
    with RELEASES.importing():
        import xllm

        keywords = inspect.signature(xllm.LLM).parameters
    if "enable_prefix_cache" not in keywords:
        raise RELEASES.unavailable("this xLLM is older than 0.10.0")
    defaults = {name: each.default for name, each in keywords.items() if each.default is not each.empty}
    options = _checked(options, defaults)
    with open_checkpoint(_with_saved_dtype(request), "xllm") as checkpoint:
        model_type = checkpoint.config.model_type
        if (kind := xllm.xllm_export.get_model_backend(model_type)) not in ("llm", "vlm"):
            raise UnsupportedError(f"the xllm backend cannot run the model type {model_type!r}, which xLLM lacks")
        support.check_config(checkpoint)
        lacking = _lacking(checkpoint, options, defaults, kind)
        if why := lacking.get(Capability.WEIGHT_UPDATE):
            if options.get("enable_sleep_mode"):
                raise UnsupportedError(f"the xllm backend cannot take enable_sleep_mode here: {why}")
            limits.check_first_update(checkpoint, "xllm", why)
        else:
            options["enable_sleep_mode"] = True
        support.fit_context(checkpoint, options.get("num_speculative_tokens", 0))
        folder = ModelFolder(checkpoint)
        if "draft_model" in options:
            options["draft_model"] = folder.for_draft(options["draft_model"])
        return XllmBackend(checkpoint, folder, defaults | options, lacking)


def _checked(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """xLLM aborts on some wrong values, and takes others for something else."""
    for name in _REFUSED.keys() & options.keys():
        raise UnsupportedError(f"the xllm backend does not take {name}: {_REFUSED[name]}")
    check_options("xllm", options, {"max_num_seqs", *defaults} - _REFUSED.keys())
    checked: dict[str, Any] = {}
    for name, value in options.items():
        if name == "max_num_seqs":
            checked["max_seqs_per_batch"] = checks.integer(name, value, low=1)
        elif isinstance(defaults[name], bool):
            checked[name] = checks.flag(name, value)
        elif isinstance(defaults[name], int):
            checked[name] = checks.integer(name, value, low=min(defaults[name], 1))
        elif name == "max_memory_utilization":
            checked[name] = checks.number(name, value, low=0, high=1, open_low=True)
        else:
            checked[name] = str(value) if isinstance(value, Path) else checks.label(name, value)
    if checked.get("draft_model") == "self":
        raise UnsupportedError('the xllm backend cannot take draft_model="self", which only the native backend has')
    if "draft_model" in checked and not checked.get("num_speculative_tokens"):
        raise InvalidRequestError("draft_model has no effect without num_speculative_tokens")
    needs_no_draft = checked.get("speculative_algorithm") == "Suffix"
    if "num_speculative_tokens" in checked and "draft_model" not in checked and not needs_no_draft:
        raise InvalidRequestError("num_speculative_tokens has no effect without draft_model")
    if "draft_devices" in checked and "draft_model" not in checked:
        raise InvalidRequestError("draft_devices has no effect without draft_model")
    count = len(checked["devices"].split(","))
    for name in ("dp_size", "ep_size"):
        if count % checked.get(name, 1):
            raise InvalidRequestError(f"{name}={checked[name]} does not divide devices={checked['devices']!r}")
    return checked


def _with_saved_dtype(request: ModelRequest) -> ModelRequest:
    """`auto` would otherwise go by this machine's CPU."""
    if request.dtype != "auto" or isinstance(request.model, nn.Module):
        return request
    with loading.reading_model(name := loading.place_of(request.model)):
        trusted = request.trust_remote_code
        config = transformers.AutoConfig.from_pretrained(adapter_base(name) or name, trust_remote_code=trusted)
    return replace(request, dtype=loading.saved_dtype(config, torch.device("meta")))


def _lacking(
    checkpoint: Checkpoint, options: dict[str, Any], defaults: dict[str, Any], kind: str
) -> dict[Capability, str]:
    lacking = USUALLY_LACKING | {
        Capability.STREAMING: "xLLM returns whole answers",
        Capability.ABORT: "xLLM cannot stop a request",
        Capability.SEED: "xLLM takes none",
        Capability.LOGIT_BIAS: "xLLM takes none",
        Capability.CONSTRAINTS: "xLLM takes none",
        Capability.REASONING_BUDGET: "xLLM takes none",
        Capability.SAMPLING_MASK: "xLLM returns none",
        **dict.fromkeys([Capability.SCORE, Capability.SCORE_TOP_LOGPROBS], "xLLM gives no logprobs of a prompt"),
    }
    if checkpoint.info.vision is None or checkpoint.config.model_type not in IMAGE_MODEL_TYPES:
        lacking[Capability.IMAGES] = f"it takes them for the model types {', '.join(IMAGE_MODEL_TYPES)}"
    obstacles = {
        "this release of xLLM has no update_weights": "enable_sleep_mode" not in defaults,
        "xLLM cannot reload a vision-language model": kind == "vlm",
        "xLLM cannot reload with speculative decoding": options.get("num_speculative_tokens"),
        "the checkpoint is quantised": checkpoint.is_quantised,
        "it needs enable_sleep_mode": not options.get("enable_sleep_mode", True),
    }
    if why := next(filter(obstacles.get, obstacles), None):
        lacking |= dict.fromkeys((Capability.WEIGHT_UPDATE, Capability.SLEEP), why)
    return lacking

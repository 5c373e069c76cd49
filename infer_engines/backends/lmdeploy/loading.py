"""From the arguments of `load_engine` to a running LMDeploy."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from infer_engines import checks, devices
from infer_engines.backends.base import ModelRequest, check_options
from infer_engines.backends.external import limits, memory
from infer_engines.backends.external.backend import apply_patches, starting
from infer_engines.backends.external.checkpoint import Checkpoint, open_checkpoint
from infer_engines.backends.lmdeploy import pytorch, support, turbomind, turbomind_updates
from infer_engines.backends.lmdeploy.backend import LmdeployBackend
from infer_engines.backends.lmdeploy.driver import Driver
from infer_engines.backends.lmdeploy.support import RELEASES
from infer_engines.backends.lmdeploy.thread import EventThread, ProcessLock
from infer_engines.devices import resolve_device
from infer_engines.errors import BackendUnavailableError, InvalidRequestError, UnsupportedError
from infer_engines.protocol import Capability

ENGINES = ("pytorch", "turbomind")

_PATCHES = {
    "pytorch": (
        "lmdeploy-single-device-reload",
        "lmdeploy-own-generator",
        "lmdeploy-vision-activation",
        "lmdeploy-scoring",
    ),
    "turbomind": ("turbomind-devices-and-reload", "turbomind-repeated-reloads", "turbomind-rebuilds"),
}
_OURS = ("engine", "devices", "max_num_seqs")
_MAX_DEVICES = 64
_DEVICE_TYPES = {"npu": "ascend"}

_REFUSED = {
    "max_batch_size": "pass max_num_seqs",
    "session_len": "pass max_model_len",
    "device_type": "pass device",
    "device_num": "pass devices",
    "adapters": "load a PEFT checkpoint, or merge an adapter with update_weights",
    "logprobs_mode": "each request chooses its own",
    **dict.fromkeys(("revision", "hf_overrides"), "swiftlite would not see the same model, so pass a folder"),
    **dict.fromkeys(("nnodes", "node_rank", "dist_init_addr"), "it runs on one machine"),
    **dict.fromkeys(
        ("distributed_executor_backend", "enable_mp_engine", "mp_engine_backend", "role", "kv_transfer_config"),
        "it runs the engine in this process",
    ),
    **dict.fromkeys(("empty_init", "thread_safe"), "it sees to that itself"),
    **dict.fromkeys(("enable_return_routed_experts", "enable_transfer_obj_ref"), "a response has no place for that"),
}


def load(
    request: ModelRequest, *, engine: str | None = None, devices: object = None, **options: Any
) -> LmdeployBackend:
    """`options` are `max_num_seqs` and the fields of that engine's config."""
    with open_checkpoint(request, "lmdeploy") as checkpoint:
        if engine is None:  # by the release, whatever happens to be importable
            engine = "pytorch" if RELEASES.is_in(support.PYTORCH) else "turbomind"
        _import(checks.one_of("engine", engine, ENGINES))
        support.check_config(checkpoint, engine)
        indices = device_indices(devices, checkpoint, request, options)
        device = checkpoint.device if devices is None else torch.device(checkpoint.device.type, indices[0])
        if engine == "pytorch":
            config = pytorch_config(checkpoint, request, options, indices)
            lacking = pytorch.lacking_for(checkpoint, config)
            limits.check_first_update(checkpoint, "lmdeploy", lacking.get(Capability.WEIGHT_UPDATE))
            make_driver = partial(pytorch.PytorchDriver, checkpoint, request, config, device)
            return _start(checkpoint, request, EventThread(device, ProcessLock().held), make_driver)
        config = turbomind_config(checkpoint, request, options, indices)
        lacking = turbomind.lacking_for(checkpoint, config)
        limits.check_first_update(checkpoint, "lmdeploy", lacking.get(Capability.WEIGHT_UPDATE))
        _check_remote_code(checkpoint, request)
        make_turbomind = partial(turbomind_updates.driver_class(), checkpoint, request, config, indices)
        return _start(checkpoint, request, EventThread(device), make_turbomind)


def probe() -> str:
    """What the installed release can do here."""
    RELEASES.require()
    if (device := resolve_device("auto")).type == "cpu":
        raise BackendUnavailableError(
            "the lmdeploy backend is not available: it needs an accelerator, and torch sees none"
        )
    found, errors = [], []
    for engine in ENGINES if device.type == "cuda" else ENGINES[:1]:
        try:
            _import(engine)
        except BackendUnavailableError as error:
            errors.append(error)
            continue
        lacking = turbomind.lacking() if engine == "turbomind" else {}
        optional = {"weight updates": Capability.WEIGHT_UPDATE, "sleep": Capability.SLEEP}
        features = ["streaming", "abort", "seeds", "score"]
        features += [name for name, capability in optional.items() if capability not in lacking]
        found.append(f"{engine} on {device.type}: {', '.join(features)}")
    if not found:
        raise errors[-1]
    return "; ".join(found)


def _import(engine: str) -> None:
    version = RELEASES.require()
    if engine == "pytorch" and not RELEASES.is_in(support.PYTORCH):
        raise BackendUnavailableError(
            f'the lmdeploy backend cannot run engine="pytorch" on lmdeploy {version}: use engine="turbomind", '
            f"or `pip install 'lmdeploy{support.PYTORCH},{RELEASES.tested}'`"
        )
    with RELEASES.importing(), _logging_kept():
        (pytorch if engine == "pytorch" else turbomind).import_engine()
    apply_patches(*_PATCHES[engine])


@contextlib.contextmanager
def _logging_kept() -> Iterator[None]:
    """As it is imported, LMDeploy mutes the caller's root handlers and starts logging every request to stdout."""
    is_first, levels = "lmdeploy" not in sys.modules, {handler: handler.level for handler in logging.root.handlers}
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)
        if is_first:
            logging.getLogger("lmdeploy").setLevel(logging.WARNING)


def _check_remote_code(checkpoint: Checkpoint, request: ModelRequest) -> None:
    has_code = getattr(checkpoint.config, "auto_map", None)
    if has_code and not request.trust_remote_code and not RELEASES.is_in(support.ASKS_TO_TRUST_CODE):
        raise UnsupportedError(
            f"lmdeploy {RELEASES.require()} always runs a checkpoint's own code, so the lmdeploy backend needs "
            "trust_remote_code=True for this one"
        )


def _start(
    checkpoint: Checkpoint, request: ModelRequest, thread: EventThread, make_driver: Callable[[], Driver]
) -> LmdeployBackend:
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(thread.close)
        support.check_complete(checkpoint)
        with starting("LMDeploy", SystemExit):  # it exits on a model or a setting that it cannot run
            driver = thread.call(make_driver)
        cleanup.callback(thread.call, driver.close)
        thread.call(partial(driver.check_model, checkpoint))
        if driver.max_model_len < (request.max_model_len or 2):
            raise UnsupportedError(
                f"the KV cache of the lmdeploy backend holds only {max(driver.max_model_len, 0)} tokens: "
                "lower max_model_len, or raise cache_max_entry_count"
            )
        backend = LmdeployBackend(checkpoint, driver, thread)
        cleanup.pop_all()
    return backend


def device_indices(chosen: object, checkpoint: Checkpoint, request: ModelRequest, options: dict[str, Any]) -> list[int]:
    """Without `devices`, as many as the parallelism needs, counting up from `device`."""
    first = checkpoint.device.index or 0
    if chosen is None:
        count = checks.integer("tp", options.get("tp", 1), 1, _MAX_DEVICES)
        indices = list(range(first, first + count * checks.integer("dp", options.get("dp", 1), 1, _MAX_DEVICES)))
    else:
        indices = [checks.integer("devices", index, low=0) for index in checks.sized("devices", chosen, _MAX_DEVICES)]
        if not indices or len(set(indices)) < len(indices):
            raise checks.refusal("devices", "a list of different device numbers", chosen)
        if ":" in str(request.device) and first != indices[0]:
            raise InvalidRequestError(f"device={str(request.device)!r} is not the first of devices={indices}")
    if checkpoint.device.type != "cpu":
        for index in indices:
            devices.resolve_device(f"{checkpoint.device.type}:{index}")
    elif chosen is not None:
        raise UnsupportedError("the lmdeploy backend takes devices= only for accelerators, and the device is the CPU")
    return indices


def pytorch_config(checkpoint: Checkpoint, request: ModelRequest, options: dict[str, Any], indices: list[int]) -> Any:
    from lmdeploy.messages import PytorchEngineConfig

    if len(indices) > 1 or any(options.get(name, 1) != 1 for name in ("tp", "dp", "ep")):
        raise UnsupportedError(
            "the lmdeploy backend runs the PyTorch engine on one device, so tp, dp, ep and several devices need "
            'engine="turbomind"'
        )
    fixed = {
        "session_len": checkpoint.info.max_model_len,
        "device_type": _DEVICE_TYPES.get(checkpoint.device.type, checkpoint.device.type),
        "distributed_executor_backend": "uni",
    }
    return _config(PytorchEngineConfig, checkpoint, request, options, fixed)


def turbomind_config(checkpoint: Checkpoint, request: ModelRequest, options: dict[str, Any], indices: list[int]) -> Any:
    from lmdeploy.messages import TurbomindEngineConfig
    from lmdeploy.utils import is_bf16_supported

    if checkpoint.device.type != "cuda":
        raise UnsupportedError(
            f"the lmdeploy backend runs TurboMind only on CUDA, so not on device={checkpoint.device}"
        )
    if options.get("enable_prefix_caching"):
        raise UnsupportedError("the lmdeploy backend refuses enable_prefix_caching on TurboMind, which cannot flush it")
    with devices.activate(torch.device("cuda", indices[0])):
        would_use_float16 = checkpoint.dtype == torch.bfloat16 and not is_bf16_supported()
    if would_use_float16:
        raise UnsupportedError('the lmdeploy backend cannot run dtype=bfloat16 on this device: pass dtype="float16"')
    replicas = checks.integer("dp", options.get("dp", 1), low=1)
    tp = options.get("tp", max(len(indices) // replicas, 1))
    if tp * replicas != len(indices):
        raise InvalidRequestError(f"tp={tp} and dp={replicas} do not fit devices={indices}")
    fixed = {"tp": tp, "session_len": checkpoint.info.max_model_len + 1}  # some releases stop one short of it
    return _config(TurbomindEngineConfig, checkpoint, request, options, fixed)


def _config(
    kind: Any, checkpoint: Checkpoint, request: ModelRequest, options: dict[str, Any], fixed: dict[str, Any]
) -> Any:
    for name in _REFUSED.keys() & options.keys():
        raise UnsupportedError(f"the lmdeploy backend does not take {name}: {_REFUSED[name]}")
    check_options("lmdeploy", options, {*_OURS, *(field.name for field in dataclasses.fields(kind))} - _REFUSED.keys())
    weight_bytes = sum(tensor.nbytes for tensor in checkpoint.layout.skeleton.parameters()) // fixed.get("tp", 1)
    share = memory.share_of_free(request, checkpoint, beside_trainer=0.3, alone=0.8, weight_bytes=weight_bytes)
    fields = {"cache_max_entry_count": share} if share else {}
    fields |= options | fixed
    if (max_num_seqs := fields.pop("max_num_seqs", None)) is not None:
        fields["max_batch_size"] = checks.integer("max_num_seqs", max_num_seqs, low=1)
    dtype = checkpoint.dtype_name
    # LMDeploy's assertions often have no text, so its verdict on these two is asked for apart.
    if "device_type" in fixed and not _accepts(kind, device_type=fixed["device_type"]):
        raise UnsupportedError(
            f"the lmdeploy backend needs an accelerator, so it cannot use device={checkpoint.device}"
        )
    if not _accepts(kind, dtype=dtype):
        raise UnsupportedError(f'the lmdeploy backend cannot run dtype={dtype}: pass dtype="bfloat16" or "float16"')
    try:
        return kind(dtype=dtype, **fields)
    except (AssertionError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"LMDeploy refuses the options {options}: {error}") from error


def _accepts(kind: Any, **fields: Any) -> bool:
    try:
        kind(**fields)
    except (AssertionError, ValueError):
        return False
    return True

"""Each of ms-swift's engines, as the keywords that are its own, and ms-swift's names for our patches."""

import contextlib
from collections.abc import Mapping
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.patching import patches
from swiftlite.compat.engine import InferEngine
from swiftlite.compat.refusals import refusal, without

_NATIVE_LACKS = {
    "attn_impl": "the native engine has its own attention",
    **dict.fromkeys(("experts_impl", "quantization_config", "model_kwargs"), "load the module yourself and pass that"),
}


class TransformersEngine(InferEngine):
    """The native engine."""

    def __init__(self, model: Any, *, max_batch_size: int = 0, device_map: Any = None, **options: Any) -> None:
        options = without(options, _NATIVE_LACKS)
        batch = max(checks.integer("max_batch_size", max_batch_size, low=-1), 0) or None
        super().__init__(model, "native", _merged(options, {"max_num_seqs": batch, "device": _device(device_map)}))


PtEngine = TransformersEngine


class VllmEngine(InferEngine):
    """Blocking, streaming and async calls all work, whatever `use_async_engine` is."""

    def __init__(
        self,
        model_id_or_path: Any,
        *,
        use_async_engine: bool = False,
        engine_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        from infer_engines.backends.vllm.support import LEGACY, RELEASES

        options = without(_merged(options, engine_kwargs), {"reasoning_parser": "the reasoning stays in the text"})
        if options.get("adapters"):
            options["enable_lora"] = True
        if not RELEASES.is_in(LEGACY):  # that release has only the sampled ones
            options.setdefault("logprobs_mode", "raw_logprobs")
        is_raw = options.get("logprobs_mode") == "raw_logprobs"
        seed = options.pop("seed", None)  # vLLM's own would go unused, since each request has one
        super().__init__(model_id_or_path, "vllm", options, logprobs_mode="raw" if is_raw else "sampled", seed=seed)


class LmdeployEngine(InferEngine):
    def __init__(
        self,
        model_id_or_path: Any,
        *,
        session_len: int | None = None,
        vision_batch_size: int = 1,
        engine_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if vision_batch_size != 1:
            raise refusal("vision_batch_size", "swiftlite prepares the images, and not LMDeploy")
        options = _merged(options, engine_kwargs, {"max_model_len": session_len})
        batch = options.pop("max_batch_size", None)
        options = _merged(options, {"max_num_seqs": batch})
        if options.get("tp", 1) != 1:
            options.setdefault("engine", "turbomind")  # the other runs on one device
        super().__init__(model_id_or_path, "lmdeploy", options, logprobs_mode="sampled")


class SglangEngine(InferEngine):
    def __init__(
        self,
        model_id_or_path: Any,
        *,
        context_length: int | None = None,
        engine_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        options = _merged(options, engine_kwargs, {"max_model_len": context_length})
        batch = options.pop("max_running_requests", None)
        options = _merged(options, {"max_num_seqs": batch})
        super().__init__(model_id_or_path, "sglang", options, logprobs_mode="temperature")


def _merged(*groups: Mapping[str, Any] | None) -> dict[str, Any]:
    """Without the options that are None, which ms-swift passes for a default."""
    merged: dict[str, Any] = {}
    for group in groups:
        for name, value in (group or {}).items():
            if value is not None and merged.setdefault(name, value) != value:
                raise InvalidRequestError(f"{name} is given twice, as {merged[name]!r} and as {value!r}")
    return merged


def _device(device_map: Any) -> Any:
    places = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    if len(places) != 1 or places & {"balanced", "balanced_low_0", "sequential", "disk"}:
        raise refusal("this device_map", "the native engine runs on one device")
    if isinstance(place := places.pop(), int):
        from infer_engines.devices import resolve_device

        return f"{resolve_device('auto').type}:{place}"
    return place


# Each of these does nothing where its package is absent or does not need it.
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

"""Patches to vllm-ascend, from the first release that the vLLM backend runs on."""

from typing import Any

from .patch import Function, Patch, around

_WORKER = "vllm_ascend.worker.worker:NPUWorker"
# vllm-ascend replaces parts of vLLM, and its worker must be imported after that, as it is when vLLM starts.
_START_UP = ("vllm.platforms:current_platform", "vllm_ascend.patch.platform")


@around
def _on_its_own_npu(method: Function, worker: Any, *arguments: Any, **options: Any) -> Any:
    """`torch.npu.mem_get_info()` stays as it is, since a trainer on another NPU calls it too."""
    import torch_npu

    with torch_npu.npu.device(worker.device):
        return method(worker, *arguments, **options)


@around
def _keeping_the_experts(wake_up: Function, worker: Any, *arguments: Any, **options: Any) -> Any:
    """Upstream swaps them for transposed views. Neither the kernels nor vLLM's layerwise reload can take those."""
    experts = [
        (layer, name, parameter)
        for layer in worker.model_runner.model.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if name.startswith(("w13_weight", "w2_weight"))
    ]
    try:
        return wake_up(worker, *arguments, **options)
    finally:
        for layer, name, parameter in experts:
            setattr(layer, name, parameter)


@around
def _defaulting_to_no_nz(check_and_update_config: Function, cls: type, vllm_config: Any) -> Any:
    vllm_config.additional_config = {"weight_nz_mode": 0, **(vllm_config.additional_config or {})}
    return check_and_update_config(cls, vllm_config)


@around
def _routing_with_torch_npu(route: Function, hidden_states: Any, topk_ids: Any, **options: Any) -> Any:
    """The very call that upstream makes from 0.25.1 on. Quantised experts keep the custom operator."""
    import torch_npu

    if options.get("scale") is not None or options.get("quant_mode", -1) != -1:
        return route(hidden_states, topk_ids, **options)
    options.pop("act_quant_type", None)
    defaults = {"expert_tokens_num_type": 1, "expert_tokens_num_flag": True, "quant_mode": -1}
    return torch_npu.npu_moe_init_routing_v2(hidden_states, topk_ids, **defaults | options)


@around
def _without_experts(get_supported_lora_modules: Function, model: Any) -> list[str]:
    experts = {name.rpartition(".")[2] for name, layer in model.named_modules() if hasattr(layer, "w13_weight")}
    return [name for name in get_supported_lora_modules(model) if name not in experts]


@around
def _splitting_qkv(set_lora: Function, layer: Any, index: int, lora_a: Any, lora_b: Any) -> Any:
    """Qwen3.5's `in_proj_qkvz` has the slices q, k, v and z, and gets one LoRA for the first three and one for z."""
    if isinstance(lora_b, list) and (len(lora_b), layer.n_slices) == (2, 4):
        # The one that vLLM warms up with is all zeros, and has the wrong shapes.
        qkv, z = (None if up is None or not up.any() else up for up in lora_b)
        parts = [None] * 3 if qkv is None else qkv.split(layer.base_layer.output_sizes[:3])
        lora_a, lora_b = [*[lora_a[0]] * 3, lora_a[1]], [*parts, z]
    return set_lora(layer, index, lora_a, lora_b)


PATCHES = (
    Patch(
        name="ascend-expert-layout",
        package="vllm-ascend",
        versions=">=0.18,<0.26",
        reason="waking up transposes the weights of MoE experts, so that generating and reloading both go wrong",
        needs=_START_UP,
        wraps={f"{_WORKER}.wake_up": _keeping_the_experts},
    ),
    Patch(
        name="ascend-own-device",
        package="vllm-ascend",
        versions=">=0.18",
        reason="profiling, sleep and waking ask the calling thread's NPU about its memory, and not the engine's",
        needs=_START_UP,
        wraps={
            f"{_WORKER}.{method}": _on_its_own_npu
            for method in ("determine_available_memory", "compile_or_warm_up_model", "sleep", "wake_up")
        },
    ),
    Patch(
        name="ascend-nz-variable",
        package="vllm-ascend",
        versions=">=0.18,<0.27",
        reason="weights in the NZ format can lose precision when they are reloaded, and cannot be woken",
        environment={"VLLM_ASCEND_ENABLE_NZ": "0"},
    ),
    Patch(
        name="ascend-nz-config",
        package="vllm-ascend",
        versions=">=0.27",
        reason="weights in the NZ format can lose precision when they are reloaded, and cannot be woken",
        needs=_START_UP[:1],
        wraps={"vllm_ascend.platform:NPUPlatform.check_and_update_config": _defaulting_to_no_nz},
    ),
    Patch(
        name="ascend-expert-routing",
        package="vllm-ascend",
        versions=">=0.18,<0.25",
        reason="the custom operator that routes tokens to unquantised experts can fail late, and hang the stream",
        needs=(*_START_UP, "torch_npu:npu_moe_init_routing_v2"),
        wraps={"vllm_ascend.device.device_op:BaseDeviceAdaptor.npu_moe_init_routing": _routing_with_torch_npu},
    ),
    Patch(
        name="ascend-expert-lora",
        package="vllm-ascend",
        versions=">=0.18,<0.23",
        reason="with enable_lora, vLLM builds CUDA kernels for the experts of a MoE model, which then cannot start",
        needs=_START_UP,
        wraps={"vllm.lora.model_manager:get_supported_lora_modules": _without_experts},
    ),
    Patch(
        name="ascend-packed-lora",
        package="vllm-ascend",
        versions=">=0.18,<0.19",
        reason="with enable_lora, Qwen3.5 cannot start: its linear attention gets two LoRAs for four slices",
        needs=_START_UP,
        wraps={"vllm.lora.layers.column_parallel_linear:MergedColumnParallelLinearWithLoRA.set_lora": _splitting_qkv},
    ),
)

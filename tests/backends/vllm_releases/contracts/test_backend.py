"""What the vLLM backend uses, against the published wheels."""

import ast
import functools
from pathlib import Path

import pytest

from infer_engines.backends.vllm import determinism, legacy, loading, requests, speculation
from patches.patch import in_range
from tests.backends.vllm_releases.contracts.releases import ASCEND, LEGACY, RECENT, ascend, vllm
from tests.backends.vllm_releases.contracts.uses import keys_in, uses_in

BACKEND = Path(loading.__file__).parent
TRANSFER = "vllm.distributed.weight_transfer"
HCCL = "vllm_ascend.distributed.weight_transfer.hccl_engine"

# The class of each of vLLM's objects, by what our source calls it.
CONFIGS = {
    "config": "vllm.config:VllmConfig",
    "vllm_config": "vllm.config:VllmConfig",
    "cache_config": "vllm.config:CacheConfig",
    "device_config": "vllm.config:DeviceConfig",
    "lora_config": "vllm.config:LoRAConfig",
    "model_config": "vllm.config:ModelConfig",
    "parallel": "vllm.config:ParallelConfig",
    "parallel_config": "vllm.config:ParallelConfig",
    "scheduler_config": "vllm.config:SchedulerConfig",
    "skeleton.config": None,  # transformers'
}
RECENT_CLASSES = CONFIGS | {
    **dict.fromkeys(["platform", "_platform()", "current_platform"], "vllm.platforms.interface:Platform"),
    **dict.fromkeys(["engine", "_engine"], "vllm.v1.engine.llm_engine:LLMEngine"),
    **dict.fromkeys(["core", "engine_core.engine_core"], "vllm.v1.engine.core:EngineCore"),
    **dict.fromkeys(["get_tp_group()", "_WORLD"], "vllm.distributed.parallel_state:GroupCoordinator"),
    "_engine.engine_core": "vllm.v1.engine.core_client:InprocClient",
    "input_processor": "vllm.v1.engine.input_processor:InputProcessor",
    "renderer": "vllm.renderers.base:BaseRenderer",
    "media": "vllm.config:MultiModalConfig",
    "_processor": "vllm.multimodal.processing:BaseMultiModalProcessor",
    "_processor.info": "vllm.multimodal.processing:BaseProcessingInfo",
    "theirs": "vllm.multimodal.inputs:MultiModalFieldElem",
    "place": "vllm.multimodal.inputs:PlaceholderRange",
    "model_executor": "vllm.v1.executor.multiproc_executor:MultiprocExecutor",
    "_scheduler": "vllm.v1.core.sched.scheduler:Scheduler",
    "encoder_cache_manager": "vllm.v1.core.encoder_cache_manager:EncoderCacheManager",
    "kv_cache_manager": "vllm.v1.core.kv_cache_manager:KVCacheManager",
    "pool": "vllm.v1.core.block_pool:BlockPool",
    "worker": "vllm.v1.worker.gpu_worker:Worker",
    "result": "vllm.outputs:RequestOutput",
    "completion": "vllm.outputs:CompletionOutput",
    "entry": "vllm.logprobs:Logprob",
    "_group": "vllm.distributed.device_communicators.pynccl:PyNcclCommunicator",
    "lora_manager": "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager",
    "_adapter_manager": "vllm.lora.model_manager:LRUCacheLoRAModelManager",
}
# Only its CPU worker runs in the tests, so these are the GPU's.
LEGACY_CLASSES = CONFIGS | {
    **dict.fromkeys(["engine", "_engine"], "vllm.engine.llm_engine:LLMEngine"),
    "model": "vllm.config:ModelConfig",
    **dict.fromkeys(["scheduler", "_scheduler"], "vllm.core.scheduler:Scheduler"),
    "CuMemAllocator.instance": "vllm.device_allocator.cumem:CuMemAllocator",
    "worker": "vllm.worker.worker:Worker",
    "model_runner": "vllm.worker.model_runner:ModelRunner",
    "lora_manager": "vllm.lora.worker_manager:LRUCacheWorkerLoRAManager",
    "manager": "vllm.lora.models:LRUCacheLoRAModelManager",
}

# Where our source asks whether a symbol is there. Each is checked in these releases, and must be absent in the others.
ONLY_IN = {
    "vllm.model_executor.model_loader:reload.finish_reload": ">=0.34",
    "vllm.model_executor.model_loader:reload.start_reload": ">=0.34",
    f"{TRANSFER}.nccl_engine:NCCLWeightTransferEngine.trainer_init": "<0.27",
    f"{TRANSFER}.nccl_common:trainer_init": ">=0.25",
    "vllm.distributed.device_communicators.pynccl:PyNcclCommunicator.destroy": ">=0.19",
    "vllm.config:ParallelConfig.assigned_physical_gpu_ids": ">=0.24",
    "vllm:EngineArgs.device_ids": ">=0.24",
    "vllm:envs.disable_envs_cache": ">=0.18",
    "vllm:envs.VLLM_BATCH_INVARIANT": ">=0.19",
    "vllm.v1.attention.backend:AttentionBackend.supports_batch_invariance": determinism._CHECKS_ATTENTION,
    "vllm.platforms.interface:Platform.uses_standalone_cpu_model_runner": ">=0.34",
    "vllm.sampling_params:SamplingParams._validate_spec_decode": "<" + speculation._TAKES_MIN_P_AND_BIAS[2:],
    "vllm.config:SpeculativeConfig.method": ">=0.18",
    "vllm:envs.VLLM_RELOAD_MODE": ">=0.34",
    f"vllm:EngineArgs.{loading._EXTENSIBLE_CACHE}": ">=0.34",
    "vllm.v1.engine.core_client:InprocClient._finalizer": ">=0.31",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.reset_lora_state": ">=0.27,<0.35",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.on_target_weights_replaced": ">=0.35",
    "vllm.platforms.interface:Platform.is_sleep_mode_available": ">=0.18",
    "vllm.config:ModelConfig.using_transformers_backend": ">=0.18",
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor.is_failed": ">=0.18",  # other executors lack it
}


@functools.cache
def uses(*, legacy=False):
    files = [file for file in BACKEND.glob("*.py") if file.name.startswith("legacy") == legacy]
    found = [use for file in files for use in uses_in(file, LEGACY_CLASSES if legacy else RECENT_CLASSES)]
    # There the same names stand for other objects.
    not_vllms = [("transfer:transfer_for", "VllmConfig.backend"), ("legacy:save_constants", "ModelConfig")]
    return [use for use in found if not any(use.place == place and name in use.symbol for place, name in not_vllms)]


def assert_hold(source, chosen):
    failures = set()
    for use in chosen:
        try:
            use.check(source)
        except AssertionError as error:
            failures.add(f"{use.place}: {error}")
    assert not failures, "\n".join(sorted(failures))


def test_the_wheels_are_the_ends_of_the_backends_ranges():
    assert loading.RELEASES.ranges == (f">={LEGACY},<0.7.4", f">={RECENT[0].removesuffix('.0')}")
    assert f"{loading._BUCKETED_TRANSFER[2:]}.0" in RECENT


def test_each_class_that_is_named_above_has_uses():
    """Or a renamed variable would take its object out of the checks."""
    used = {use.symbol.rpartition(".")[0] for use in uses() + uses(legacy=True)}
    assert {*RECENT_CLASSES.values(), *LEGACY_CLASSES.values()} - used == {None}


@pytest.mark.parametrize("version", RECENT)
def test_symbols_and_calls(version):
    ours = [use for use in uses() if not use.symbol.startswith("vllm_ascend")]
    assert_hold(vllm(version), [use for use in ours if in_range(version, ONLY_IN.get(use.symbol, ""))])


def test_symbols_and_calls_of_the_legacy_release():
    assert_hold(vllm(LEGACY), uses(legacy=True))
    vllm(LEGACY).assert_binds("vllm.worker.worker:Worker.wake_up")
    vllm(LEGACY).assert_binds("vllm.worker.worker:Worker.sleep", 0, ["level"])


@pytest.mark.parametrize("version", RECENT)
def test_symbols_that_only_some_releases_have(version):
    present = {symbol for symbol in ONLY_IN if vllm(version).has(symbol)}
    assert present == {symbol for symbol, versions in ONLY_IN.items() if in_range(version, versions)}


def test_each_name_that_our_source_asks_for_is_checked():
    asking = ("getattr", "hasattr", "_call_if_there")
    trees = [ast.parse(file.read_text()) for file in BACKEND.glob("*.py") if not file.name.startswith("legacy")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    asks = [call.args for call in calls if ast.unparse(call.func) in asking]
    names = {getattr(name, "value", None) for owner, name, *_ in asks if not ast.unparse(owner).startswith("torch")}
    elsewhere_in_this_file = {
        "weight_transfer_config",
        "packed_modules_mapping",
        "hf_to_vllm_mapper",
        "orig_to_new_prefix",
        "_refresh_after_weight_update",
        "close",
    }
    unchecked = names - {None} - {symbol.rpartition(".")[2] for symbol in ONLY_IN} - elsewhere_in_this_file
    assert not unchecked, "add these to ONLY_IN, or a release that renames one would skip it silently"


@pytest.mark.parametrize("version", RECENT)
def test_prompt_with_images(version):
    source = vllm(version)
    source.assert_binds("vllm.multimodal.processing:BaseMultiModalProcessor.__call__", 1, ["mm_items"])
    source.find("vllm.model_executor.models.utils:WeightsMapper.orig_to_new_prefix")
    kinds = ["vllm.inputs.engine:MultiModalInput", "vllm.multimodal.inputs:MultiModalInputs"]
    kind = next(filter(source.has, kinds))
    for key in keys_in(BACKEND / "images.py", "Images") - {"image", "do_resize"}:  # a modality, a processor option
        source.find(f"{kind}.{key}")


@pytest.mark.parametrize("version", RECENT)
def test_engine_arguments_and_sampling_parameters(version):
    source = vllm(version)
    arguments = keys_in(BACKEND / "loading.py", "_defaults", "_fixed", "_for_images", "_for_constraints")
    arguments |= loading._RESERVED
    source.assert_binds("vllm:EngineArgs", 0, arguments, partial=True)
    fields = keys_in(BACKEND / "requests.py", "to_sampling_params", "whole_distribution") | requests.SCORING.keys()
    source.assert_binds("vllm.sampling_params:SamplingParams", 0, fields)
    assert {"enable_sleep_mode", "max_model_len"} <= arguments
    assert {"seed", "prompt_logprobs"} <= fields
    assert all(repr(mode) in source.find("vllm.config.model:LogprobsMode").text for mode in loading._LOGPROBS_MODES)
    assert "ge=-1" in source.find("vllm.config:ModelConfig.max_model_len").text
    source.find("vllm.model_executor.models.llama:LlamaForCausalLM.packed_modules_mapping")
    source.find("vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA.base_layer")
    source.find("vllm.envs:VLLM_ENABLE_V1_MULTIPROCESSING")


@pytest.mark.parametrize("version", RECENT)
def test_speculative_decoding(version):
    source = vllm(version)
    fields = keys_in(BACKEND / "speculation.py", "engine_arguments") - {"speculative_config"}
    source.assert_binds("vllm.config:SpeculativeConfig", 0, fields, partial=True)
    assert "'draft_model'" in source.find("vllm.config.speculative:SpeculativeMethod").text
    counted = "num_draft_tokens=num_draft_tokens, num_accepted_tokens=num_accepted"
    step = source.find("vllm.v1.core.sched.scheduler:Scheduler.update_from_output").text
    assert f"self.make_spec_decoding_stats(spec_decoding_stats, {counted}" in step
    if in_range(version, speculation._LOADS_DRAFT_APART):
        loader = "vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator:StandaloneARSpeculator.load_draft_model"
        assert "get_draft_load_config" in source.find(loader).text
    else:
        assert "load_config" not in source.find("vllm.v1.spec_decode.draft_model:DraftModelProposer._get_model").text


def test_engine_arguments_of_the_legacy_release():
    arguments = keys_in(BACKEND / "loading.py", "_defaults", "_fixed") - {"weight_transfer_config"}
    arguments -= set(legacy._RECENT_DEFAULTS)
    arguments |= keys_in(BACKEND / "legacy.py", "engine_arguments") | legacy._ONLY.keys()
    vllm(LEGACY).assert_binds("vllm:EngineArgs", 0, arguments)
    for variable in legacy._REFUSED_VARIABLES:
        vllm(LEGACY).find(f"vllm.envs:{variable}")


def assert_transfers(source, worker, engines):
    """Our messages are dicts, from which vLLM builds these classes."""
    for method, count in [("init_weight_transfer_engine", 1), ("start_weight_update", 0), ("finish_weight_update", 0)]:
        source.assert_binds(f"{worker}.{method}", count)
    source.assert_binds(f"{worker}.update_weights", 1)
    source.find("vllm.config:VllmConfig.weight_transfer_config")
    assert "| str" in source.find("vllm.config:WeightTransferConfig.backend").text
    for prefix, (at_start, with_a_bucket) in engines.items():
        source.assert_binds(f"{prefix}WeightTransferInitInfo", 0, at_start)
        bucket = {*keys_in(BACKEND / "transfer.py", "_metadata"), *with_a_bucket}
        source.assert_binds(f"{prefix}WeightTransferUpdateInfo", 0, bucket)


def with_transfer(versions):
    return [version for version in versions if in_range(version, loading._BUCKETED_TRANSFER)]


@pytest.mark.parametrize("version", with_transfer(RECENT))
def test_transfer_by_nccl_and_ipc(version):
    engines = {
        f"{TRANSFER}.nccl_engine:NCCL": (keys_in(BACKEND / "transfer.py", "Broadcast"), []),
        f"{TRANSFER}.ipc_engine:IPC": ([], keys_in(BACKEND / "transfer.py", "Ipc")),
    }
    assert_transfers(vllm(version), "vllm.v1.worker.gpu_worker:Worker", engines)


@pytest.mark.parametrize("version", ["0.23.0", "0.35.0rc1"])
def test_transfer_by_hccl(version):
    source, rendezvous = ascend(version), keys_in(BACKEND / "transfer.py", "Broadcast")
    assert_transfers(source, "vllm_ascend.worker.worker:NPUWorker", {f"{HCCL}:HCCL": (rendezvous, [])})
    assert "'hccl'" in source.find("vllm_ascend.distributed.weight_transfer:register_engine").text
    ours = [use for use in uses() if use.symbol.startswith("vllm_ascend")]
    assert ours
    assert_hold(source, ours)
    keywords = rendezvous - {"rank_offset"} | {"rank", "device"}
    source.assert_binds(f"{HCCL}:HCCLWeightTransferEngine._stateless_init_process_group", 0, keywords)
    communicator = "vllm_ascend.distributed.device_communicators.pyhccl:PyHcclCommunicator"
    source.assert_binds(f"{communicator}.broadcast", 1, ["src", "stream"])
    assert source.has(f"{communicator}.close") == (version != "0.23.0")


@pytest.mark.parametrize("version", ASCEND)
def test_the_ascend_worker_has_what_we_use_of_the_gpus(version):
    source, gpus, npus = ascend(version), RECENT_CLASSES["worker"], "vllm_ascend.worker.worker:NPUWorker"
    attributes = {use.symbol.removeprefix(gpus) for use in uses() if use.symbol.startswith(f"{gpus}.")}
    for attribute in attributes - (set() if with_transfer([version]) else {".update_weights"}):
        source.find(npus + attribute)
    source.assert_binds(f"{npus}.sleep", 0, ["level"])
    source.assert_binds(f"{npus}.wake_up", 0, ["tags"])
    assert "'npu'" in source.find("vllm_ascend.platform:NPUPlatform.device_type").text
    assert source.has(f"{npus}._refresh_after_weight_update") == in_range(version, ">=0.27")
    assert "self.local_rank" in source.find(f"{npus}._init_device").text


@pytest.mark.parametrize("version", [LEGACY, *RECENT])
def test_the_device_in_the_config_becomes_the_workers(version):
    module = "vllm.executor" if version == LEGACY else "vllm.v1.executor"
    executor = vllm(version).find(f"{module}.uniproc_executor:UniProcExecutor")
    assert "device_config.device.__str__().split(':')" in executor.text


@pytest.mark.parametrize("version", [LEGACY, "0.21.0", "0.22.0", *RECENT])
def test_which_releases_scale_a_dynamic_rotary_embedding_at_every_length(version):
    rope = vllm(version).find("vllm.model_executor.layers.rotary_embedding:DynamicNTKScalingRotaryEmbedding")
    assert ("max_trained_positions" not in rope.text) == in_range(version, loading._ALWAYS_SCALES_ROPE)

"""Every symbol and signature of LMDeploy's that we use, read from the wheels at the ends of each range."""

import re

import pytest

from infer_engines.backends.lmdeploy import support as ranges
from infer_engines.backends.lmdeploy.loading import _REFUSED
from infer_engines.patching import patches
from tests.backends.contracts import Source
from tests.backends.lmdeploy import releases

in_range = patches.patch.in_range

TURBOMIND = "lmdeploy.turbomind.turbomind:TurboMind"
INSTANCE = "lmdeploy.turbomind.turbomind:TurboMindInstance"
DEPLOY = "lmdeploy.turbomind.deploy"
PYTORCH = "lmdeploy.pytorch"
ENGINE = f"{PYTORCH}.engine:Engine"
AGENT = f"{PYTORCH}.engine.model_agent.agent:BaseModelAgent"
EXECUTOR = f"{PYTORCH}.engine.executor.uni_executor:UniExecutor"
UPDATE = "lmdeploy.serve.openai.protocol:UpdateParamsRequest"

SUPPORTED = [version for version in releases.ALL if in_range(version, *ranges.RELEASES.ranges)]


def each(versions):
    return pytest.mark.parametrize(("version", "source"), [(v, v) for v in versions], indirect=["source"], ids=versions)


@pytest.fixture
def source(request):
    return Source.of("lmdeploy", request.param)


def assert_has(source, owner, names):
    for name in names.split():
        source.find(f"{owner}.{name}")


@pytest.mark.parametrize("patch", patches.lmdeploy.PATCHES, ids=lambda patch: patch.name)
def test_patch_finds_its_symbols_and_adds_only_new_ones(patch):
    versions = [version for version in releases.ALL if in_range(version, patch.versions)]
    assert len(versions) >= 2
    for source in (Source.of("lmdeploy", version) for version in versions):
        for symbol in patch.symbols:
            if symbol.endswith(":np"):
                assert "import numpy as np" in source.find(symbol.removesuffix("np")).text
            elif symbol.endswith(":torch"):
                assert "torch.randint(" in source.find(symbol.removesuffix("torch")).text
            else:
                source.find(symbol)
        for symbol in patch.adds:
            source.find(symbol.rpartition(".")[0])
            assert not source.has(symbol) or "raise NotImplementedError" in source.find(symbol).text


@each(SUPPORTED)
def test_requests(version, source):
    fields = "max_new_tokens min_new_tokens temperature top_k top_p min_p repetition_penalty stop_token_ids"
    source.assert_binds(
        "lmdeploy.messages:GenerationConfig", 0, [*fields.split(), "random_seed", "logprobs", "output_logits"]
    )
    assert_has(source, "lmdeploy.messages:EngineOutput", "status token_ids logprobs logits")
    assert_has(source, "lmdeploy.messages:ResponseType", "SUCCESS FINISH")


@each(SUPPORTED)
def test_turbomind(version, source):
    fields = ["dtype", "tp", "session_len", "max_batch_size", "cache_max_entry_count", "model_format"]
    source.assert_binds("lmdeploy.messages:TurbomindEngineConfig", 0, [*fields, "enable_prefix_caching"])
    source.assert_binds("lmdeploy.utils:is_bf16_supported")
    start = source.signature("lmdeploy.turbomind:TurboMind.from_pretrained")
    start.bind("path", engine_config=None, tokenizer=None, trust_remote_code=False)
    assert ("trust_remote_code" in start.parameters) == in_range(version, ranges.ASKS_TO_TRUST_CODE)
    source.assert_binds(f"{TURBOMIND}.create_instance")
    source.assert_binds(f"{TURBOMIND}.close")
    source.find(f"{TURBOMIND}.engine_config")

    stream = f"{INSTANCE}.async_stream_infer"
    source.assert_binds(stream, 2, ["gen_config", "stream_output"])
    source.signature(stream).bind(1, [], sequence_start=True, sequence_end=True, step=0)
    assert ("output_ids +=" not in source.find(stream).text) == in_range(version, ranges.TURBOMIND_YIELDS_DELTAS)
    source.assert_binds(f"{INSTANCE}.async_cancel", 1)
    assert source.find(f"{INSTANCE}.async_cancel").is_async

    stages = in_range(version, ranges.TURBOMIND_STAGES)
    assert source.has("lmdeploy.turbomind.checkpoint:Checkpoint") == stages
    if not stages:
        reads_them = "rope_parameters" in source.find(f"{DEPLOY}.source_model.llama:LlamaModel").text
        assert reads_them == in_range(version, ranges.TURBOMIND_READS_ROPE_PARAMETERS)

    takes_devices = source.has("lmdeploy.messages:TurbomindEngineConfig.devices")
    assert (
        takes_devices == source.has(f"{TURBOMIND}.update_params") == in_range(version, ranges.TURBOMIND_TAKES_DEVICES)
    )
    if takes_devices:  # from 0.14 it reads a queue that nothing makes
        assert source.has(f"{TURBOMIND}._update_params_que") != stages
    assert source.has(f"{TURBOMIND}.sleep") == in_range(version, ranges.TURBOMIND_SLEEPS)
    if in_range(version, ranges.TURBOMIND_SLEEPS):
        source.assert_binds(f"{TURBOMIND}.sleep", 1)
        source.assert_binds(f"{TURBOMIND}.wakeup", 1)
        source.find(f"{TURBOMIND}._engine_created")


@each(releases.BEFORE_UPDATE_PARAMS)
def test_turbomind_devices_patch(version, source):
    assert_has(source, TURBOMIND, "gpu_count model_comm model_name chat_template_name config")
    source.assert_binds(f"{TURBOMIND}._create_weight", 1)
    source.assert_binds(f"{TURBOMIND}._get_model_params", 2)
    source.assert_binds(f"{TURBOMIND}._from_hf", 0, ["model_source", "model_path", "engine_config"])
    source.assert_binds(f"{TURBOMIND}._from_workspace", 0, ["model_path", "engine_config"])
    assert ("create_nccl_params" in source.find(TURBOMIND).text) == in_range(version, "<0.7.2")
    source.assert_binds(f"{DEPLOY}.converter:get_tm_model", 4)
    source.assert_binds(f"{DEPLOY}.source_model.llama:create_loader", 2)
    assert_has(source, f"{DEPLOY}.source_model.llama:LlamaModel", "model_path readers")
    assert_has(source, f"{DEPLOY}.target_model.base:BaseOutputModel", "tm_params input_model model")
    assert_has(source, f"{DEPLOY}.config:ModelConfig", "expert_num weight_type")


@each(releases.WITH_UPDATE_PARAMS)
def test_turbomind_reloads_patch(version, source):
    assert_has(source, TURBOMIND, "model_comm _tm_model _export_iter")
    assert_has(source, INSTANCE, "tm_model _model_inst")
    assert source.find(f"{INSTANCE}.model_inst").decorators == ["property"]
    source.assert_binds(f"{TURBOMIND}._get_model_params", 2 if in_range(version, "<0.10.1") else 0)
    source.assert_binds(f"{TURBOMIND}._check_unloaded_tm_params")
    source.assert_binds(f"{TURBOMIND}.update_params", 1)
    source.find(f"{DEPLOY}.target_model.base:BaseOutputModel.tm_params")
    source.assert_binds("lmdeploy.messages:TurbomindEngineConfig", 0, ["devices", "empty_init"])
    source.assert_binds(UPDATE, 0, ["serialized_named_tensors", "finished"])


@each(releases.WITH_PYTORCH_ENGINE)
def test_turbomind_rebuilds_patch(version, source):
    checkpoint = "lmdeploy.turbomind.checkpoint"
    interface = re.findall(r"def (\w+)", source.find(f"{checkpoint}:Checkpoint").text)
    assert set(interface) <= vars(patches.turbomind_weights.MemoryCheckpoint).keys()
    for kind in ("Safetensors", "Pytorch"):
        source.find(f"{checkpoint}:{kind}Checkpoint._data")


@each(releases.WITH_PYTORCH_ENGINE)
def test_pytorch_engine(version, source):
    fields = "dtype session_len device_type distributed_executor_backend max_batch_size cache_max_entry_count"
    source.assert_binds("lmdeploy.messages:PytorchEngineConfig", 0, [*fields.split(), "model_format"])
    assert "LMDEPLOY_ENABLE_CHECK_ENV" in source.find(f"{PYTORCH}.envs:").text
    source.assert_binds(ENGINE, 2, ["trust_remote_code"])
    assert_has(source, ENGINE, "executor scheduler req_manager engine_config cache_config max_session_len _loop_main")
    for method, count in {"create_instance": 0, "close": 0, "update_params": 1, "wakeup": 1, "_add_message": 1}.items():
        source.assert_binds(f"{ENGINE}.{method}", count)
        assert not source.find(f"{ENGINE}.{method}").is_async
    source.assert_binds(f"{ENGINE}.sleep", 1)
    assert source.find(f"{ENGINE}.sleep").is_async
    assert_has(source, f"{PYTORCH}.engine.request:RequestManager", "is_loop_alive has_requests")

    instance = f"{PYTORCH}.engine.engine_instance:EngineInstance"
    source.assert_binds(f"{instance}.async_stream_infer", 2, ["gen_config"])
    source.signature(f"{instance}.async_stream_infer").bind(1, [], stream_output=True, sequence_end=True, step=0)
    source.assert_binds(f"{instance}.async_cancel", 1)
    source.assert_binds(f"{instance}.async_end", 1)

    assert_has(source, f"{PYTORCH}.paging.scheduler:Scheduler", "sessions block_trie")
    trie = f"{PYTORCH}.paging.block_trie:BlockTrie"
    source.assert_binds(f"{trie}.evict", 1)
    assert source.parameters(f"{trie}.match") == ["seq"]
    assert "return_logits" not in source.find(f"{trie}.match").text  # which lmdeploy-scoring looks at
    assert "req.data['sampling_param']" in source.find(f"{ENGINE}._add_message").text
    source.find(f"{trie}.leaves")
    assert_has(source, f"{PYTORCH}.messages:SchedulerSequence", "return_logits logical_blocks cached_tokens")
    source.find(f"{PYTORCH}.messages:SchedulerSession.sequences")
    source.find(f"{PYTORCH}.messages:SamplingParam.max_new_tokens")
    source.find(f"{PYTORCH}.block:LogicalTokenBlocks.get_real_blocks")


@each(releases.WITH_PYTORCH_ENGINE)
def test_pytorch_sampling_and_reloading(version, source):
    assert source.parameters(f"{AGENT}.async_sampling_logits") == [
        "logits",
        "inputs",
        "extra_inputs",
        "sampling_inputs",
    ]
    assert_has(source, f"{PYTORCH}.model_inputs:ModelInputs", "is_decoding is_chunk is_last_chunk")
    assert_has(source, f"{PYTORCH}.engine.logits_process:SamplingInputs", "session_ctx random_offsets")
    source.assert_binds(f"{EXECUTOR}.forward_async", 1)
    source.assert_binds(f"{EXECUTOR}.get_output_async")
    source.find(f"{EXECUTOR}.model_agent")

    source.assert_binds(UPDATE, 0, ["serialized_named_tensors", "finished"])
    source.assert_binds(f"{AGENT}.update_params", 1)
    source.assert_binds(f"{AGENT}.all_context")
    source.assert_binds(f"{AGENT}.reset_graph_runner")
    source.find(f"{AGENT}.patched_model")
    source.assert_binds(f"{PYTORCH}.backends.graph_runner:GraphRunner.get_model")
    source.assert_binds(f"{PYTORCH}.weight_loader.model_weight_loader:ModelWeightLoader._rename_weights_iterator", 2)
    source.assert_binds("lmdeploy.utils:serialize_state_dict", 1)


def test_options_that_we_refuse_are_lmdeploys():
    source = Source.of("lmdeploy", releases.ALL[-1])
    configs = [f"lmdeploy.messages:{engine}EngineConfig" for engine in ("Pytorch", "Turbomind")]
    assert _REFUSED.keys() <= {field for config in configs for field in source.parameters(config)}

"""The released import paths and signatures, and the attributes of what the calls return."""

import dataclasses
import inspect
from pkgutil import resolve_name

import pytest

import swiftlite
from swiftlite import RequestConfig, compat
from tests.release.signatures import assert_compatible, assert_has

SIGNATURES = {
    "swiftlite": {
        "load_engine": "model, backend='native', *, tokenizer=None, dtype='auto', device='auto', max_model_len=None, "
        "share_weights=None, trust_remote_code=False, replicas=None, ray_options=None, **backend_options",
        "InferRequest": "messages=None, images=(), *, prompt=None, token_ids=None, tools=None, "
        "chat_template_kwargs=None, request_id=None",
        "RequestConfig": "*, max_tokens=None, min_tokens=None, temperature=None, top_k=None, top_p=None, min_p=None, "
        "repetition_penalty=None, presence_penalty=None, frequency_penalty=None, n=1, seed=None, stop=None, "
        "stop_token_ids=(), ignore_eos=False, skip_special_tokens=True, logprobs=False, top_logprobs=None, "
        "logprobs_mode='raw', num_beams=None, length_penalty=None",
        "RequestConfig.for_rollout": "**overrides",
        "RequestConfig.to_generation_config": "model_generation_config, tokenizer",
        "AdapterRequest": "name, path=None",
        "InferResponse": "id, model, prompt_token_ids, choices, usage",
        "InferChunk": "id, model, choices, usage",
        "SyncReport": "version, tensors, bytes, seconds, skipped=(), missing=()",
        "check_parity": "engine, model, *, adapter_request=None",
        "gather_weights": "model, *, part='all'",
        "evaluate": "engine, dataset, metrics, config=None, *, columns=None, split=None, system=None, "
        "adapter_request=None",
    },
    "swiftlite.rollout": {
        "generate": "engine, prompts, config=None, *, step=0, adapter_request=None",
        "run_episodes": "engine, prompts, make_env, config=None, *, max_turns, step=0, adapter_request=None",
        "trl_rollout": "engine=None",
        "RolloutBatch": "prompt_ids, prompt_mask, completion_ids, completion_mask, logprobs, logprobs_mode, "
        "weight_versions, attention_mask, group, texts, finish_reasons, messages, model_inputs",
        "RolloutBatch.to": "device",
    },
    "swiftlite.compat": {
        "TransformersEngine": "model, *, max_batch_size=0, device_map=None, **options",
        "PtEngine": "model, *, max_batch_size=0, device_map=None, **options",
        "VllmEngine": "model_id_or_path, *, use_async_engine=False, engine_kwargs=None, **options",
        "LmdeployEngine": "model_id_or_path, *, session_len=None, vision_batch_size=1, engine_kwargs=None, **options",
        "SglangEngine": "model_id_or_path, *, context_length=None, engine_kwargs=None, **options",
        "InferEngine.infer": "infer_requests, request_config=None, metrics=None, *, use_tqdm=None, "
        "adapter_request=None",
        "InferEngine.infer_async": "infer_request, request_config=None, *, adapter_request=None, pre_infer_hook=None",
        "InferEngine.load_weights": "state_dict",
        "InferRequest": "messages, images=[], audios=[], videos=[], tools=None, objects={}, chat_template_kwargs={}",
        "RequestConfig": "max_tokens=None, temperature=None, top_k=None, top_p=None, min_p=None, "
        "repetition_penalty=None, num_beams=1, stop=[], seed=None, stream=False, logprobs=False, top_logprobs=None, "
        "prompt_logprobs=None, n=1, best_of=None, presence_penalty=0.0, frequency_penalty=0.0, length_penalty=1.0, "
        "return_details=False, structured_outputs_regex=None",
        "AdapterRequest": "name, path=None",
        "InferStats": "",
        "InferStats.compute": "",
        "get_template": "processor, default_system=None, max_length=None, *, template_type=None, agent_template=None, "
        "use_chat_template=True, template_backend='swift', response_prefix=None, enable_thinking=None, **others",
        "InferStreamer": "template, **decode_kwargs",
        "InferStreamer.get_printable_text": "raw_tokens, is_finished",
        "TokensIteratorStreamer": "",
        "LogitsStreamer": "",
        "prepare_generation_config": "model_generation_config, request_config, tokenizer",
        "patch_lmdeploy": "load_weights=False",
        "patch_npu_vllm": "vllm_device, *, colocate=False",
        "patch_vllm_memory_leak": "",
        "patch_vllm_triton_device_guard": "",
    },
    "swiftlite.evaluation.harness": {
        "SwiftliteLM": "pretrained, *, adapter_request=None, max_length=None, add_bos_token=None, "
        "prefix_token_id=None, chat_template_args=None, think_end_token=None, seed=None, batch_size=1, "
        "max_batch_size=None, **engine_options",
    },
    "patches": {"apply": "*names", "revert": "*names", "applied": "*names", "status": "", "apply_inherited": ""},
    # The rest are for writing a backend. The methods are those that examples/backend implements or calls.
    "infer_engines.backends.base": {
        "ModelRequest": "model, tokenizer, dtype, device, max_model_len, share_weights, trust_remote_code",
        "ModelInfo": "name, tokenizer, generation_config, vocab_size, max_model_len, is_encoder_decoder, "
        "unsampleable_ids",
        "GenerateJob": "token_ids, decoding, max_tokens, min_tokens, seed, *, adapter=None, images=()",
        "ScoreJob": "token_ids, start, temperature, *, adapter=None, images=()",
        "Token": "job_id, index, token_id, logprob, top_logprobs, finish_reason, cached_tokens=0",
        "Scores": "job_id, logprobs",
        "Failure": "job_id, error",
        "Backend.check": "job",
        "Backend.add": "job",
        "Backend.step": "",
        "Backend.cancel": "job_id, index=None",
        "Backend.write_weights": "weights",
        "Backend.refresh": "adapter=None",
        "Backend.flush_cache": "",
        "Backend.stats": "",
        "Backend.close": "",
    },
    "infer_engines.backends.external.backend": {"ExternalBackend": "checkpoint"},
    "infer_engines.backends.external.checkpoint": {"open_checkpoint": "request, backend"},
    "infer_engines.protocol": {"EngineStats": "running, waiting, kv_blocks_used=0, kv_blocks_total=0, preemptions=0"},
    "infer_engines.sampling.extras": {"check_extras": "job, backend"},
    "infer_engines.sampling.sampler": {
        "Sample": "job, index, token_ids",
        "Sampler": "info, device",
        "Sampler.advance": "logits, samples",
    },
}
ENGINE_METHODS = {
    "infer": "requests, config=None, *, adapter_request=None, use_tqdm=None, return_exceptions=False",
    "infer_iter": "requests, config=None, *, ordered=True, adapter_request=None, use_tqdm=None, "
    "return_exceptions=False",
    "infer_async": "request, config=None, *, adapter_request=None",
    "stream": "request, config=None, *, adapter_request=None",
    "stream_async": "request, config=None, *, adapter_request=None",
    "score": "sequences, *, start=1, temperature=1.0, adapter_request=None",
    "abort": "request_id=None",
    "update_weights": "source, *, partial=False, in_flight='wait', adapter=None, version=None",
    "update_weights_async": "source, *, partial=False, in_flight='wait', adapter=None, version=None",
    "sleep": "level=1",
    "wake_up": "",
    "flush_cache": "",
    "stats": "",
    "close": "",
}
COROUTINES = {"infer_async", "update_weights_async"}
ERRORS = "InvalidRequestError UnsupportedError WeightSyncError BackendUnavailableError EngineError"
CAPABILITIES = """STREAMING ABORT SEED LOGPROBS_RAW LOGPROBS_TEMPERATURE LOGPROBS_SAMPLED SCORE IMAGES ADAPTERS
    BEAM_SEARCH WEIGHT_UPDATE WEIGHT_READ_BACK SLEEP"""
PATCHES = """vllm-parallel-samples vllm-current-device vllm-cpu-private-noise vllm-cpu-seeded-chunks
    vllm-cpu-expert-layout ascend-own-device ascend-expert-layout ascend-nz-variable ascend-nz-config
    ascend-expert-routing ascend-expert-lora ascend-packed-lora turbomind-devices-and-reload turbomind-repeated-reloads
    lmdeploy-single-device-reload lmdeploy-own-generator lmdeploy-vision-activation"""
CHOICE = "index text finish_reason token_ids token_logprobs weight_versions logprobs"
USAGE = "prompt_tokens completion_tokens total_tokens cached_tokens"
SHORT = RequestConfig(max_tokens=2, logprobs=True)


@pytest.mark.parametrize(("module", "name"), [(module, name) for module in SIGNATURES for name in SIGNATURES[module]])
def test_signature(module, name):
    assert_compatible(resolve_name(f"{module}:{name}"), SIGNATURES[module][name])


@pytest.mark.parametrize("name", ENGINE_METHODS)
def test_engine_method(engine, name):
    assert hasattr(swiftlite.InferEngine, name)
    assert_compatible(getattr(engine, name), ENGINE_METHODS[name])
    assert inspect.iscoroutinefunction(getattr(engine, name)) == (name in COROUTINES)


def test_engine_properties(engine):
    assert_has(swiftlite.InferEngine, "tokenizer capabilities weight_version shares_weights __enter__ __exit__")
    assert isinstance(engine, swiftlite.InferEngine)
    assert isinstance(engine.weight_version, int)
    assert engine.shares_weights is False
    assert swiftlite.Capability.STREAMING in engine.capabilities
    assert_has(engine.stats(), "running waiting kv_blocks_used kv_blocks_total preemptions")


@pytest.mark.parametrize("name", ERRORS.split())
def test_error(name):
    error = getattr(swiftlite, name)("message")
    assert isinstance(error, swiftlite.SwiftliteError)
    assert error.request_id is None


def test_capabilities():
    assert_has(swiftlite.Capability, CAPABILITIES)


def test_response_and_chunk_fields(engine):
    response = dataclasses.asdict(engine.infer(["Hi"], SHORT)[0])
    chunk = dataclasses.asdict([*engine.stream("Hi", SHORT)][-1])
    for reply, message in [(response, "message"), (chunk, "delta")]:
        assert_has(reply["usage"], USAGE)
        assert_has(reply["choices"][0], CHOICE)
        assert_has(reply["choices"][0][message], "role content tool_calls")
    assert_has(response["choices"][0]["logprobs"]["content"][0], "token logprob bytes top_logprobs")


def test_parity_fields(engine, reference):
    assert_has(swiftlite.check_parity(engine, reference), "max_gap mean_gap weights_match mismatched")


def test_evaluation_fields(engine):
    result = swiftlite.evaluate(engine, [{"query": "1 + 1?", "response": "2"}], ["acc"], SHORT)
    assert_has(result, "scores total failed truncated unlabelled rows")
    assert_has(result.scores["acc"], "value low high")
    assert_has(result.rows[0], "response labels logprobs messages row finish_reason usage scores")


def test_compat_engines(checkpoint):
    for name in ["TransformersEngine", "PtEngine", "VllmEngine", "LmdeployEngine", "SglangEngine"]:
        assert issubclass(getattr(compat, name), compat.InferEngine)
    engine = compat.TransformersEngine(checkpoint, device_map="cpu")
    with engine.engine:
        assert_has(engine, "tokenizer processor template")


def test_the_harness_knows_the_model_by_name():
    model = resolve_name("swiftlite.evaluation.harness:SwiftliteLM")
    assert resolve_name("lm_eval.api.registry:get_model")("swiftlite") is model


def test_patches():
    patches = resolve_name("infer_engines.patching:patches")
    assert patches is resolve_name("patches")
    assert issubclass(patches.PatchError, Exception)
    assert_has({patch.name for patch in patches.status()}, PATCHES)
    assert_has(patches.status()[0], "name state detail")


def test_what_the_example_backend_reads(checkpoint):
    from infer_engines.backends.base import Backend, GenerateJob, ModelRequest
    from infer_engines.backends.external.backend import ExternalBackend
    from infer_engines.backends.external.checkpoint import open_checkpoint

    assert issubclass(ExternalBackend, Backend)
    assert_has({field.name for field in dataclasses.fields(GenerateJob)}, "id")
    with open_checkpoint(ModelRequest(checkpoint, None, "float32", "cpu", None, None, False), "plain") as opened:
        assert_has(opened, "place has_weights dtype device")

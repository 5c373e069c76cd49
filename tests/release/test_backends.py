"""The released backends' names and options. Those that go on to another library are that library's to keep."""

import pytest

from infer_engines.registry import find_backend
from swiftlite import BackendUnavailableError, UnsupportedError, load_engine
from tests.release.signatures import assert_compatible

# An entry point's keywords are its backend's options.
OPTIONS = {
    "native": "request, *, max_num_seqs=None, max_batch_tokens=None, kv_cache_bytes=None, kernels=None, graphs=None, "
    "pack_weights=None, overlap=None",
    "transformers": "request, *, max_num_seqs=16",
    "vllm": "request, **options",
    "lmdeploy": "request, *, engine=None, devices=None, **options",
    "sglang": "request, **options",
    "xllm": "request, *, devices=None, **options",
    "remote": "request, *, api_key=None, admin_key=None, timeout=120.0, transport='http', bucket_bytes=16 * 2**20",
}
SGLANG_OPTIONS = """max_num_seqs mem_fraction_static enable_memory_saver tp_size ep_size gpu_id_step
    disable_custom_all_reduce enable_p2p_check dist_timeout max_total_tokens page_size kv_cache_dtype cpu_offload_gb
    swa_full_tokens_ratio disable_hybrid_swa_memory max_mamba_cache_size mamba_ssm_dtype chunked_prefill_size
    max_prefill_tokens enable_mixed_chunk schedule_policy schedule_conservativeness disable_radix_cache
    radix_eviction_policy attention_backend prefill_attention_backend decode_attention_backend mm_attention_backend
    moe_runner_backend model_impl quantization enable_fp32_lm_head enable_deterministic_inference enable_torch_compile
    disable_cuda_graph disable_prefill_cuda_graph cuda_graph_max_bs_decode log_level watchdog_timeout"""


@pytest.mark.parametrize("backend", OPTIONS)
def test_options(backend):
    assert_compatible(find_backend(backend), OPTIONS[backend])


def test_sglang_options(checkpoint):
    """Their names are checked before SGLang is looked for, and this suite's environment does not have it."""
    with pytest.raises(UnsupportedError, match="no_such_option"):
        load_engine(checkpoint, "sglang", no_such_option=1)
    with pytest.raises(BackendUnavailableError):
        load_engine(checkpoint, "sglang", **dict.fromkeys(SGLANG_OPTIONS.split(), 1))

"""ms-swift's `VllmEngine` and `patch_vllm_memory_leak`, on the real engine of vLLM 0.7.3."""

import contextlib

import torch
from vllm import EngineArgs, LLMEngine
from vllm.distributed import cleanup_dist_env_and_memory

import patches
from swiftlite.compat import VllmEngine, patch_vllm_memory_leak
from tests.backends.vllm_releases.legacy.test_parallel_samples import PATCH, PROMPT, SETTINGS, drain, samples
from tests.compat.checks import assert_runs


def test_finished_samples_are_freed(checkpoint):
    patches.revert(PATCH)
    patch_vllm_memory_leak()
    engine = LLMEngine.from_engine_args(EngineArgs(checkpoint, **SETTINGS))
    engine.add_request("a", PROMPT, samples(4))
    drain(engine)
    cleanup_dist_env_and_memory()
    assert not engine.seq_id_to_seq_group


def test_the_engine_gives_this_releases_logprobs(checkpoint, reference):
    engine = VllmEngine(checkpoint, torch_dtype=torch.float32, engine_kwargs={"num_gpu_blocks_override": 512})
    with contextlib.closing(engine.engine):
        assert_runs(reference, engine, temperature=0.7)

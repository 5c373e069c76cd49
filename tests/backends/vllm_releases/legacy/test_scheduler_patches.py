"""The patches to the scheduler, on the real engine of vLLM 0.7.3. Only its native kernels are ours."""

import contextlib

import pytest
import torch
from vllm import EngineArgs, LLMEngine
from vllm.distributed import cleanup_dist_env_and_memory

import patches
from tests.backends.vllm_releases.legacy.test_parallel_samples import PROMPT, SETTINGS, drain, samples
from tests.support import models

both_ways = pytest.mark.parametrize("is_patched", [False, True])


@contextlib.contextmanager
def plain_engine(patch, is_patched, model, folder, **options):
    patches.revert(patch)  # loading our backend leaves it on
    try:
        with patches.applied(*[patch] * is_patched):
            yield LLMEngine.from_engine_args(EngineArgs(models.save(model, folder), **SETTINGS | options))
    finally:
        cleanup_dist_env_and_memory()


@both_ways
def test_preempted_request_gets_new_noise_only_with_the_patch(tmp_path, is_patched):
    flat = models.small()
    torch.nn.init.zeros_(flat.lm_head.weight)  # so the noise alone picks each token
    options = {"max_model_len": 64, "num_gpu_blocks_override": 5}
    with plain_engine("vllm-preemption", is_patched, flat, tmp_path, **options) as engine:
        for name in "ab":
            engine.add_request(name, PROMPT, samples(1, max_tokens=40))
        answers = [list(output.outputs[0].token_ids) for output in drain(engine) if output.finished]
        assert engine.scheduler[0].num_cumulative_preemption
    repeats = any(ids[:4] == ids[start : start + 4] for ids in answers for start in range(1, len(ids)))
    assert repeats != is_patched


@both_ways
def test_cache_hits_are_reported_and_forgotten_only_with_the_patch(tmp_path, is_patched):
    options = {"enable_prefix_caching": True, "max_num_seqs": 1}
    with plain_engine("vllm-cache-hits", is_patched, models.small(), tmp_path, **options) as engine:
        engine.add_request("first", PROMPT, samples(1))
        drain(engine)
        for name in ("second", "aborted"):
            engine.add_request(name, PROMPT, samples(1))
        engine.step()  # which finds both prompts in the cache, and room for one
        engine.abort_request("aborted")
        assert drain(engine)[-1].num_cached_tokens == (16 if is_patched else 0)
        counts = engine.scheduler[0].block_manager._computed_blocks_tracker._seq_id_to_num_tokens_computed
        assert len(counts) == (0 if is_patched else 1)

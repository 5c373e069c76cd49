"""An older real vLLM, with its own code for Llama, and the patches that only its model runner needs."""

from dataclasses import replace

import pytest
import torch

from swiftlite import EngineError, check_parity
from tests.backends.vllm.checks import assert_follows
from tests.backends.vllm.target import IN_PROCESS
from tests.backends.vllm.test_cpu_patches import without
from tests.conformance import test_trainer_options as options
from tests.support import models
from tests.support.engines import ids_of, request, rollout


def test_reloads(start):
    engine = start(models.small())
    assert_follows(engine, trained := models.small(seed=1))
    assert check_parity(engine, trained).weights_match


def test_top_k_keeps_ties(start, checkpoint):
    target = replace(IN_PROCESS, top_k_keeps_ties=True)
    options.test_mask_has_every_id_that_ties_with_the_last_of_top_k(start(checkpoint), target)


def test_seeded_prompt_that_is_read_in_chunks(start, checkpoint):
    whole = ids_of(start(checkpoint).infer([request(100)], rollout()))
    engine = start(checkpoint, max_num_batched_tokens=32, max_num_seqs=4)
    assert ids_of(engine.infer([request(100)], rollout())) == whole
    with without("vllm-cpu-seeded-chunks"), pytest.raises(EngineError, match="offset"):
        engine.infer([request(100, seed=1)], rollout())


def test_global_generator_is_left_alone(start, checkpoint):
    from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler

    def moves_it():
        before = torch.get_rng_state()
        TopKTopPSampler.forward_cpu(sampler, torch.zeros(1, 64), {0: torch.Generator()}, None, None)
        return not torch.equal(torch.get_rng_state(), before)

    sampler = start(checkpoint).core.backend._driver._engine.model_executor.driver_worker.model_runner.sampler
    sampler = sampler.topk_topp_sampler
    assert not moves_it()
    with without("vllm-cpu-private-noise"):
        assert moves_it()

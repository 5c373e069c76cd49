"""`deterministic` and `draft_model`, as far as this release goes on a CPU. The suite of 0.33 runs a draft."""

import os

import pytest
import torch

from infer_engines.backends.vllm import determinism
from swiftlite import InvalidRequestError, UnsupportedError

GPU = torch.device("cuda:0")
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"deterministic": True}, UnsupportedError, "deterministic=True.*CPU"),
        ({"deterministic": True, "speculative_config": NGRAM}, UnsupportedError, "deterministic=True.*speculative"),
        ({"draft_model": "self"}, UnsupportedError, "only the native"),
        ({"draft_model": "."}, UnsupportedError, "needs Triton"),
        ({"draft_model": ".", "speculative_config": NGRAM}, InvalidRequestError, "only one"),
        ({"num_speculative_tokens": 2}, InvalidRequestError, "without draft_model"),
        ({"speculative_config": NGRAM | {"rejection_sample_method": "fly"}}, UnsupportedError, "fly"),
    ],
)
def test_refusals(start, checkpoint, options, kind, cause):
    with pytest.raises(kind, match=cause):
        start(checkpoint, **options)


def test_batch_invariant_mode_never_runs_in_the_callers_process(monkeypatch):
    assert determinism.engine_arguments(GPU, {}) == {"distributed_executor_backend": "mp"}
    with pytest.raises(UnsupportedError, match='"mp"'):
        determinism.engine_arguments(GPU, {"distributed_executor_backend": "uni"})
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(UnsupportedError, match="torchrun"):
        determinism.engine_arguments(GPU, {})


def test_batch_invariant_mode_is_on_only_while_workers_start():
    from vllm import envs

    before = dict(os.environ)
    envs.enable_envs_cache()  # as an earlier engine leaves it
    with determinism.for_new_workers():
        envs.enable_envs_cache()  # as an engine does when it starts
        assert (envs.VLLM_BATCH_INVARIANT, envs.VLLM_WORKER_MULTIPROC_METHOD) == (True, "spawn")
    assert (envs.VLLM_BATCH_INVARIANT, dict(os.environ)) == (False, before)

"""What real vLLM would take of a GPU's memory. Only the platform's name is faked, and only while vLLM asks for it."""

from contextlib import closing
from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.worker.cpu import sampler
from vllm.v1.worker.gpu import warmup

from infer_engines.backends.vllm import requests
from infer_engines.backends.vllm.driver import Driver
from infer_engines.requests import MAX_TOP_LOGPROBS
from swiftlite import EngineError, load_engine
from tests.backends.vllm.target import OPTIONS
from tests.support import models, oracle
from tests.support.engines import ENDLESS, assert_idle, ids_of, request, rollout, wait_until

SMALL_BATCH = 3


@pytest.fixture
def config_on_cuda(start, checkpoint, monkeypatch):
    """As vLLM's workers would get it."""

    def resolving_on_cuda(config, resolve=VllmConfig._resolve_extensible_kv_cache):
        with mock.patch.object(type(current_platform), "is_cuda_alike", return_value=True):
            resolve(config)

    def config_on_cuda(**options):
        with mock.patch.object(Driver, "_start", autospec=True, side_effect=LookupError("no GPU")) as begin:
            with pytest.raises(EngineError, match="no GPU"):
                start(checkpoint, kv_cache_memory_bytes=None, **options)
            return begin.call_args.args[0].config

    monkeypatch.setattr(VllmConfig, "_resolve_extensible_kv_cache", resolving_on_cuda)
    return config_on_cuda


def test_cache_that_caps_the_process_is_off_unless_it_is_asked_for(config_on_cuda):
    assert config_on_cuda().cache_config.enable_extensible_kv_cache is False
    assert config_on_cuda(enable_extensible_kv_cache=None).cache_config.enable_extensible_kv_cache is True


def test_warm_up_does_not_ask_for_the_whole_vocabulary(config_on_cuda):
    config = config_on_cuda(enable_extensible_kv_cache=True)
    runner = mock.MagicMock(is_encoder_decoder=False, max_model_len=models.CONTEXT, max_num_reqs=4)
    runner.model_config, runner.scheduler_config = config.model_config, config.scheduler_config
    with mock.patch.object(warmup, "run_mixed_prefill_decode_warmup") as step:
        warmup.run_kv_cache_sizing_warmup(runner, None, None)
    assert max(call.kwargs.get("prompt_logprobs") or 0 for call in step.call_args_list) == MAX_TOP_LOGPROBS


@pytest.fixture(scope="module")
def padded():
    """Its likeliest id is often one that pads the vocabulary, and so is drawn again."""
    real = len(models.smol_tokenizer())
    model = models.tiny(vocab_size=real + 64)
    with torch.no_grad():
        model.lm_head.weight[real:] *= 5
    return model


@pytest.fixture(scope="module")
def engine(padded):
    with mock.patch.object(requests, "_LOGPROBS_PER_STEP", SMALL_BATCH * padded.config.vocab_size):
        engine = load_engine(padded, "vllm", tokenizer=models.smol_tokenizer(), **OPTIONS)
    with engine:
        yield engine


def test_whole_distribution_is_computed_only_in_a_small_batch(engine, padded):
    settings = [rollout(n=6, max_tokens=3), rollout(max_tokens=3, presence_penalty=1, logprobs=False)]
    with mock.patch.object(sampler, "compute_topk_scores", wraps=sampler.compute_topk_scores) as compute:
        together = engine.infer([request()] * 2, settings)
    steps = [(len(call.args[0]), call.args[1]) for call in compute.call_args_list]
    assert max(rows for rows, logprobs in steps if logprobs == padded.config.vocab_size) == SMALL_BATCH
    oracle.assert_matches(padded, together[:1])
    assert ids_of(together[1:]) == ids_of(engine.infer([request()], settings[1]))
    assert_idle(engine)


def test_held_request_counts_as_waiting_and_can_be_aborted(engine, padded):
    padding = dict.fromkeys(range(len(models.smol_tokenizer()), padded.config.vocab_size), -100)
    endless = rollout(n=SMALL_BATCH, max_tokens=ENDLESS.max_tokens, logit_bias=padding, logprobs=False)
    with closing(engine.stream(request(), endless)) as others:
        next(others)
        with closing(engine.stream(request(), rollout(temperature=0))):
            wait_until(lambda: engine.core.backend._requests.held)
            assert (engine.stats().running, engine.stats().waiting) == (SMALL_BATCH, 1)
        wait_until(lambda: not engine.stats().waiting)
    assert_idle(engine)

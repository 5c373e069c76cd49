"""ms-swift's `VllmEngine`, on real vLLM."""

import contextlib
import itertools

import torch

from swiftlite.compat import RequestConfig, VllmEngine
from tests.backends.vllm.target import OPTIONS
from tests.compat.checks import ask, assert_all_calls_agree, assert_runs
from tests.support import models


def start(checkpoint, **options):
    return VllmEngine(checkpoint, torch_dtype=torch.float32, max_model_len=256, engine_kwargs=OPTIONS, **options)


def test_calls_adapters_and_weights(checkpoint, tmp_path):
    tuned = models.with_lora(models.tiny())
    tuned.save_pretrained(tmp_path)
    engine = start(checkpoint, adapters=[str(tmp_path)], use_async_engine=True, max_num_seqs=4, quantization=None)
    with contextlib.closing(engine.engine):
        assert_runs(tuned, engine)
        assert_all_calls_agree(engine)
        engine.load_weights(models.tiny(seed=1).state_dict())
        assert_runs(models.with_lora(models.tiny(seed=1)), engine)


def test_processed_logprobs_and_the_engines_seed(checkpoint, reference):
    def samples():
        return [engine.infer([ask()], RequestConfig(4, 1.0))[0].choices[0].message.content for _ in range(2)]

    engine = start(checkpoint, logprobs_mode="processed_logprobs", seed=3)
    with contextlib.closing(engine.engine):
        first, second = samples()
        engine._unseeded_calls = itertools.count()  # as in a new engine, which would take long to start
        assert samples() == [first, second] != [first, first]
        assert_runs(reference, engine, temperature=0.7)

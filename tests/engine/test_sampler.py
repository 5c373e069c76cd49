"""The sampler on logits that no tiny model gives."""

from types import SimpleNamespace

import torch

from infer_engines.generation_config import resolve
from infer_engines.sampling.jobs import GenerateJob
from infer_engines.sampling.sampler import Sample, Sampler
from swiftlite import RequestConfig
from tests.support import models


def test_bias_on_an_id_that_has_an_embedding_and_no_logit_is_passed_over():
    """As Mllama's image token has, which TRL bans."""
    decoding = resolve(RequestConfig(logit_bias={4: -100, 1: 5}), None, models.smol_tokenizer())
    sample = Sample(GenerateJob((4,), decoding, max_tokens=1, min_tokens=0, seed=0), 0, [4])
    sampler = Sampler(SimpleNamespace(vocab_size=5, unsampleable_ids=(4,)), torch.device("cpu"))
    [token] = sampler.advance(torch.arange(4.0)[None], [sample])
    assert token.token_id == 1

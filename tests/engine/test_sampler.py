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


def test_batch_that_is_sampled_in_groups_of_rows_gives_each_row_its_own_token():
    vocab_size, settings = 400_000, [RequestConfig(temperature=heat, logprobs=True) for heat in (1, 0, 2, 0.5, 1)]
    sampler = Sampler(SimpleNamespace(vocab_size=vocab_size, unsampleable_ids=()), torch.device("cpu"))
    decodings = [resolve(config, None, models.smol_tokenizer()) for config in settings]
    jobs = [GenerateJob((4,), each, max_tokens=1, min_tokens=0, seed=seed) for seed, each in enumerate(decodings)]
    logits = torch.randn(len(jobs), vocab_size, generator=torch.Generator().manual_seed(0))
    alone = [sampler.advance(row[None], [Sample(job, 0, [4])])[0] for row, job in zip(logits, jobs, strict=True)]
    assert sampler.advance(logits, [Sample(job, 0, [4]) for job in jobs]) == alone

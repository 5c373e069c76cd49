"""The self-test of the sampler's kernels, against plain PyTorch on the CPU."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from infer_engines.backends.base import GenerateJob, ModelInfo, Token
from infer_engines.backends.native.startup.verdicts import MismatchError
from infer_engines.generation_config import resolve
from infer_engines.requests import RequestConfig
from infer_engines.sampling.kernels import SamplingKernels
from infer_engines.sampling.sampler import Sample, Sampler

_VOCAB = 5008  # several passes of a kernel's loop, and a part of a block
_FILTERS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "logprobs_mode": "sampled"},
    {"temperature": 1.2, "top_p": 0.6, "logprobs_mode": "sampled"},
    {"min_p": 0.05, "logprobs_mode": "raw"},
]
_PENALTIES: list[dict[str, Any]] = [{"repetition_penalty": 1.5}, {"presence_penalty": 0.5, "frequency_penalty": 0.25}]


def compare_sampling(kernels: SamplingKernels, info: ModelInfo, dtype: torch.dtype, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(len(_FILTERS), _VOCAB, generator=generator, dtype=torch.float32, device="cpu")).to(dtype)
    vocab = SimpleNamespace(vocab_size=_VOCAB - 8, unsampleable_ids=(int(logits[0].argmax()),))
    base = resolve(RequestConfig.for_rollout(ignore_eos=True), None, info.tokenizer)
    for rows in (_FILTERS, [each | {"temperature": 0, "logprobs_mode": "sampled"} for each in _PENALTIES]):
        jobs = [GenerateJob((0,), replace(base, **row), 8, 0, seed=2**64 - 1 - at) for at, row in enumerate(rows)]
        found = _draws(Sampler(vocab, device, kernels), logits[: len(jobs)].to(device), jobs)
        expected = _draws(Sampler(vocab, logits.device), logits[: len(jobs)], jobs)
        if not torch.allclose(found, expected, rtol=0, atol=1e-4):
            raise MismatchError("its sampler differs from plain PyTorch's")


def _draws(sampler: Sampler, logits: torch.Tensor, jobs: list[GenerateJob]) -> torch.Tensor:
    """[tokens, 2]: ids and logprobs, with NaN for a failure."""
    samples = [Sample(job, 1, [*range(0, _VOCAB, 2)]) for job in jobs]
    outputs = [output for _ in range(3) for output in sampler.advance(logits, samples)]
    pairs = [(each.token_id, each.logprob) if isinstance(each, Token) else (torch.nan,) * 2 for each in outputs]
    return torch.tensor(pairs, dtype=torch.float32, device="cpu")

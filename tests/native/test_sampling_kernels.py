"""The sampler in plain PyTorch and in C, and what it costs the host."""

import logging
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from infer_engines import devices
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.sampling import CpuSampling
from infer_engines.sampling import counts
from infer_engines.sampling.kernels import SamplingKernels
from infer_engines.sampling.settings import Settings
from swiftlite import UnsupportedError
from tests.support import models, oracle, sampling
from tests.support.engines import probe
from tests.support.sampling import PENALTIES, SAMPLED, assert_advances, random_logits, sample_with, sampler_with

PENALIZED = {"temperature": 0.2, **PENALTIES, **SAMPLED}


@pytest.fixture(params=["torch", "c"])
def kernels(request):
    return SamplingKernels() if request.param == "torch" else CpuSampling(Kernels(torch.bfloat16))


@pytest.mark.parametrize(
    "check", [sampling.assert_seeded_tokens, sampling.assert_keeps_ties, sampling.assert_bad_rows_fail_alone]
)
def test_kernels(kernels, check):
    check(kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_against_float64(kernels, dtype):
    sampling.assert_follows_float64(kernels, dtype)


def test_threads_and_other_rows_change_no_bit(monkeypatch):
    sampler, logits = sampler_with(CpuSampling(Kernels(torch.float32))), random_logits(len(sampling.SEEDED))
    alone = [sampler.advance(row[None], [each])[0] for row, each in zip(logits, sampling.seeded_samples(), strict=True)]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    together = sampler.advance(logits.T.contiguous().T, sampling.seeded_samples())
    assert [(each.token_id, each.logprob) for each in together] == [(each.token_id, each.logprob) for each in alone]


def test_noise_comes_from_the_host_on_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(devices, "has_float64", lambda device: False)
    sampling.assert_seeded_tokens(SamplingKernels())
    logits = torch.empty(2, 300, device="meta")
    with Work() as work:
        SamplingKernels().draw(logits, logits, None, Settings([sample_with({})] * 2, 300, logits.device))
    assert work.dtypes["meta", torch.float32]
    assert not work.dtypes["meta", torch.float64]


def test_counts_follow_samples_that_leave_return_and_lose_tokens(kernels, monkeypatch):
    monkeypatch.setattr(counts, "_TABLE_BYTES", 3 * 4 * 40)
    sampler, logits = sampler_with(kernels, vocab_size=40), random_logits(1, vocab=40, spread=1).expand(4, -1)
    samples = [sample_with(PENALIZED, seed, prompt=range(seed // 2, 20, 2)) for seed in range(6)]
    for step, rows in enumerate([[0, 1], [0, 1], [2], [1, 0], [3, 4, 2], [3, 4, 2], [0, 5, 1, 3], [4]] * 3):
        batch = [samples[row] for row in rows]
        if step % 5 == 1:  # as SGLang takes a step back
            batch[0].token_ids.pop()
            batch[0].generated -= 1
        if step % 7 == 5:
            sampler.launch(logits[: len(rows)], batch)  # a draw that nobody reads
        if step == 17:
            sampler.clear()
        assert_advances(sampler, logits[: len(rows)], batch)
        assert len(sampler._counts.table) <= 4


def test_counts_are_freed_with_the_last_penalized_sample(kernels):
    sampler, logits = sampler_with(kernels), random_logits(2)
    ends, is_cancelled = sample_with(PENALIZED, max_tokens=1), sample_with(PENALIZED)
    sampler.advance(logits, [ends, is_cancelled])
    assert len(sampler._counts.table) == 2
    del is_cancelled
    sampler.advance(logits[:1], [sample_with({})])
    assert len(sampler._counts.table) == 0


def test_prompt_may_have_an_id_without_a_logit(kernels):
    with_image, without = (sample_with(PENALIZED, prompt=prompt) for prompt in [(3, 40), (3, 3)])
    tokens = sampler_with(kernels).advance(random_logits(1, vocab=40).expand(2, -1), [with_image, without])
    assert tokens[0].logprob == tokens[1].logprob


class Work(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.dtypes = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.operators[operator.overloadpacket.__name__] += 1
        if isinstance(result := operator(*arguments, **options or {}), torch.Tensor):
            self.dtypes[result.device.type, result.dtype] += 1
        return result


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "return_sampling_mask": True, "top_logprobs": 2},
        {**PENALTIES, "logit_bias": {3: 1.0}, "min_tokens": 9, "stop_token_ids": (1, 2)},
    ],
    ids=["rollout", "filters", "penalties"],
)
def test_step_sends_nothing_and_has_no_operator_for_each_row(kernels, monkeypatch, settings):
    sent, send = [], devices.send
    monkeypatch.setattr(devices, "send", lambda *arguments: sent.append(tensor := send(*arguments)) or tensor)

    def steps(rows):
        sampler, logits = sampler_with(kernels, vocab_size=500), random_logits(rows, vocab=512)
        samples = [sample_with(settings, seed, prompt=range(seed, seed + 100)) for seed in range(rows)]
        for _ in range(2):
            sent.clear()
            with Work() as work:
                sampler.advance(logits, samples)
            yield work.operators, sum(tensor.nbytes for tensor in sent)

    (few_first, few_next), (many_first, many_next) = steps(8), steps(256)
    assert many_first[0] == few_first[0]
    assert many_first[1] > 0
    assert many_next == few_next
    assert many_next[1] == 0


def test_engine_drops_a_sampling_kernel_that_is_wrong(load, monkeypatch, caplog):
    model, draws, draw = models.small(), [], CpuSampling.draw
    monkeypatch.setattr(CpuSampling, "draw", lambda *arguments: draws.append(1) or draw(*arguments))
    with load(model, share_weights=False, kernels=True) as engine:
        draws.clear()
        oracle.assert_matches(model, probe(engine))
    assert draws

    monkeypatch.setattr(CpuSampling, "penalize_", lambda *_: None)
    with pytest.raises(UnsupportedError, match="its sampler differs"):
        load(model, share_weights=False, kernels=True)
    with caplog.at_level(logging.WARNING), load(model, share_weights=False) as engine:
        draws.clear()
        oracle.assert_matches(model, probe(engine))
    assert not draws
    assert "samples with plain PyTorch" in caplog.text

"""The self-test of `deterministic=True`: the same bits alone as in a batch, in chunks, forked and from graphs."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from infer_engines.backends.base import GenerateJob, ModelInfo, ScoreJob, Scores, Token
from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.interface import AttentionKernel, PagedAttention
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.runner import Runner, scheduler_for
from infer_engines.backends.native.startup import self_test
from infer_engines.backends.native.startup.verdicts import MismatchError
from infer_engines.generation_config import resolve
from infer_engines.requests import RequestConfig
from infer_engines.sampling.kernels import SamplingKernels
from infer_engines.sampling.sampler import Sample, Sampler

_LONG = 560  # tokens, which is past the first split of each attention kernel's keys
_VOCAB = 5008
_TOP = 3


def compare_model_bits(runner: Runner, view: Any, info: ModelInfo) -> None:
    """The runner is of no use afterwards, since its cache is allocated again."""
    _compare(runner, view, min(self_test.LENGTH, info.max_model_len), info.vocab_size, "the model's logits")


def compare_attention_bits(kernel: AttentionKernel, shape: LayerShape, device: torch.device) -> None:
    """On random heads, since texts this long would take the whole model seconds."""
    shape = replace(shape, heads=shape.heads // shape.kv_heads, kv_heads=1)
    generator, vocab = torch.Generator().manual_seed(0), 6 * _LONG
    sizes = (shape.heads, shape.key_dim), (1, shape.key_dim), (1, shape.value_dim)
    tables = [_random(generator, count, vocab, dim).to(device, shape.dtype) for count, dim in sizes]
    sinks = _random(generator, shape.heads).to(device) if shape.has_sinks else None
    sliding, chunk = shape.window
    options = {"sliding_window": sliding, "attention_chunk_size": chunk, "softcap": shape.softcap, "s_aux": sinks}

    def attend(input_ids: Tensor, logits_to_keep: Tensor, paged_attention: PagedAttention, **_: Any) -> Any:
        query, key, value = (table[None, :, input_ids[0]] for table in tables)
        attended = paged_attention.attend(torch.nn.Identity(), query, key, value, options)
        return SimpleNamespace(logits=attended[:, logits_to_keep].flatten(2))

    cache = KVCache([shape], 3 * _LONG // BLOCK_SIZE, device)
    cache.allocate()
    _compare(Runner(cache, kernel), attend, _LONG, vocab, "the results of attention")


def compare_sampling_bits(kernels: SamplingKernels, info: ModelInfo, dtype: torch.dtype, device: torch.device) -> None:
    """A row alone, beside one that has a penalty, and scored."""
    logits = (4 * _random(torch.Generator().manual_seed(0), 2, _VOCAB)).to(device, dtype)
    sampler = Sampler(SimpleNamespace(vocab_size=_VOCAB, unsampleable_ids=()), device, kernels)
    base = replace(resolve(RequestConfig.for_rollout(ignore_eos=True), None, info.tokenizer), top_logprobs=_TOP)
    for temperature in (1, 0.7):
        decodings = replace(base, temperature=temperature), replace(base, repetition_penalty=1.5)
        jobs = [GenerateJob((0,), decoding, 1, 0, seed=0) for decoding in decodings]
        alone, beside = (sampler.advance(logits[:n], [Sample(job, 0, [0]) for job in jobs[:n]])[0] for n in (1, 2))
        if not isinstance(alone, Token) or alone != beside:
            raise MismatchError("a draw depends on the batch")
        scored = sampler.score(logits[:1], ScoreJob((0, alone.token_id), 1, temperature, _TOP), 1)
        if not isinstance(scored, Scores) or (*scored.logprobs, *scored.top_logprobs) != (
            alone.logprob,
            alone.top_logprobs,
        ):
            raise MismatchError("a score differs from the sampler's logprob")


def _compare(runner: Runner, view: Callable[..., Any], length: int, vocab: int, what: str) -> None:
    texts, prompt = self_test.sample_texts(length, vocab)
    together = self_test.run_together(runner, view, texts, prompt)
    alone = [_run_alone(Runner(runner.cache, runner.kernel), view, text) for text in texts]
    for (text, _), by_position in together.items():
        if not torch.equal(torch.stack([*by_position.values()]).nan_to_num(), alone[text][[*by_position]].nan_to_num()):
            raise MismatchError(f"{what} depend on the batch")


def _run_alone(runner: Runner, view: Any, text: list[int]) -> Tensor:
    runner.cache.allocate()  # which forgets the states of the runs before
    queue = scheduler_for(runner.cache, 1, len(text))
    queue.add(sequence := scheduler.Sequence([*text], logits_from=0))
    parts = []
    while sequence.computed < len(text):
        parts.append(runner.run(view, queue.schedule().spans).clone())
    return torch.cat(parts)


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

"""The three ways in which this backend calls a model: sampling a batch, searching beams, and scoring."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from infer_engines.backends.base import GenerateJob, Job, ModelInfo, Output, ScoreJob, Token
from infer_engines.backends.local import image_inputs
from infer_engines.backends.stepper import Emit
from infer_engines.backends.transformers.padding import model_inputs
from infer_engines.backends.transformers.rope import RopeLengths
from infer_engines.generation_config import to_generation_config
from infer_engines.sampling.sampler import Sample, Sampler, not_finite, report, score

_SCORE_ROWS = 512  # at a time through log_softmax, which makes a copy


class _StaleKeysError(Exception):
    """Unwinds a beam search whose next step would have another rotary embedding than its cached keys."""


def sample_batch(
    model: Any,
    sampler: Sampler,
    info: ModelInfo,
    samples: Sequence[Sample],
    live: Collection[object],
    steps: int,
    use_cache: bool,
    emit: Emit,
) -> list[Output]:
    """Our sampler picks the tokens, so seeds and logprobs are the native backend's, and any settings share a batch."""

    def force_our_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
        rows = [row for row, sample in enumerate(samples) if sample in live]
        emit([*sampler.advance(logits[rows], [samples[row] for row in rows])])
        # A finished row repeats its last token, which nobody reads.
        chosen = torch.tensor([[sample.token_ids[-1]] for sample in samples], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    pad_id = samples[0].job.decoding.pad_token_id
    prompts, decoded = [sample.job.token_ids for sample in samples], [sample.token_ids for sample in samples]
    inputs = model_inputs(model, prompts, decoded, pad_id)
    inputs |= image_inputs(model, info, inputs["input_ids"], [sample.job.images for sample in samples])
    config = GenerationConfig(
        max_new_tokens=steps,
        do_sample=False,
        use_cache=use_cache,
        pad_token_id=pad_id,
        decoder_start_token_id=samples[0].token_ids[0] if model.config.is_encoder_decoder else None,
    )
    model.generate(**inputs, generation_config=config, logits_processor=LogitsProcessorList([force_our_tokens]))
    return []


def search_beams(
    model: Any, sampler: Sampler, info: ModelInfo, rope: RopeLengths, job: GenerateJob, use_cache: bool, emit: Emit
) -> list[Output]:
    """No token is final until the search ends, so all come at once."""
    start = 1 if info.is_encoder_decoder else len(job.token_ids)
    saw_nan = False

    def between_steps(input_ids: Tensor, logprobs: Tensor) -> Tensor:
        nonlocal saw_nan
        saw_nan = saw_nan or bool(logprobs.isnan().any())
        emit([not_finite(job.id)] if saw_nan else [])
        if config.use_cache and input_ids.shape[1] == rope.longest_like(start) < start + job.max_tokens - 1:
            raise _StaleKeysError
        return sampler.ban_unsampleable_(logprobs)

    def has_stop_string(input_ids: Tensor, *_: object, **__: object) -> Tensor:
        decode = partial(info.tokenizer.batch_decode, skip_special_tokens=job.decoding.skip_special_tokens)
        answers = input_ids[:, start:]
        ends = [  # only a match that ends after `min_tokens` counts
            any(stop in text[max(len(early) - len(stop) + 1, 0) :] for stop in job.decoding.stop)
            for text, early in zip(decode(answers), decode(answers[:, : job.min_tokens]), strict=True)
        ]
        return torch.tensor(ends, device=input_ids.device)

    lengths = {"max_tokens": job.max_tokens, "min_tokens": job.min_tokens, "min_length": 0}
    decoding = replace(job.decoding, stop=(), logprobs_mode=None, **lengths)  # type: ignore[arg-type]
    config = to_generation_config(decoding, info.generation_config, info.max_model_len)
    config.update(use_cache=use_cache, return_dict_in_generate=True, eos_token_id=config.eos_token_id or None)
    input_ids = torch.tensor([job.token_ids], device=model.device)
    search = partial(
        model.generate,
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        **image_inputs(model, info, input_ids, [job.images]),
        generation_config=config,
        logits_processor=LogitsProcessorList([between_steps]),
        stopping_criteria=StoppingCriteriaList([has_stop_string] if job.decoding.stop else []),
    )
    found = None
    with suppress(_StaleKeysError):
        found = search()
    if found is None:  # `generate` cannot take up a search half way
        config.use_cache = False
        found = search()
    outputs: list[Output] = []
    for index, (beam, origins) in enumerate(zip(found.sequences, found.beam_indices, strict=True)):
        end = start + int((origins >= 0).sum())
        outputs += _beam_tokens(model, info, rope, job, index, beam[:end], start)
    return outputs


def _beam_tokens(
    model: Any, info: ModelInfo, rope: RopeLengths, job: GenerateJob, index: int, beam: Tensor, start: int
) -> list[Token]:
    answer = beam[start:]
    if job.decoding.logprobs_mode is None:
        tokens = [Token(job.id, index, token_id, None, [], None) for token_id in answer.tolist()]
    else:
        logits = []  # one forward pass for each rotary embedding
        while start < len(beam):
            end = min(rope.longest_like(start), len(beam) - 1)
            logits.append(_logits(model, info, job, beam[None, :end])[start - 1 :])
            start = end + 1
        logprobs = torch.cat(logits).float().log_softmax(-1)
        tokens = [Token(job.id, index, *pick, None) for pick in report(logprobs, answer, [job.decoding] * len(answer))]
    tokens[-1].finish_reason = "stop" if tokens[-1].token_id in job.decoding.stop_token_ids else "length"
    return tokens


def score_sequence(model: Any, info: ModelInfo, job: ScoreJob, emit: Emit) -> list[Output]:
    ends_in_image = job.images and job.token_ids[-1] == job.images[-1].body[-1]  # which cannot be cut
    input_ids = torch.tensor([job.token_ids if ends_in_image else job.token_ids[:-1]], device=model.device)
    logits = _logits(model, info, job, input_ids)[: len(job.token_ids) - 1]
    firsts = range(job.start, len(job.token_ids), _SCORE_ROWS)
    return [score(logits[first - 1 : first - 1 + _SCORE_ROWS], job, first) for first in firsts]


def _logits(model: Any, info: ModelInfo, job: Job, input_ids: Tensor) -> Tensor:
    """[tokens, vocab], by one forward pass. input_ids: [1, tokens], which the decoder reads."""
    inputs = {"input_ids": input_ids}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": input_ids.new_tensor([job.token_ids]), "decoder_input_ids": input_ids}
    logits: Tensor = model(**inputs, **image_inputs(model, info, input_ids, [job.images]), use_cache=False).logits[0]
    return logits

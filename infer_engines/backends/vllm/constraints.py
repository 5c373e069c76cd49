"""Which parts of a constrained answer vLLM can write by itself. Our sampler draws the others, a token a request."""

from typing import Any

from infer_engines.backends.base import GenerateJob
from infer_engines.errors import UnsupportedError
from infer_engines.requests import LogprobsMode
from infer_engines.sampling.samples import Sample


def check(job: GenerateJob, have: LogprobsMode) -> None:
    if job.constraint and (mode := job.decoding.logprobs_mode) and {mode, have} != {"sampled"}:
        raise UnsupportedError(
            f"the vllm backend applies {job.decoding.constrained_by} before it takes logprobs, so it cannot give "
            f"logprobs_mode={mode!r}: ask for logprobs_mode='sampled', from an engine on processed_logprobs"
        )


def settings_for(sample: Sample, *, skips_markers: bool) -> dict[str, Any] | None:
    """What a request for the rest of the sample adds to its `SamplingParams`. None if vLLM cannot go on from here."""
    job, matcher = sample.job, sample.matcher
    assert job.constraint is not None
    assert matcher is not None
    if matcher.phase == "thought":
        return {"min_tokens": job.max_tokens - sample.generated}  # which bans the stop ids
    if (matcher.phase == "answer" or skips_markers) and _can_start(sample):
        return {"structured_outputs": {"grammar": job.constraint.lark}}
    return None


def is_thinking(sample: Sample) -> bool:
    if sample.matcher is None:
        return False
    sample.matcher.read(sample.token_ids, sample.answered)
    return sample.matcher.phase == "thought"


def may_hand_over(sample: Sample) -> bool:
    """Whether vLLM can draw this token again, should it start the answer. Its logprob would lack the markers' share."""
    decoding = sample.job.decoding
    needs_our_sampler = decoding.logprobs_mode or decoding.return_sampling_mask or decoding.penalizes
    at_markers = sample.matcher is not None and sample.matcher.phase not in ("thought", "answer")
    return at_markers and not needs_our_sampler and _can_start(sample)


def take_back_first_token(sample: Sample) -> bool:
    """If the last token is the grammar's first, since vLLM can follow a grammar only from its start."""
    assert sample.matcher is not None
    sample.matcher.read(sample.token_ids, sample.answered)
    if sample.matcher.phase != "answer" or sample.matcher.is_fresh:
        return False
    sample.token_ids.pop()
    sample.generated -= 1
    return True


def _can_start(sample: Sample) -> bool:
    """vLLM ends a grammar with the tokenizer's EOS, whatever the settings say, and refuses special tokens in it."""
    job, matcher = sample.job, sample.matcher
    assert job.constraint is not None
    assert matcher is not None
    ends_plainly = job.constraint.end_id in job.decoding.stop_token_ids and not matcher.text_stop_ids
    return (
        matcher.is_fresh and ends_plainly and sample.generated >= job.min_tokens and not matcher.grammar.needs_tokenizer
    )

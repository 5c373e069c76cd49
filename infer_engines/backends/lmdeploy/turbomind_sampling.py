"""Generation with TurboMind's own sampler, which is part of its native loop."""

import itertools
import math
from typing import Any

from infer_engines.backends.base import Failure, GenerateJob, ModelInfo
from infer_engines.backends.external.outputs import Resampler, append_token, check_finite
from infer_engines.backends.external.settings import why_modes_differ
from infer_engines.backends.lmdeploy.session import Session
from infer_engines.errors import UnsupportedError
from infer_engines.sampling.sampler import Sample
from infer_engines.sampling.seeds import hashed_seed

# Past these, TurboMind cuts a setting short or ends the process.
_MAX_TOP_K = 1024
_MAX_TOP_LOGPROBS = 1023  # its last slot may hold the sampled token instead
_MAX_STOP_IDS = 32
_MAX_TEMPERATURE = 2


def check(job: GenerateJob) -> None:
    decoding = job.decoding
    refused = {
        "presence_penalty": decoding.presence_penalty,
        "frequency_penalty": decoding.frequency_penalty,
        f"a temperature above {_MAX_TEMPERATURE}": decoding.temperature > _MAX_TEMPERATURE,
        f"top_k above {_MAX_TOP_K}": decoding.top_k > _MAX_TOP_K,
        f"top_logprobs above {_MAX_TOP_LOGPROBS}": decoding.top_logprobs > _MAX_TOP_LOGPROBS,
        f"more than {_MAX_STOP_IDS} stop_token_ids": len(decoding.stop_token_ids) > _MAX_STOP_IDS,
        **{f"the checkpoint's {name}": True for name in decoding.extras},
    }
    if decoding.logprobs_mode:
        refused["logprobs at temperature 0, where it reports 0 for every token (score gives them)"] = decoding.greedy
        if setting := why_modes_differ(job, "sampled"):
            refused[f"logprobs_mode={decoding.logprobs_mode!r} with {setting}, as it reports the 'sampled' kind"] = True
    for option, is_asked in refused.items():
        if is_asked:
            raise UnsupportedError(f"on TurboMind the lmdeploy backend does not support {option}")


def to_settings(sample: Sample) -> dict[str, Any]:
    """The fields of LMDeploy's `GenerationConfig` for the rest of this sample."""
    job, decoding = sample.job, sample.job.decoding
    # TurboMind counts its noise from the start of a request, so one that resumes a sample needs a seed of its own.
    key = f"{job.seed},{sample.index},{sample.generated}"
    return {
        "max_new_tokens": job.max_tokens - sample.generated,
        "min_new_tokens": max(job.min_tokens - sample.generated, 0),
        "temperature": decoding.temperature or 1.0,
        "top_k": 1 if decoding.greedy else decoding.top_k,
        "top_p": decoding.top_p,
        "min_p": decoding.min_p,
        "repetition_penalty": decoding.repetition_penalty,
        "stop_token_ids": list(decoding.stop_token_ids),
        "random_seed": hashed_seed(key),
        "logprobs": max(decoding.top_logprobs, 1) if decoding.logprobs_mode else None,
    }


class Sampling:
    """TurboMind can ban only 32 ids, so a position at which it picks an unsampleable one is sampled again."""

    def __init__(self, info: ModelInfo, *, is_cumulative: bool) -> None:
        self._resampler = Resampler(info)
        self._is_cumulative = is_cumulative  # whether each output repeats the earlier ones

    async def generate(self, session: Session, sample: Sample) -> bool:
        for request in itertools.cycle([self._follow, self._resample]):
            if not await request(session, sample):
                break
            if _has_ended(sample):
                return True
        return False

    async def _follow(self, session: Session, sample: Sample) -> bool:
        """Up to the sample's end, or to a token that we cannot take."""
        job, start = sample.job, sample.generated

        def read(output: Any) -> bool:
            for place in range(sample.generated - start if self._is_cumulative else 0, len(output.token_ids)):
                token_id = output.token_ids[place]
                if self._resampler.rejects(token_id):
                    return True
                logprobs = output.logprobs[place] if job.decoding.logprobs_mode else {}
                logprob = logprobs.get(token_id, math.nan)
                if job.decoding.logprobs_mode:
                    check_finite(sample, logprob)
                session.emit(token := append_token(sample, token_id, logprob, logprobs.items()))
                if token.finish_reason:
                    return True
            return False

        return await session.request(sample.token_ids.copy(), to_settings(sample), read)

    async def _resample(self, session: Session, sample: Sample) -> bool:
        def read(output: Any) -> bool:
            if not output.token_ids:
                return False
            token = self._resampler.advance(sample, output.logits[:1])
            if isinstance(token, Failure):
                raise token.error
            session.emit(token)
            return True

        settings = {"max_new_tokens": 1, "output_logits": "generation"}
        return await session.request(sample.token_ids.copy(), settings, read)


def _has_ended(sample: Sample) -> bool:
    has_stopped = sample.generated > 0 and sample.token_ids[-1] in sample.job.decoding.stop_token_ids
    return has_stopped or sample.generated >= sample.job.max_tokens

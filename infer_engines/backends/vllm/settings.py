"""A job as the fields of vLLM's `SamplingParams`. Nothing is left to a default of vLLM's or of the checkpoint's."""

import math
from typing import Any

from infer_engines.backends.base import GenerateJob, ScoreJob
from infer_engines.backends.external.settings import why_modes_differ
from infer_engines.errors import UnsupportedError
from infer_engines.requests import LogprobsMode
from infer_engines.sampling.seeds import hashed_seed

_RANGES = {"temperature": (0.01, 2), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
_MAX_SUPPRESSED, _MAX_STOP_IDS = 1024, 128

SCORING = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 0}


def check_generation(job: GenerateJob, have: LogprobsMode) -> None:
    decoding = job.decoding
    for name, (low, high) in _RANGES.items():
        if (value := getattr(decoding, name)) and not low <= value <= high:
            raise UnsupportedError(f"the vllm backend takes a {name} from {low} to {high}, not {value:g}")
    if decoding.min_p > 0 and decoding.top_p < 1:
        raise UnsupportedError("the vllm backend cannot take min_p with top_p, which it applies in the other order")
    if job.min_tokens and len(decoding.stop_token_ids) > _MAX_STOP_IDS:
        raise UnsupportedError(f"the vllm backend takes at most {_MAX_STOP_IDS} stop_token_ids with min_tokens")
    for name, value in decoding.extras.items():
        if name != "suppress_tokens" or len(value) > _MAX_SUPPRESSED:
            raise UnsupportedError(
                f"the vllm backend cannot apply {name} from the checkpoint's generation config: "
                "remove it there, or start from RequestConfig.for_rollout(), which turns it off"
            )
    if setting := why_modes_differ(job, have):
        other: LogprobsMode = "raw" if have == "sampled" else "sampled"
        option = "raw_logprobs" if other == "raw" else "processed_logprobs"
        hint = "" if why_modes_differ(job, other) else f', or load the engine with logprobs_mode="{option}"'
        raise UnsupportedError(
            f"the vllm backend reports {have} logprobs, and cannot give logprobs_mode={decoding.logprobs_mode!r} "
            f"with {setting}: ask for logprobs_mode={have!r}{hint}"
        )


def check_scoring(job: ScoreJob, max_model_len: int) -> None:
    if job.temperature != 1:
        raise UnsupportedError(f"the vllm backend scores at temperature 1 only, not at {job.temperature:g}")
    if len(job.token_ids) >= max_model_len:
        raise UnsupportedError(f"the vllm backend scores at most max_model_len - 1 = {max_model_len - 1} tokens")


def to_sampling_params(job: GenerateJob, index: int, generated: int = 0) -> dict[str, Any]:
    """For what is left of one sample. Each is a request of its own, so that a stop string can end it alone."""
    decoding = job.decoding
    return {
        "max_tokens": job.max_tokens - generated,
        "min_tokens": max(job.min_tokens - generated, 0),
        "temperature": decoding.temperature,
        "top_k": decoding.top_k or -1,
        "top_p": decoding.top_p,
        "min_p": decoding.min_p,
        "repetition_penalty": decoding.repetition_penalty,
        "presence_penalty": decoding.presence_penalty,
        "frequency_penalty": decoding.frequency_penalty,
        "seed": _seed(job.seed, index, len(job.token_ids) + generated),
        "ignore_eos": True,
        "stop_token_ids": list(decoding.stop_token_ids),
        "logit_bias": dict.fromkeys(decoding.extras.get("suppress_tokens", ()), -math.inf) or None,
        "logprobs": decoding.top_logprobs,  # also when none are wanted, since only they show a NaN
    }


def whole_distribution(vocab_size: int) -> dict[str, Any]:
    """With nothing to reshape them, both kinds of logprobs are the raw ones."""
    return {"temperature": 0, "max_tokens": 1, "logprobs": vocab_size}


def _seed(*key: int) -> int:
    """The start is part of the key, or an answer that is continued would meet the noise of its beginning again."""
    return hashed_seed(repr(key)) >> 1

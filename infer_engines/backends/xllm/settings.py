"""A job's settings as xLLM's `RequestParams`."""

from collections.abc import Collection
from typing import Any

from infer_engines.backends.base import GenerateJob
from infer_engines.backends.external.settings import why_modes_differ
from infer_engines.errors import UnsupportedError

_RANGES = {"temperature": (0, 2), "presence_penalty": (-2, 2), "frequency_penalty": (0, 2), "top_logprobs": (0, 2000)}


def check(job: GenerateJob) -> None:
    decoding = job.decoding
    for name, (low, high) in _RANGES.items():
        if not low <= (value := getattr(decoding, name)) <= high:
            raise UnsupportedError(f"the xllm backend takes {name} from {low} to {high}, not {value:g}")
    refused = {
        "min_p": decoding.min_p and not decoding.greedy,
        "min_tokens": job.min_tokens and decoding.stop_token_ids,
        **{f"{name} from the checkpoint's generation config": True for name in decoding.extras},
    }
    for option in filter(refused.get, refused):
        raise UnsupportedError(f"the xllm backend cannot apply {option}")
    if setting := why_modes_differ(job, "sampled"):
        raise UnsupportedError(
            f"the xllm backend cannot give logprobs_mode={decoding.logprobs_mode!r} with {setting}: "
            "xLLM reports logprobs after every filter, which is logprobs_mode='sampled'"
        )


def to_request_params(job: GenerateJob, count: int, eos_ids: Collection[int]) -> dict[str, Any]:
    """For `count` samples. `eos_ids` are those of the model's config, at which xLLM stops if it stops at any."""
    decoding, stop_ids = job.decoding, job.decoding.stop_token_ids
    # It refuses a prompt that ends in a stop id. Where it cannot stop for us, we cut its answer.
    stops = bool(stop_ids) and set(eos_ids) <= set(stop_ids) and job.token_ids[-1] not in stop_ids
    return {
        "n": count,
        "max_tokens": job.max_tokens,
        "temperature": decoding.temperature,
        # With either of these it samples, even at temperature 0.
        "top_k": -1 if decoding.greedy else decoding.top_k or -1,
        "top_p": 1.0 if decoding.greedy else decoding.top_p,
        "repetition_penalty": decoding.repetition_penalty,
        "presence_penalty": decoding.presence_penalty,
        "frequency_penalty": decoding.frequency_penalty,
        "ignore_eos": not stops,
        "stop_token_ids": [*stop_ids] if stops else [],
        "logprobs": True,  # which show a NaN
        "top_logprobs": decoding.top_logprobs,
        "skip_special_tokens": False,
        "add_special_tokens": False,
    }

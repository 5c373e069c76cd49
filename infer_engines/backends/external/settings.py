"""Checks of a job's settings against what another library's sampler can do."""

from collections.abc import Mapping

from infer_engines.backends.base import GenerateJob, ScoreJob
from infer_engines.errors import UnsupportedError
from infer_engines.requests import LogprobsMode


def check_ranges(job: GenerateJob, backend: str, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Zero turns each of these settings off, and is always allowed."""
    for name, (low, high) in ranges.items():
        if (value := getattr(job.decoding, name)) and not low <= value <= high:
            raise UnsupportedError(f"the {backend} backend takes {name} from {low} to {high}, not {value:g}")


def check_score_temperature(job: ScoreJob, backend: str) -> None:
    if job.temperature != 1:
        raise UnsupportedError(f"the {backend} backend scores at temperature 1 only, not at {job.temperature:g}")


def why_modes_differ(job: GenerateJob, have: LogprobsMode) -> str | None:
    """The setting for which an engine that reports `have` would not give the logprobs that the job asks for."""
    decoding = job.decoding
    modes = {decoding.logprobs_mode or have, have}
    if len(modes) == 1:
        return None
    if "raw" in modes and decoding.temperature not in (0, 1):
        return f"temperature={decoding.temperature:g}"
    if "sampled" not in modes:
        return None
    reshaping = {
        "top_k, top_p or min_p": decoding.truncates,
        "a penalty": decoding.repetition_penalty != 1 or decoding.presence_penalty or decoding.frequency_penalty,
        "logit_bias": decoding.logit_bias,
        "min_tokens": job.min_tokens and decoding.stop_token_ids,
        **{f"the checkpoint's {name}": True for name in decoding.extras},
    }
    return next((setting for setting, is_on in reshaping.items() if is_on), None)

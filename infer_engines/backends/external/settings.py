"""When one kind of logprobs is another."""

from infer_engines.backends.base import GenerateJob
from infer_engines.requests import LogprobsMode
from infer_engines.sampling.filters import truncates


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
        "top_k, top_p or min_p": truncates(decoding),
        "a penalty": decoding.repetition_penalty != 1 or decoding.presence_penalty or decoding.frequency_penalty,
        "min_tokens": job.min_tokens and decoding.stop_token_ids,
        **{f"the checkpoint's {name}": True for name in decoding.extras},
    }
    return next((setting for setting, is_on in reshaping.items() if is_on), None)

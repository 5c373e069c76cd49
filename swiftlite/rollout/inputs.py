"""The requests and the config of one step's rollouts."""

import os
from dataclasses import replace

from torch import distributed

from infer_engines import checks
from infer_engines.requests import InferRequest, RequestConfig, as_request
from infer_engines.sampling.seeds import hashed_seed
from infer_engines.weights.sharding import in_process_group


def as_requests(prompts: object) -> list[InferRequest]:
    """As `infer` takes them, and a list is a chat."""
    return [
        InferRequest(prompt) if isinstance(prompt, list | tuple) else as_request(prompt)
        for prompt in checks.many("prompts", prompts)
    ]


def config_for_step(config: object, step: int) -> RequestConfig:
    step = checks.integer("step", step, low=0)
    if config is None:
        return RequestConfig.for_rollout()
    if not isinstance(config, RequestConfig):
        raise checks.refusal("config", "a RequestConfig", config)
    if not config.logprobs:
        mode = "temperature" if config.logprobs_mode == "raw" else config.logprobs_mode  # raw is only the default
        config = replace(config, logprobs=True, logprobs_mode=mode)
    rank = distributed.get_rank() if in_process_group() else int(os.environ.get("RANK", "0"))
    return reseeded(config, rank, step)


def reseeded(config: RequestConfig, *place: int) -> RequestConfig:
    """Hashed, because with seed + rank + step one rank would repeat the noise that another had a step before."""
    if config.seed is None:
        return config
    return replace(config, seed=hashed_seed(repr((config.seed, *place))))

"""The requests, images and config of one step's rollouts."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial

from torch import distributed

from infer_engines import checks
from infer_engines.engine.image_pool import WORKERS
from infer_engines.errors import UnsupportedError
from infer_engines.images.references import has_images, images_of, map_images
from infer_engines.images.vision import PreparedImage, Vision
from infer_engines.protocol import Capability, InferEngine
from infer_engines.requests import InferRequest, LogprobsMode, RequestConfig, as_request
from infer_engines.sampling.seeds import hashed_seed
from infer_engines.weights.sharding import in_process_group


def as_requests(prompts: object) -> list[InferRequest]:
    """As `infer` takes them, and a list is a chat."""
    return [
        InferRequest(prompt) if isinstance(prompt, list | tuple) else as_request(prompt)
        for prompt in checks.many("prompts", prompts)
    ]


def without_other_columns(prompt: object) -> object:
    """A dataset's row has the chat as `messages`, or as `prompt` in TRL's form."""
    if not isinstance(prompt, Mapping):
        return prompt
    row = {name: value for name, value in prompt.items() if value is not None}
    if "messages" in row:
        row.pop("prompt", None)
    elif isinstance(row.get("prompt"), list | tuple):
        row["messages"] = row.pop("prompt")
    if "image" in row:
        row.setdefault("images", [row["image"]])
    known = {spec.name for spec in fields(InferRequest)} | {"prompt_token_ids", "multi_modal_data"}
    return {name: value for name, value in row.items() if name in known}


def config_for_step(config: object, step: int) -> RequestConfig:
    step = checks.integer("step", step, low=0)
    if config is None:
        return RequestConfig.for_rollout()
    if not isinstance(config, RequestConfig):
        raise checks.refusal("config", "a RequestConfig", config)
    config = replace(config, _always_samples=True)
    if not config.logprobs:
        trainers: LogprobsMode = "sampled" if config.return_sampling_mask else "temperature"
        mode = trainers if config.logprobs_mode == "raw" else config.logprobs_mode  # raw is only the default
        config = replace(config, logprobs=True, logprobs_mode=mode)
    rank = distributed.get_rank() if in_process_group() else int(os.environ.get("RANK", "0"))
    return reseeded(config, rank, step)


def reseeded(config: RequestConfig, *place: int) -> RequestConfig:
    """Hashed, because with seed + rank + step one rank would repeat the noise that another had a step before."""
    if config.seed is None:
        return config
    return replace(config, seed=hashed_seed(repr((config.seed, *place))))


def vision_of(engine: InferEngine) -> Vision | None:
    return getattr(engine, "vision", None) if Capability.IMAGES in engine.capabilities else None


def with_images_read(engine: InferEngine, requests: list[InferRequest]) -> list[InferRequest]:
    """Reads each image once, so that the trainer gets the very pixels that the engine saw."""
    if Capability.IMAGES not in engine.capabilities or not any(map(has_images, requests)):
        return requests  # the engine says why it refuses them
    if (vision := vision_of(engine)) is None:
        raise UnsupportedError("a rollout with images needs engine.vision, which this wrapper does not forward")
    with ThreadPoolExecutor(WORKERS, thread_name_prefix="swiftlite-images") as pool:
        return list(pool.map(partial(map_images, convert=vision.prepare_one), requests))


def images_in(request: InferRequest) -> list[PreparedImage]:
    """Of a request that has been through `with_images_read`."""
    return images_of(request) if has_images(request) else []

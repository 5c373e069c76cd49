"""The requests, images and config of one step's rollouts."""

import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from typing import Any

from torch import distributed

from infer_engines import checks
from infer_engines.engine.futures import SafeThread
from infer_engines.engine.image_pool import WORKERS
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.references import has_images, images_of, map_images
from infer_engines.images.vision import PreparedImage, Vision
from infer_engines.protocol import Capability, InferEngine
from infer_engines.requests import InferRequest, LogprobsMode, RequestConfig, as_request
from infer_engines.sampling.seeds import hashed_seed
from infer_engines.weights.sharding import in_process_group

_FIELDS = {spec.name for spec in fields(InferRequest)} | {"prompt_token_ids", "multi_modal_data"}

# These match a name in lower case, without its separators.
_SOURCE = "(?:url|path|file|filename|bytes|data|base64|input)s?"
_OTHER_MEDIA = re.compile(
    rf"(?:input)?(?:video|audio)s?(?:{_SOURCE}|frames|\d+)?|inputfeatures|(?:prompt|inputs)embeds"
)
_IMAGES = re.compile(r"(?:input)?(?:image|img)s?\d*|pixelvalues")
_IMAGE_SOURCES = re.compile(rf"(?:image|img)s?{_SOURCE}")
_TOOLS = re.compile(r"(?:available)?(?:tool|function)s?(?:(?:schema|spec|def|definition|list)s?)?")
_TEMPLATE_ARGUMENTS = re.compile(
    "(?:chat)?template(?:kw)?args|chattemplate|enablethinking|reasoningeffort|addgenerationprompt|continuefinalmessage"
)
_SETTINGS = re.compile("samplingparams|(?:request|generation)config|generationkwargs|toolchoice")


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
    if not _is_empty(image := row.pop("image", None)):
        if not _is_empty(row.get("images")):
            raise InvalidRequestError("a row has the columns 'image' and 'images': put all its images in one of them")
        row["images"] = image if isinstance(image, list | tuple) else [image]
    request = {name: value for name, value in row.items() if name in _FIELDS}
    for name, value in row.items():
        if name not in _FIELDS and not _is_empty(value) and (advice := _advice(_plain(name), value, request)):
            raise InvalidRequestError(
                f"the column {name!r} would not reach the model: {advice}. "
                f"If it is only for your environment or reward, rename it, as to 'env_{name}'"
            )
    return request


def _advice(name: str, value: object, request: Mapping[str, Any]) -> str | None:
    """What to do with a column that was meant for the model. None for any other."""
    missing = {field for field in _FIELDS if _is_empty(request.get(field))}
    if _OTHER_MEDIA.fullmatch(name):
        return "requests have only text and images"
    is_image_source = _IMAGE_SOURCES.fullmatch(name) or _is_misspelt(name, "images")
    if _IMAGES.fullmatch(name) or (is_image_source and "images" in missing):
        return "put the images in 'images'"
    if "tools" in missing and (_TOOLS.fullmatch(name) or _is_misspelt(name, "tools")) and _holds_tools(value):
        return "put the tools in 'tools'"
    for field in sorted(missing & {"chat_template_kwargs", "multi_modal_data"}):
        if _is_misspelt(name, _plain(field)):
            return f"spell it {field!r}"
    if _TEMPLATE_ARGUMENTS.fullmatch(name):
        return "put the template's arguments in 'chat_template_kwargs'"
    if _SETTINGS.fullmatch(name):
        return "all rows are sampled by one RequestConfig"
    if _is_left_out_of_chat(name, value, request.get("messages")):
        return "put it in the chat's messages"
    return None


def _is_left_out_of_chat(name: str, value: object, chat: object) -> bool:
    turns = [turn for turn in chat if isinstance(turn, Mapping)] if isinstance(chat, list | tuple) else []
    roles = [turn.get("role") for turn in turns]
    if name in ("system", "systemprompt"):
        return chat is not None and isinstance(value, str) and "system" not in roles and "developer" not in roles
    if name in ("history", "chathistory") and isinstance(value, list | tuple) and "assistant" not in roles:
        first = value[0]
        return "role" in first if isinstance(first, Mapping) else isinstance(first, list | tuple) and len(first) == 2
    return False


def _holds_tools(value: object) -> bool:
    """Unlike the name of the tool that the model should call."""
    if isinstance(value, str):
        return re.match(r"[\s\[]*\{", value) is not None
    first = value[0] if isinstance(value, list | tuple) else value
    return isinstance(first, Mapping) or callable(first)


def _is_misspelt(name: str, field: str) -> bool:
    """Equal but for one letter that is added, missing, wrong or moved."""
    return not _shortened(name).isdisjoint(_shortened(field))


def _shortened(name: str) -> set[str]:
    return {name[:index] + name[index + 1 :] for index in range(len(name) + 1)}


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name).lower())


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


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
    is_wanted = True

    def read(request: InferRequest) -> InferRequest:
        return map_images(request, convert=vision.prepare_one) if is_wanted else request

    def read_all() -> list[InferRequest]:
        with ThreadPoolExecutor(WORKERS, thread_name_prefix="swiftlite-images") as pool:
            return list(pool.map(read, requests))

    reading = SafeThread("swiftlite-images", read_all)  # Ctrl-C must not land inside a thread pool
    try:
        return reading.result()
    finally:
        is_wanted = False
        reading.join()


def images_in(request: InferRequest) -> list[PreparedImage]:
    """Of a request that has been through `with_images_read`."""
    return images_of(request) if has_images(request) else []

"""The fields that both of OpenAI's generation APIs have. One that cannot be honoured is refused by name."""

import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, name_choices
from infer_engines.generation_config import SAMPLING_FIELDS, amounts_to_greedy
from infer_engines.requests import CONSTRAINTS, MAX_SAMPLES, MAX_TOP_LOGPROBS, InferRequest, RequestConfig
from swiftlite.server.errors import HttpError
from swiftlite.server.models import Model

Body = Mapping[str, Any]

MAX_ID_CHARACTERS = 128

_CONFIG = tuple(spec.name for spec in fields(RequestConfig) if not spec.name.startswith("_"))
_SHARED = ("model", "stream", "stream_options", "return_token_ids", "prompt_logprobs", "request_id", "user", *_CONFIG)
_VLLM_NO_OPS: dict[str, list[Any]] = {"priority": [0], "use_beam_search": [False]}
_STREAM_NO_OPS = {"include_obfuscation": [False], "continuous_usage_stats": [False]}


@dataclass(frozen=True)
class ApiRequest:
    """All that one HTTP request asks for."""

    model: Model
    requests: list[InferRequest]
    config: RequestConfig
    streams: bool
    streams_usage: bool
    returns_ids: bool
    label: str | None  # the client's `request_id`. It is echoed, and the engine never sees it
    template_options: Body | None
    prompt_logprobs: int | None  # how many of the likeliest tokens to list at each position
    echoes: bool = False
    generates: bool = True  # unless max_tokens is 0
    check_calls: Callable[[list[dict[str, Any]]], None] | None = None  # raises for one that the client must not get

    @property
    def tells_prompts(self) -> bool:
        return self.echoes or self.prompt_logprobs is not None

    @property
    def scored_rivals(self) -> int | None:
        """How many of the likeliest tokens the prompts are scored with. None if they are not scored."""
        if self.echoes and self.config.logprobs:
            return max(self.config.top_logprobs or 0, self.prompt_logprobs or 0)
        return self.prompt_logprobs if self.generates else self.prompt_logprobs or 0

    @classmethod
    def of(cls, body: Body, model: Model, requests: list[InferRequest], config: RequestConfig) -> "ApiRequest":
        if len(requests) * config.n > MAX_SAMPLES:
            raise InvalidRequestError(f"{len(requests)} prompts with n={config.n} are over {MAX_SAMPLES} samples")
        streams = checks.flag("stream", body.get("stream", False))
        options = given("stream_options", body.get("stream_options", {}), ["include_usage"], _STREAM_NO_OPS)
        if options and not streams:
            raise InvalidRequestError("stream_options needs stream=true")
        label = body.get("request_id")
        if label is not None and len(checks.label("request_id", label)) > MAX_ID_CHARACTERS:
            raise checks.refusal("request_id", f"at most {MAX_ID_CHARACTERS} characters", label)
        if (rivals := body.get("prompt_logprobs")) is not None:
            rivals = checks.integer("prompt_logprobs", rivals, low=0, high=MAX_TOP_LOGPROBS)
        return cls(
            model,
            requests,
            config,
            streams,
            checks.flag("include_usage", options.get("include_usage", False)),
            checks.flag("return_token_ids", body.get("return_token_ids", False)),
            label,
            body.get("chat_template_kwargs"),
            rivals,
        )


def checked_body(body: Body, own: Collection[str], no_ops: Mapping[str, list[Any]]) -> dict[str, Any]:
    return given("the request", body, [*_SHARED, *own], {**_VLLM_NO_OPS, **no_ops})


def given(what: str, values: object, known: Collection[str], no_ops: Mapping[str, list[Any]]) -> dict[str, Any]:
    """The known fields that are not null. `no_ops` are the unsupported ones, with the values that ask for nothing."""
    if not isinstance(values, Mapping):
        raise checks.refusal(what, "an object", values)
    values = {name: value for name, value in values.items() if value is not None}
    for name, value in values.items():
        if name in no_ops and value not in no_ops[name]:
            raise unsupported(name, f"{name}={reprlib.repr(value)} is not supported: leave it out")
        if name not in no_ops and name not in known:
            message = f"{what} has no field {name[:100]!r}: {name_choices(name[:100], known)}"
            raise HttpError(400, "unknown_parameter", message, name[:100])
    return {name: value for name, value in values.items() if name in known}


def unsupported(name: str, message: str) -> HttpError:
    return HttpError(400, "unsupported_parameter", message, name)


def config_of(body: Body, defaults: RequestConfig) -> RequestConfig:
    settings = {name: body[name] for name in _CONFIG if name in body}
    return replace(defaults, **_giving_way(defaults, RequestConfig(**settings)) | settings)


def _giving_way(defaults: RequestConfig, asked: RequestConfig) -> dict[str, Any]:
    """Changes to the server's defaults that would undo what the request asks for."""
    changes: dict[str, Any] = {}
    filters = asked.top_k not in (None, -1, 0, 1) or asked.top_p not in (None, 1) or bool(asked.min_p)
    samples = (asked.n > 1 or filters) if asked.temperature is None else asked.temperature > 0
    # A request's own temperature replaces a default of 0, and then the default filters apply.
    is_greedy = amounts_to_greedy(asked.temperature or defaults.temperature, defaults.top_k)
    if (asked.num_beams or 1) > 1 or (samples and is_greedy):
        changes |= dict.fromkeys(SAMPLING_FIELDS)
    if any(getattr(asked, name) is not None for name in CONSTRAINTS):
        changes |= dict.fromkeys(CONSTRAINTS)
    if defaults.max_tokens and asked.min_tokens:
        changes["max_tokens"] = max(defaults.max_tokens, asked.min_tokens)
    return changes

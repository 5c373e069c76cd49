"""What a caller asks for: a prompt, and how to decode it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError, name_choices

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedTokenizerBase

LogprobsMode = Literal["raw", "temperature", "sampled"]

MAX_SAMPLES = 4096
MAX_BEAMS = 256
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 1024
MAX_BIASED_IDS = 1024
MAX_BIAS = 100  # as at OpenAI
MAX_SCALE = 1e6  # of a temperature or a penalty
MAX_CONSTRAINT_CHARACTERS = 200_000
MAX_CHOICES = 10_000

CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")


class _KnownFields:
    """Answers a misspelt keyword with our own error and a suggestion."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        known = [spec.name for spec in fields(cls)]  # type: ignore[arg-type]
        for name in kwargs.keys() - known:
            public = [name for name in known if not name.startswith("_")]
            raise InvalidRequestError(f"{cls.__name__} has no option {name!r}: {name_choices(name, public)}")
        return super().__new__(cls)


@dataclass(frozen=True)
class InferRequest(_KnownFields):
    """One prompt: chat `messages`, raw `prompt` text, or `token_ids`, which are used exactly as given."""

    messages: Sequence[Mapping[str, Any]] | str | None = None
    images: Sequence[Any] = ()
    _: KW_ONLY
    prompt: str | None = None
    token_ids: Sequence[int] | None = None
    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    request_id: str | None = None

    def __post_init__(self) -> None:
        given = [name for name in ("messages", "prompt", "token_ids") if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(
                f"a request takes exactly one of messages, prompt and token_ids, not {' and '.join(given) or 'none'}"
            )
        if not isinstance(self.request_id, str | None):
            raise checks.refusal("request_id", "a string", self.request_id)
        if isinstance(self.messages, str):
            object.__setattr__(self, "messages", [{"role": "user", "content": self.messages}])


RequestLike = InferRequest | str | Mapping[str, Any]


def as_request(request: object) -> InferRequest:
    if isinstance(request, InferRequest):
        return request
    if isinstance(request, str):
        return InferRequest(request)
    if isinstance(request, Mapping):
        return InferRequest(**_in_our_words({str(name): value for name, value in request.items()}))
    raise checks.refusal("a request", "an InferRequest, a string or a dict of InferRequest's fields", request)


def _in_our_words(given: dict[str, Any]) -> dict[str, Any]:
    """A dict may also be one of vLLM's prompts."""
    if "prompt_token_ids" in given and "token_ids" not in given:
        given["token_ids"] = given.pop("prompt_token_ids")
    if (media := given.pop("multi_modal_data", None)) is None:
        return given
    if not isinstance(media, Mapping):
        raise checks.refusal("multi_modal_data", 'a dict such as {"image": ...}', media)
    if others := [kind for kind in media if kind != "image"]:
        raise UnsupportedError(f"multi_modal_data[{others[0]!r}] is not supported, only 'image'")
    if (images := media.get("image")) is not None:
        if given.get("images"):
            raise InvalidRequestError("a request takes images or multi_modal_data, not both")
        given["images"] = images if isinstance(images, list | tuple) else [images]
    return given


@dataclass(frozen=True)
class AdapterRequest:
    """Picks a LoRA adapter for a call: a PEFT checkpoint, or without a path, one that `update_weights` has sent."""

    name: str
    path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        checks.label("an adapter's name", self.name)
        if not isinstance(self.path, os.PathLike | None):
            checks.label("an adapter's path", self.path)


@dataclass(frozen=True, kw_only=True)
class RequestConfig(_KnownFields):
    """How to decode. `None` takes the checkpoint's `generation_config.json`; a value that is given always wins."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    json_schema: Mapping[str, Any] | str | type | None = field(default=None, hash=False)
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    n: int = 1
    seed: int | None = None
    stop: Sequence[str] | str | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    split_reasoning: bool = False
    max_reasoning_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw"
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    num_beams: int | None = None
    length_penalty: float | None = None
    # Off for rollouts: the checkpoint's filters that have no field here, such as `no_repeat_ngram_size`.
    _checkpoint_filters: bool = field(default=True, repr=False)
    # On in any rollout, where a single answer is a sample too.
    _always_samples: bool = field(default=False, repr=False)
    # For an answer that resumes: how many of the prompt's last ids are the answer so far.
    _written: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            checked = spec.default if value is None else _FIELD_CHECKS[spec.name](spec.name, value)
            object.__setattr__(self, spec.name, checked)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InvalidRequestError(f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs=True")
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise InvalidRequestError(f"a request takes one constraint, not {' and '.join(given)}")

    @property
    def takes_checkpoint_filters(self) -> bool:
        return self._checkpoint_filters

    @property
    def always_samples(self) -> bool:
        return self._always_samples

    @property
    def written(self) -> int:
        return self._written

    @classmethod
    def for_rollout(cls, **overrides: Any) -> Self:
        """Sample from the policy itself, whatever the checkpoint says, with the logprobs that a trainer computes."""
        given = {name: value for name, value in overrides.items() if value is not None or name not in _ROLLOUT}
        if given.get("return_sampling_mask") is True and given.get("logprobs", True) is True:
            given.setdefault("logprobs_mode", "sampled")  # the trainer normalises over the mask
        return cls(**_ROLLOUT | given)

    def to_generation_config(
        self, model_generation_config: GenerationConfig | None, tokenizer: PreTrainedTokenizerBase
    ) -> GenerationConfig:
        """These settings for `model.generate`. A `GenerationConfig` has no seed: use `torch.manual_seed`."""
        from infer_engines.generation_config import check_can_override, resolve, to_generation_config

        decoding = resolve(self, model_generation_config, tokenizer)
        check_can_override(decoding, model_generation_config)
        return to_generation_config(decoding, model_generation_config, tokenizer.model_max_length)


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    stops = checks.sized(name, [value] if isinstance(value, str) else value, MAX_STOPS)
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_CHARACTERS:
            raise checks.refusal("a stop string", f"text of 1 to {MAX_STOP_CHARACTERS} characters", stop)
    return tuple(stops)


def _logit_bias(name: str, value: object) -> dict[int, float]:
    """An id may be in digits, since JSON has no other keys than strings."""
    if not isinstance(value, Mapping):
        raise checks.refusal(name, "a dict from token ids to biases", value)
    biases = {}
    for key in checks.sized(name, value.keys(), MAX_BIASED_IDS):
        is_digits = isinstance(key, str) and re.fullmatch("[0-9]{1,18}", key)
        token_id = checks.integer(f"a token id in {name}", int(key) if is_digits else key, low=0)
        if token_id in biases:
            raise InvalidRequestError(f"{name} has the id {token_id} twice")
        biases[token_id] = checks.number(f"{name}[{token_id}]", value[key], low=-MAX_BIAS, high=MAX_BIAS)
    return biases


def _constraint_text(name: str, value: object) -> str:
    text = checks.label(name, value)
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise InvalidRequestError(f"{name} has {len(text)} characters, and the limit is {MAX_CONSTRAINT_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name} is not valid Unicode: {error}") from None
    return text


def _json_schema(name: str, value: Any) -> dict[str, Any]:
    """A copy, from a dict, its JSON text or a pydantic model."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        schema = json.loads(_constraint_text(name, value)) if isinstance(value, str) else value
        if isinstance(schema, Mapping):
            text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            return dict(json.loads(_constraint_text(name, text)))
    except InvalidRequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}") from None
    raise checks.refusal(name, "a dict, the text of a JSON object, or a pydantic model", value)


def _choices(name: str, value: object) -> tuple[str, ...]:
    if not (choices := checks.sized(name, value, MAX_CHOICES)):
        raise checks.refusal(name, "a list of at least one text", value)
    _constraint_text(name, "".join(checks.label(f"each {name}", choice) for choice in choices))
    return tuple(choices)


_FIELD_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "max_tokens": partial(checks.integer, low=1),
    "min_tokens": partial(checks.integer, low=0),
    "temperature": partial(checks.number, low=0, high=MAX_SCALE),
    "top_k": partial(checks.integer, low=-1),
    "top_p": partial(checks.number, low=0, high=1, open_low=True),
    "min_p": partial(checks.number, low=0, high=1),
    "repetition_penalty": partial(checks.number, low=1 / MAX_SCALE, high=MAX_SCALE),
    "presence_penalty": partial(checks.number, low=-MAX_SCALE, high=MAX_SCALE),
    "frequency_penalty": partial(checks.number, low=-MAX_SCALE, high=MAX_SCALE),
    "logit_bias": _logit_bias,
    "json_schema": _json_schema,
    "regex": _constraint_text,
    "choice": _choices,
    "grammar": _constraint_text,
    "n": partial(checks.integer, low=1, high=MAX_SAMPLES),
    "seed": partial(checks.integer, low=-(2**63), high=2**64 - 1),
    "stop": _stop_strings,
    "stop_token_ids": partial(checks.token_ids, limit=MAX_STOPS),
    "ignore_eos": checks.flag,
    "skip_special_tokens": checks.flag,
    "include_stop_str_in_output": checks.flag,
    "split_reasoning": checks.flag,
    "max_reasoning_tokens": partial(checks.integer, low=0),
    "logprobs": checks.flag,
    "top_logprobs": partial(checks.integer, low=0, high=MAX_TOP_LOGPROBS),
    "logprobs_mode": partial(checks.one_of, choices=get_args(LogprobsMode)),
    "return_sampling_mask": checks.flag,
    "return_routed_experts": checks.flag,
    "num_beams": partial(checks.integer, low=1, high=MAX_BEAMS),
    "length_penalty": partial(checks.number, low=-32, high=32),
    "_checkpoint_filters": checks.flag,
    "_always_samples": checks.flag,
    "_written": partial(checks.integer, low=0),
}

_ROLLOUT: dict[str, Any] = {
    "min_tokens": 0,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "num_beams": 1,
    "logprobs": True,
    "logprobs_mode": "temperature",
    "_checkpoint_filters": False,
}

"""ms-swift's template arguments, applied to a request, its settings and its answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.references import has_images
from infer_engines.requests import InferRequest, RequestConfig
from infer_engines.tokenization.reasoning import split_text
from swiftlite.templates.images import with_default_tags
from swiftlite.templates.installed import InstalledTemplate, has_ms_swift, is_installed
from swiftlite.templates.rendering import JINJA_HINT, Message, Renderer, read_rounds
from swiftlite.templates.templates import RAW, TEMPLATES, Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from infer_engines.images.vision import Vision

Options = Mapping[str, Any]

_ROW_OPTIONS = {"enable_thinking": bool, "preserve_thinking": bool, "response_prefix": str}
_IMAGE_OPTIONS = {"max_pixels", "min_pixels", "resized_height", "resized_width"}  # ms-swift resizes by them
_VERBATIM = {"chat_template": "{{ messages[0]['content'] }}"}


@dataclass(frozen=True)
class Prompting:
    """Call `with_tokenizer(engine.tokenizer)` once the model has loaded: ms-swift's templates need it for a history."""

    template: str | None = None  # ms-swift's name; None is the model's own chat template
    system: str | None = None  # for messages that have no system turn; "" is none, not even the template's
    use_chat_template: bool = True  # False is the last query as raw text
    template_backend: str = "swift"  # "jinja" is the model's own chat template
    enable_thinking: bool | None = None
    response_prefix: str | None = None
    agent_template: str | None = None
    _tokenizer: PreTrainedTokenizerBase | None = field(default=None, kw_only=True, compare=False, repr=False)
    _vision: Vision | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        checks.one_of("template_backend", self.template_backend, choices=("swift", "jinja"))
        if self.template_backend == "jinja" and not self.use_chat_template:
            raise InvalidRequestError("--template_backend jinja is a chat template, and --use_chat_template is false")
        if self.needs_ms_swift and not is_installed(str(self.template)):
            hint = JINJA_HINT if self.use_chat_template else "`--template dummy` gives raw text"
            lack = "the installed ms-swift has none of that name" if has_ms_swift() else "ms-swift is not installed"
            raise UnsupportedError(f"ms-swift's template {self.template!r} cannot be reproduced, and {lack}: {hint}")
        if self.system and not self.use_chat_template:
            raise InvalidRequestError("raw text has no system prompt: drop --system or --use_chat_template false")
        if self.response_prefix and self.uses_own_template:
            raise UnsupportedError(
                "the model's own chat template takes no response prefix: "
                "name one of ms-swift's with --template, or pass --response_prefix ''"
            )

    def settings(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        given = [(spec, getattr(self, spec.name)) for spec in fields(self) if spec.compare]
        return {spec.name: value for spec, value in given if value != spec.default}

    def with_tokenizer(self, tokenizer: PreTrainedTokenizerBase, vision: Vision | None = None) -> Self:
        """With `vision`, `request` may read its images, so a server must not pass it: it admits them only later."""
        return replace(self, _tokenizer=tokenizer, _vision=vision)

    def request(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Options | None = None,
        images: Sequence[Any] = (),
    ) -> InferRequest:
        if not isinstance(messages, list | tuple):
            raise checks.refusal("messages", "a list", messages)
        for message in messages:
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise checks.refusal("a message", "a dict with a role and a content", message)
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise checks.refusal("chat_template_kwargs", "a dict of names and values", chat_template_kwargs)
        if sizes := [name for name in sorted(_IMAGE_OPTIONS) if (chat_template_kwargs or {}).get(name) is not None]:
            raise UnsupportedError(f"chat_template_kwargs cannot set {sizes[0]}: one max_pixels holds for all requests")
        if self.uses_own_template:
            own = self._own_request(with_default_tags(messages, len(images)), tools, chat_template_kwargs)
            return replace(own, images=images)
        if self.needs_ms_swift:
            _check_row_options(options := chat_template_kwargs or {})
            return self._installed.request(with_default_tags(messages, len(images)), tools, options, images)
        if has_images(InferRequest(messages, images)):
            if not self.use_chat_template:
                raise UnsupportedError("images need a chat template, and --use_chat_template is false")
            raise UnsupportedError(f"ms-swift's template {self.template!r} takes no images: {JINJA_HINT}")
        return self._request_for(self._pieces(messages, tools, chat_template_kwargs or {}))

    def config(self, config: RequestConfig) -> RequestConfig:
        """With the template's stop words added. They are its EOS, so `ignore_eos` leaves them out."""
        words = [word for word in (self._template.end_of_turn, *self._template.stop_words) if word]
        if self.needs_ms_swift:  # its answers may be divided by special tokens, as those of gpt_oss are
            words, config = self._installed.stop_words, replace(config, skip_special_tokens=False)
        if not words or config.ignore_eos:
            return config
        return replace(config, stop=tuple(dict.fromkeys([*(config.stop or ()), *words])))

    def answer(self, text: str, chat_template_kwargs: Options | None = None) -> str:
        """The response as ms-swift reports it. A row's own `chat_template_kwargs` may change its prefix."""
        if self._decoder_drops_first_space and not self.uses_own_template:
            text = text.removeprefix(" ")  # the engine keeps it after a prompt of ids
        if self.needs_ms_swift:
            return self._installed.answer(text, chat_template_kwargs or {})
        return self._prefix(chat_template_kwargs or {}) + text

    def answer_after_thought(self, content: str, chat_template_kwargs: Options | None = None) -> str:
        """For `split_reasoning`, under which a thought that the prefix opens or closes is no part of the answer."""
        prefix = self.answer("", chat_template_kwargs)
        return split_text(prefix)[1] + self.answer(content, chat_template_kwargs).removeprefix(prefix)

    @property
    def needs_ms_swift(self) -> bool:
        return self.template_backend == "swift" and self.template is not None and self.template not in TEMPLATES

    @cached_property
    def _installed(self) -> InstalledTemplate:
        if self._tokenizer is None:
            raise UnsupportedError(f"ms-swift's template {self.template!r} needs Prompting.with_tokenizer()")
        names = ("use_chat_template", "enable_thinking", "response_prefix", "agent_template")
        options = {name: getattr(self, name) for name in names}
        return InstalledTemplate(
            str(self.template), self._tokenizer, self._vision, default_system=self.system, **options
        )

    @property
    def uses_own_template(self) -> bool:
        return self.use_chat_template and (self.template_backend == "jinja" or self.template in (None, "dummy"))

    @cached_property
    def _template(self) -> Template:
        named = TEMPLATES.get(self.template or "", RAW)
        if self.use_chat_template:
            return named
        return replace(RAW, stop_words=named.stop_words, trims_newlines=named.trims_newlines)

    def _thinks(self, options: Options) -> bool:
        by_default = self._template.reasons and not self._template.is_hybrid
        return bool(_first_given(options.get("enable_thinking"), self.enable_thinking, by_default))

    def _prefix(self, options: Options) -> str:
        usual = self._template.thinking_prefix if self._thinks(options) else self._template.no_thinking_prefix
        return str(_first_given(options.get("response_prefix"), self.response_prefix, usual))

    def _own_request(
        self, messages: Sequence[Message], tools: Sequence[Any] | None, options: Options | None
    ) -> InferRequest:
        if tools and self.agent_template and self.template_backend == "swift":
            raise UnsupportedError(f"--agent_template needs one of ms-swift's templates in --template; {JINJA_HINT}")
        system = _first_given(self.system, self._template.default_system)
        if system is not None and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": system}, *messages]
        if self.enable_thinking is not None or self._template.is_hybrid:
            options = {**(options or {}), "enable_thinking": self._thinks(options or {})}
        return InferRequest(messages, tools=tools, chat_template_kwargs=options)

    def _pieces(self, messages: Sequence[Message], tools: object, options: Options) -> list[str]:
        _check_row_options(options)
        system, rounds = read_rounds(messages)
        if not self.use_chat_template:
            if tools or any(round_.results for round_ in rounds):
                raise UnsupportedError("tools need a chat template, and --use_chat_template is false")
            if system is not None and self.template == "gemma3_text":  # the one that keeps it, in the query
                raise UnsupportedError("raw text has no system prompt, and --use_chat_template is false")
            system, rounds = None, rounds[-1:]
        elif system is None:
            system = _first_given(self.system, self._template.default_system) or None
        drops_reasoning = self._template.reasons or self._thinks(options)
        renderer = Renderer(
            self._template,
            self.agent_template or self._template.agent,
            self._prefix(options),
            keeps_reasoning=_first_given(options.get("preserve_thinking"), not drops_reasoning),
        )
        return renderer.pieces(system, rounds, tools)

    def _request_for(self, pieces: list[str]) -> InferRequest:
        if self._tokenizer is not None:
            before, after = self._special_ids
            return InferRequest(token_ids=[*before, *(id_ for piece in pieces for id_ in self._encode(piece)), *after])
        if len(pieces) > 1:
            raise UnsupportedError("ms-swift tokenises earlier answers apart, which needs Prompting.with_tokenizer()")
        if self._template.adds_special_tokens:
            return InferRequest(prompt="".join(pieces))
        return InferRequest("".join(pieces), chat_template_kwargs=_VERBATIM)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        assert self._tokenizer is not None
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"the prompt is not valid Unicode: {error}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    @cached_property
    def _special_ids(self) -> tuple[list[int], list[int]]:
        """Those before the prompt, and those after it."""
        if not self._template.adds_special_tokens:
            return [], []
        bare, wrapped = self._encode("a"), self._encode("a", add_special_tokens=True)
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]

    @cached_property
    def _decoder_drops_first_space(self) -> bool:
        if self._tokenizer is None:
            return False
        return not self._tokenizer.decode(self._encode("a b")[len(self._encode("a")) :]).startswith(" ")


def check_together(given: Options) -> None:
    """For fields of `Prompting` that a user gave at once. One of them may well override a checkpoint's other."""
    if given.get("agent_template") and given.get("template_backend") == "jinja":
        raise InvalidRequestError("--agent_template has no effect with --template_backend jinja: drop one of them")
    if given.get("enable_thinking") is not None and not given.get("use_chat_template", True):
        raise InvalidRequestError("--enable_thinking has no effect with --use_chat_template false: drop one of them")


def _check_row_options(options: Options) -> None:
    for name, value in options.items():
        if value is not None and name not in _ROW_OPTIONS:
            raise UnsupportedError(f"ms-swift's templates ignore chat_template_kwargs[{name!r}]: {JINJA_HINT}")
        if value is not None and not isinstance(value, _ROW_OPTIONS[name]):
            raise checks.refusal(name, f"a {_ROW_OPTIONS[name].__name__}", value)


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)

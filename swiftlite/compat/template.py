"""What a script passes as `template`, which turns messages into a prompt, and the streamers for `model.generate`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from queue import Queue
from typing import TYPE_CHECKING, Any, Self

from infer_engines import requests
from infer_engines.images.references import listed_images, map_images
from infer_engines.streamer import TokenStreamer
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite.compat.refusals import refusal, refuse_if_set
from swiftlite.compat.requests import InferRequest
from swiftlite.templates.images import add_image_tags, count_image_tags, find_image
from swiftlite.templates.prompting import Prompting, check_together

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Template:
    processor: Any  # as in ms-swift, a text model's is its tokenizer
    prompting: Prompting
    max_pixels: int | None = None

    @classmethod
    def of(cls, processor: Any, prompting: Prompting, max_pixels: int | None = None) -> Template:
        return cls(processor, prompting.with_tokenizer(_tokenizer_of(processor)), max_pixels)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return _tokenizer_of(self.processor)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end a turn."""
        words = self.prompting.config(requests.RequestConfig()).stop or ()
        spellings = [self.tokenizer.encode(word, add_special_tokens=False) for word in words]
        return frozenset([self.tokenizer.eos_token_id, *(ids[0] for ids in spellings if len(ids) == 1)])

    def engine_request(self, request: InferRequest) -> requests.InferRequest:
        """As in ms-swift, a final assistant message is the start of the answer."""
        messages = request.messages
        if (
            _ends_with_assistant(messages)
            and messages[-1].get("content") is None
            and not messages[-1].get("tool_calls")
        ):
            messages = messages[:-1]
        images = [request.images] if isinstance(request.images, str) else request.images
        images = listed_images(requests.InferRequest([], images))
        if images and isinstance(messages, list | tuple):
            messages = add_image_tags(messages, len(images) - count_image_tags(messages))
        own = self.prompting.request(messages, request.tools, request.chat_template_kwargs, images)
        own = map_images(own, find_image)
        if not _ends_with_assistant(own.messages):
            return own
        options = {"continue_final_message": True, **(own.chat_template_kwargs or {})}
        return replace(own, chat_template_kwargs=options)


def _tokenizer_of(processor: Any) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = processor.tokenizer if hasattr(processor, "image_processor") else processor
    return tokenizer


def _ends_with_assistant(messages: object) -> bool:
    last = messages[-1] if isinstance(messages, list | tuple) and messages else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def get_template(
    processor: Any,
    default_system: str | None = None,
    max_length: int | None = None,
    *,
    template_type: str | None = None,
    max_pixels: int | None = None,
    agent_template: str | None = None,
    use_chat_template: bool = True,
    template_backend: str = "swift",
    response_prefix: str | None = None,
    enable_thinking: bool | None = None,
    **others: Any,
) -> Template:
    if max_length is not None:
        raise refusal("max_length", "give the engine max_model_len")
    refuse_if_set(others, dict.fromkeys(others, "get_template has no such option here"))
    prompting = Prompting(
        template=template_type,
        system=default_system,
        use_chat_template=use_chat_template,
        template_backend=template_backend,
        enable_thinking=enable_thinking,
        response_prefix=response_prefix,
        agent_template=agent_template,
    )
    check_together(vars(prompting))
    return Template.of(processor, prompting, max_pixels)


def checked_template(template: object, *engines_own: object) -> Template:
    if not isinstance(template, Template):
        raise refusal("this template", "make it with swiftlite.compat's get_template")
    if engines_own and not any(template.processor is own for own in engines_own):
        raise refusal("this template", "it has another tokenizer than the engine, so make it from engine.processor")
    return template


class InferStreamer:
    """One answer's text as ms-swift gives it: with stop strings and special tokens, all but those that end a turn."""

    def __init__(self, template: Template, **decode_kwargs: Any) -> None:
        skip_special_tokens = decode_kwargs.pop("skip_special_tokens", False)
        request = decode_kwargs.pop("template_inputs", None)  # it may have a response prefix of its own
        for name, value in decode_kwargs.items():
            if value:
                raise refusal(name, "of the options for decoding, InferStreamer takes only skip_special_tokens")
        template = checked_template(template)
        hidden = template.end_ids | template.vocabulary.special_ids if skip_special_tokens else template.end_ids
        self._streamer = TokenStreamer(template.vocabulary, hidden_ids=hidden)
        self._opening = template.prompting.answer("", request and request.chat_template_kwargs)
        self._tokens_read = 0

    def get_printable_text(self, raw_tokens: Sequence[int], is_finished: bool) -> str:
        """Takes all of the answer's ids so far, and returns the text that earlier calls have not."""
        text = self._opening + "".join(self._streamer.push(int(token)) for token in raw_tokens[self._tokens_read :])
        self._opening, self._tokens_read = "", len(raw_tokens)
        return text + self._streamer.flush() if is_finished else text


class TokensIteratorStreamer:
    """The `streamer` of a `generate` on another thread. It yields the prompt, and then each step's ids."""

    def __init__(self) -> None:
        self.queue: Queue[Tensor | None] = Queue()

    def put(self, value: Tensor) -> None:
        self.queue.put(value)

    def end(self) -> None:
        self.queue.put(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tensor:
        if (token_ids := self.queue.get()) is None:
            self.end()  # or reading again would wait for ever
            raise StopIteration
        return token_ids


class LogitsStreamer:
    """A logits processor that changes nothing, and puts each step's scores on `queue`."""

    def __init__(self) -> None:
        self.queue: Queue[Tensor] = Queue()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.queue.put(scores)
        return scores

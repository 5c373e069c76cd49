"""Turns a request into prompt ids, the same for every backend."""

import copy
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from infer_engines import checks
from infer_engines.errors import ContextFullError, InvalidRequestError
from infer_engines.images.references import check_count, listed_images, separate_images
from infer_engines.models.spec import ModelInfo
from infer_engines.requests import InferRequest
from infer_engines.tokenization.chat_template import ChatTemplate, Messages, text_of

# Text is refused unread past this many characters for each token of the context. Prose has about four.
CHARACTERS_PER_TOKEN_LIMIT = 32
MIN_CHARACTER_LIMIT = 100_000


@dataclass(frozen=True)
class Prompt:
    """Until `PromptEncoder.prepare`, its images are as the request named them, and each may have just one id."""

    token_ids: tuple[int, ...]
    images: tuple[Any, ...] = ()
    text: str | None = None  # unless the ids were given
    add_special_tokens: bool = False


class PromptEncoder:
    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._tokenizer = info.tokenizer
        self._template = ChatTemplate(info.tokenizer, info.name)
        self._character_limit = max(MIN_CHARACTER_LIMIT, CHARACTERS_PER_TOKEN_LIMIT * info.max_model_len)
        self._lock = threading.Lock()
        self._own_tokenizer: Any = None

    def encode(self, request: InferRequest, *, finished: bool = False) -> Prompt:
        """With `finished`, a chat that ends in the assistant's turn gets no opening of another. Reads no file."""
        if not isinstance(request.tools, list | tuple | None):
            raise checks.refusal("tools", "a list", request.tools)
        options = request.chat_template_kwargs
        if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
            raise checks.refusal("chat_template_kwargs", "a dict of names and values", options)
        images = listed_images(request)
        if request.messages is not None:
            prompt = self._of_chat(request, images, finished)
        elif request.tools or request.chat_template_kwargs:
            raise InvalidRequestError("tools and chat_template_kwargs go to the chat template, so they need messages")
        elif request.prompt is not None:
            if not isinstance(text := request.prompt, str):
                raise checks.refusal("prompt", "a string", text)
            vision = self._info.vision
            prompt = self._of_text(vision.with_markers(text) if vision else text, images, add_special_tokens=True)
        elif isinstance(request.token_ids, set | frozenset):
            raise checks.refusal("token_ids", "a list, which has an order", request.token_ids)
        else:
            prompt = Prompt(checks.token_ids("token_ids", request.token_ids, self._character_limit), tuple(images))
        self._check_ids(prompt.token_ids, None if prompt.images else ())
        if prompt.images:
            from infer_engines.images.decoding import as_it_is_now

            prompt = replace(prompt, images=tuple(map(as_it_is_now, prompt.images)))
        return prompt

    def prepare(self, prompt: Prompt) -> Prompt:
        """The slow part: reads the images, and gives each its ids."""
        vision = self._info.vision
        assert vision is not None
        images = vision.prepare(prompt.images, self._info.max_model_len)
        if prompt.text is None:
            token_ids = vision.expand_ids(prompt.token_ids, images)
        else:
            token_ids = self._tokenize(vision.expand_text(prompt.text, images), prompt.add_special_tokens)
        self._check_ids(token_ids, images)
        return replace(prompt, token_ids=token_ids, images=images)

    def _check_ids(self, token_ids: tuple[int, ...], images: tuple[Any, ...] | None) -> None:
        """`images` is None while they are unread."""
        if not token_ids:
            raise InvalidRequestError("the prompt is empty")
        if len(token_ids) > self._info.max_model_len:
            raise ContextFullError(
                f"the prompt has {len(token_ids)} tokens{' with its images' if images else ''}, "
                f"and the context (max_model_len) is {self._info.max_model_len}"
            )
        checks.in_vocabulary("the prompt", token_ids, self._info.vocab_size)
        if self._info.vision and images is not None:
            self._info.vision.starts(token_ids, images)

    def _of_chat(self, request: InferRequest, images: list[Any], finished: bool) -> Prompt:
        messages = checks.sized("messages", request.messages, limit=self._info.max_model_len)
        if self._info.vision:
            messages, images = separate_images(messages, images)
        text = self._template.render(self._checked(messages, bool(images)), request, finished=finished)
        # As a processor does: some of their templates leave the first token to the tokenizer.
        bos = self._tokenizer.bos_token
        lacks_bos = self._info.vision is not None and not (bos and text.startswith(bos))
        return self._of_text(text, images, add_special_tokens=lacks_bos)

    def _of_text(self, text: str, images: list[Any], *, add_special_tokens: bool) -> Prompt:
        self._check_size(len(text))
        if vision := self._info.vision:
            check_count(text.count(vision.marker), len(images), vision.marker)
        return Prompt(self._tokenize(text, add_special_tokens), tuple(images), text, add_special_tokens)

    def _tokenize(self, text: str, add_special_tokens: bool) -> tuple[int, ...]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"the prompt is not valid Unicode: {error}") from None
        if not text:
            return ()
        with self._lock:
            # A fast tokenizer keeps each call's truncation as its own state, and a trainer's threads may be using it.
            own = self._own_tokenizer
            if own is None or len(own.added_tokens_decoder) != len(self._tokenizer.added_tokens_decoder):
                own = self._own_tokenizer = copy.deepcopy(self._tokenizer)
            return tuple(own.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _check_size(self, characters: int) -> None:
        if characters > self._character_limit:
            raise InvalidRequestError(
                f"the prompt has {characters} characters, and the limit is {self._character_limit} "
                f"for a context (max_model_len) of {self._info.max_model_len} tokens"
            )

    def _checked(self, messages: Messages, has_images: bool) -> Messages:
        characters = 0
        for message in messages:
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise checks.refusal("a message", "a dict with a role and a content", message)
            characters += len(text_of(message, beside_images=has_images))
        if not characters and not has_images:
            raise InvalidRequestError("the prompt is empty: no message has any text")
        self._check_size(characters)
        return messages

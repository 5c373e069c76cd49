"""Turns a request into prompt ids, the same for every backend."""

import copy
import itertools
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import jinja2

from infer_engines import checks
from infer_engines.backends.base import ModelInfo
from infer_engines.errors import ContextFullError, InvalidRequestError, UnsupportedError
from infer_engines.requests import InferRequest

# Text is refused unread past this many characters for each token of the context. Prose has about four.
CHARACTERS_PER_TOKEN_LIMIT = 32
MIN_CHARACTER_LIMIT = 100_000

# Arguments of `apply_chat_template` itself that a request may set. Other names are variables of the template.
_RENDER_OPTIONS = {"add_generation_prompt", "continue_final_message", "chat_template"}

Messages = list[dict[str, Any]]


class PromptEncoder:
    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._tokenizer = info.tokenizer
        self._character_limit = max(MIN_CHARACTER_LIMIT, CHARACTERS_PER_TOKEN_LIMIT * info.max_model_len)
        self._lock = threading.Lock()
        self._own_tokenizer: Any = None

    def encode(self, request: InferRequest, *, finished: bool = False) -> tuple[int, ...]:
        """With `finished`, a chat that ends in the assistant's turn gets no opening of another."""
        if not isinstance(request.tools, list | tuple | None):
            raise checks.refusal("tools", "a list", request.tools)
        options = request.chat_template_kwargs
        if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
            raise checks.refusal("chat_template_kwargs", "a dict of names and values", options)
        if request.messages is not None:
            ids = self._tokenize(self._render_chat(request, finished), add_special_tokens=False)
        elif request.tools or request.chat_template_kwargs:
            raise InvalidRequestError("tools and chat_template_kwargs go to the chat template, so they need messages")
        elif request.prompt is not None:
            ids = self._tokenize(request.prompt, add_special_tokens=True)
        elif isinstance(request.token_ids, set | frozenset):
            raise checks.refusal("token_ids", "a list, which has an order", request.token_ids)
        else:
            ids = checks.token_ids("token_ids", request.token_ids, limit=self._character_limit)
        if not ids:
            raise InvalidRequestError("the prompt is empty")
        if len(ids) > self._info.max_model_len:
            raise ContextFullError(
                f"the prompt has {len(ids)} tokens, and the context (max_model_len) is {self._info.max_model_len}"
            )
        checks.in_vocabulary("the prompt", ids, self._info.vocab_size)
        return ids

    def _tokenize(self, text: object, *, add_special_tokens: bool) -> tuple[int, ...]:
        if not isinstance(text, str):
            raise checks.refusal("prompt", "a string", text)
        self._check_size(len(text))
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

    def _render_chat(self, request: InferRequest, finished: bool) -> str:
        messages = self._checked_messages(request.messages)
        options = request.chat_template_kwargs or {}
        if "tools" in options:
            raise InvalidRequestError("tools is a field of the request, not one of its chat_template_kwargs")
        if not (self._tokenizer.chat_template or options.get("chat_template")):
            raise InvalidRequestError(
                f"{self._info.name} has no chat template: use InferRequest(prompt=...) for raw text"
            )
        closed = options.get("continue_final_message") or (finished and messages[-1]["role"] == "assistant")
        arguments = {"add_generation_prompt": not closed, **options}
        text = self._apply_template(messages, tools=request.tools or None, **arguments)

        if request.tools and text == self._apply_template(messages, **arguments):
            raise UnsupportedError(f"the chat template of {self._info.name} ignores tools")
        for name in options.keys() - _RENDER_OPTIONS:
            if name not in _variables(self._tokenizer.get_chat_template(options.get("chat_template"), request.tools)):
                raise UnsupportedError(f"the chat template of {self._info.name} ignores chat_template_kwargs[{name!r}]")
        return text

    def _apply_template(self, messages: Messages, /, **arguments: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from error

    def _checked_messages(self, given: object) -> Messages:
        messages = []
        characters = 0
        for message in checks.sized("messages", given, limit=self._info.max_model_len):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise checks.refusal("a message", "a dict with a role and a content", message)
            text = text_of(message)
            characters += len(text)
            flatten = isinstance(message.get("content"), list | tuple) and not self._template_takes_parts
            messages.append({**message, "content": text} if flatten else dict(message))
        if not characters:
            raise InvalidRequestError("the prompt is empty: no message has any text")
        self._check_size(characters)
        return messages

    @cached_property
    def _template_takes_parts(self) -> bool:
        """Whether the template reads OpenAI's lists of content parts, rather than failing or printing the list."""
        as_parts = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
        try:
            return self._apply_template(as_parts) == self._apply_template([{"role": "user", "content": "a"}])
        except InvalidRequestError:
            return False


@lru_cache(maxsize=8)
def _variables(template: str) -> set[str]:
    """Lexed and not parsed, because transformers adds tags of its own to Jinja."""
    tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(template) if kind != "whitespace"]
    return {text for (_, before), (kind, text) in itertools.pairwise(tokens) if kind == "name" and before != "."}


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message.get("tool_calls"):
        return ""
    if not isinstance(content, Sequence) or not all(isinstance(part, Mapping) for part in content):
        raise checks.refusal("a message's content", "a string or a list of content parts", content)
    for part in content:
        if part.get("type") != "text":
            raise UnsupportedError(f"content parts of type {part.get('type')!r} are not supported, only text")
        if not isinstance(part.get("text"), str):
            raise checks.refusal("a content part's text", "a string", part.get("text"))
    return "\n".join(part["text"] for part in content)

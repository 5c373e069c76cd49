"""The model of a server that has only OpenAI's API. That server applies the chat template."""

import asyncio
import base64
import contextlib
import io
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx  # Gradio's. SGLang pins one release of `openai`, whose releases differ in their HTTP client

from infer_engines.backends.remote.http import HttpTransport
from infer_engines.errors import EngineError, InvalidRequestError, UnsupportedError
from infer_engines.images.decoding import read_image
from infer_engines.requests import RequestConfig
from infer_engines.sampling.seeds import seed_for
from infer_engines.tokenization.reasoning import split_text
from swiftlite.app.models import Answers, Said

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_SENT = (*_NEUTRAL, "max_tokens", "stop", "seed", "json_schema")
_LIST_SECONDS = 30
_ANSWER_TIMEOUT = httpx.Timeout(600, connect=10)
_MAX_TOKENS = 32768  # where the server does not tell its context

Card = dict[str, Any]


class OpenAIServer:
    """`url` may lack its `/v1`. Like the remote backend, it takes no proxy and no key from the environment."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._http: dict[str, Any] = {
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
            "trust_env": False,
            "verify": ssl.create_default_context(),
            "follow_redirects": True,
        }
        root = HttpTransport(url, api_key, None, _LIST_SECONDS).url  # which checks the URL and the key
        self.url = f"{root}/v1"
        self.cards = self._list_models()
        if not self.cards and not url.rstrip("/").endswith("/v1") and urlsplit(root).path:
            self.url = root  # such as /v1beta/openai
            self.cards = self._list_models()

    @property
    def is_swift_deploy(self) -> bool:
        return any(card.get("owned_by") == "swiftlite" for card in self.cards)

    def card(self, name: str | None) -> Card:
        """Some servers list no models, or not every name that they take."""
        if name:
            return next((card for card in self.cards if card["id"] == name), {"id": name})
        if len(self.cards) == 1:
            return self.cards[0]
        names = ", ".join(card["id"] for card in self.cards[:20]) or "no models"
        raise InvalidRequestError(f"the server at {self.url} lists {names}: name one with --model")

    async def choices(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Of each chunk of a chat completion, or of the whole one."""
        with self._failures():
            async with (
                httpx.AsyncClient(**self._http, timeout=_ANSWER_TIMEOUT) as client,
                client.stream("POST", f"{self.url}/chat/completions", json=body) as reply,
            ):
                if reply.is_success and body["stream"]:
                    async for event in _events(reply):
                        for choice in self._parsed(event).get("choices") or ():
                            yield choice
                else:
                    await reply.aread()
                    for choice in self._whole(reply).get("choices") or ():
                        yield {"delta": choice.get("message"), "finish_reason": choice.get("finish_reason") or "stop"}

    def _list_models(self) -> list[Card]:
        with self._failures():
            reply = httpx.get(f"{self.url}/models", **self._http, timeout=_LIST_SECONDS)
        if reply.status_code == 404 or (reply.is_success and not _json_object(reply.content)):
            return []
        return list(self._whole(reply).get("data") or ())

    def _whole(self, reply: httpx.Response) -> dict[str, Any]:
        if reply.status_code == 401:
            raise InvalidRequestError(f"the key is missing or wrong: pass that of {self.url} as --api_key")
        return self._parsed(reply.content or f"status {reply.status_code}".encode(), failed=not reply.is_success)

    def _parsed(self, content: bytes, *, failed: bool = False) -> dict[str, Any]:
        body = _json_object(content)
        if body is not None and not (failed or body.get("error")):
            return body
        error = body and (body.get("error") or body)
        said = (error.get("message") if isinstance(error, dict) else error) or content.decode(errors="replace")
        raise EngineError(f"the server at {self.url} answered: {str(said)[:1000]}")

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise EngineError(f"the connection to the server at {self.url} failed: {cause}") from None


class OpenAIModel:
    def __init__(
        self, server: OpenAIServer, name: str | None, config: RequestConfig, system: str, *, streams: bool = True
    ) -> None:
        for spec in fields(config):
            if spec.name not in _SENT and getattr(config, spec.name) != spec.default:
                raise UnsupportedError(f"--{spec.name} needs swift deploy, and {server.url} is another server")
        card = server.card(name)
        self.name, self.system, self.config, self.restarts = str(card["id"]), system, config, 0
        self.max_tokens = int(card.get("max_model_len") or _MAX_TOKENS)
        defaults = _NEUTRAL | {"max_tokens": self.max_tokens}
        self.starts = defaults | _given(config, tuple(defaults))
        self.thought_opening = ""
        self._server, self._streams = server, streams

    async def answer(self, chat: Sequence[Said], system: str, config: RequestConfig, attempt: int) -> Answers:
        messages: list[Any] = [{"role": "system", "content": system}] if system else []
        messages += await asyncio.to_thread(lambda: [*map(_message, chat)])
        body = {"model": self.name, "messages": messages, "stream": self._streams, **_settings(config, attempt)}
        thought, text, finish_reason = "", "", None
        async with contextlib.aclosing(self._server.choices(body)) as choices:
            async for choice in choices:
                delta = choice.get("delta") or {}
                thought += delta.get("reasoning_content") or delta.get("reasoning") or ""
                text += delta.get("content") or ""
                finish_reason = choice.get("finish_reason") or finish_reason
                yield _with_thought(thought, text), None
        yield _with_thought(thought, text), finish_reason
        if finish_reason in (None, "content_filter"):
            why = "its content filter stopped it" if finish_reason else "its reply ended too soon"
            raise EngineError(f"the server at {self._server.url} did not finish the answer: {why}")


async def _events(reply: httpx.Response) -> AsyncIterator[bytes]:
    """The data of server-sent events. `aiter_lines` would also end a line at a U+2028 in the answer."""
    unread, data = b"", b""
    async for piece in reply.aiter_bytes():
        *lines, unread = (unread + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data += line.removeprefix(b"data:").strip()
            elif data == b"[DONE]":
                return
            elif data and not line.strip():
                yield data
                data = b""


def _json_object(content: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(content)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _given(config: RequestConfig, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(config, name)) is not None}


def _settings(config: RequestConfig, attempt: int) -> dict[str, Any]:
    """The server's defaults are unknown, so the temperature always goes. Some servers refuse the other fields."""
    settings = {"temperature": _NEUTRAL["temperature"]} | _given(config, _SENT)
    if config.seed is not None:
        settings["seed"] = seed_for(config.seed, attempt) % 2**31
    if (schema := settings.pop("json_schema", None)) is not None:
        named = {"name": "answer", "schema": json.loads(schema) if isinstance(schema, str) else schema}
        settings["response_format"] = {"type": "json_schema", "json_schema": named}
    return settings


def _message(said: Said) -> dict[str, Any]:
    if said.role == "assistant":  # these servers take no earlier thought in the content
        return {
            "role": said.role,
            "content": split_text(said.text)[1] if said.text.startswith("<think>") else said.text,
        }
    if not said.images:
        return {"role": said.role, "content": said.text}
    parts: list[dict[str, Any]] = []
    for text, image in zip(said.around_images(), [*said.images, None], strict=True):
        parts += [{"type": "text", "text": text}] if text else []
        parts += [{"type": "image_url", "image_url": {"url": _data_uri(image)}}] if image else []
    return {"role": said.role, "content": parts}


def _data_uri(path: Path) -> str:
    """Upright, and in a format that every server reads. A photograph would be ten times as large as a PNG."""
    try:
        image = read_image(path)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"cannot use the image {path.name!r}: {error}") from None
    kind = "jpeg" if path.suffix.lower() in (".jpg", ".jpeg") else "png"
    image.save(file := io.BytesIO(), kind, quality=95)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _with_thought(thought: str, text: str) -> str:
    """As a model writes it, which is how the page knows a thought."""
    return f"<think>{thought}{'</think>' if text else ''}{text}" if thought else text

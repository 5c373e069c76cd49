"""vLLM's /tokenize and /detokenize."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Response

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from swiftlite.server.openai.chat import ChatReply
from swiftlite.server.openai.fields import Body, given
from swiftlite.server.service import Service

_THREADS = 4  # few, since each may hold decoded images, and apart from those that generation waits for


class Tokenization:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._threads = ThreadPoolExecutor(_THREADS, "swiftlite-tokenize")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def tokenize(self, body: Body) -> Response:
        return await self._answer(self._tokens, body)

    async def detokenize(self, body: Body) -> Response:
        return await self._answer(self._text, body)

    async def _answer(self, reply: Callable[[Body], dict[str, Any]], body: Body) -> Response:
        self._service.state()  # for its error
        text = await asyncio.get_running_loop().run_in_executor(self._threads, lambda: json.dumps(reply(body)))
        return Response(text, media_type="application/json")

    def _tokens(self, body: Body) -> dict[str, Any]:
        engine, body = self._service.engine, {name: value for name, value in body.items() if value is not None}
        spells = checks.flag("return_token_strs", body.pop("return_token_strs", False))
        if ("prompt" in body) == ("messages" in body):
            raise InvalidRequestError("the request takes exactly one of prompt and messages")
        prompts = engine.core.input_processor.prompt_encoder
        if "messages" in body:
            [request] = ChatReply.parse(body, self._service).requests
            token_ids = prompts.ids_of_any_length(request)
        else:
            body = self._checked(body, "prompt", "add_special_tokens")
            if not isinstance(body["prompt"], str):
                raise checks.refusal("prompt", "a string", body["prompt"])
            adds = checks.flag("add_special_tokens", body.get("add_special_tokens", True))
            token_ids = prompts.ids_of_text(body["prompt"], add_special_tokens=adds)
        spellings = engine.tokenizer.convert_ids_to_tokens(list(token_ids)) if spells else None
        reply = {"count": len(token_ids), "max_model_len": engine.max_model_len}
        return reply | {"tokens": token_ids, "token_strs": spellings}

    def _text(self, body: Body) -> dict[str, Any]:
        inputs = self._service.engine.core.input_processor
        token_ids = inputs.prompt_encoder.checked_ids("tokens", self._checked(body, "tokens").get("tokens"))
        return {"prompt": inputs.vocabulary.decode(token_ids)}

    def _checked(self, body: Body, *own: str) -> dict[str, Any]:
        """All the models have one tokenizer, so none needs to be named."""
        body = given("the request", body, ["model", *own], {})
        if "model" in body:
            self._service.models.find(body["model"])
        return body

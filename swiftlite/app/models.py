"""What the page needs of the model that it chats with, and that model on an engine."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from infer_engines.errors import EngineError, ServerRestartedError
from infer_engines.generation_config import resolve
from infer_engines.images.references import TAG
from infer_engines.protocol import Capability
from infer_engines.requests import InferRequest, RequestConfig
from infer_engines.tokenization.reasoning import form_in_template
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.data.examples import Message

FILTERS = ("top_p", "top_k", "min_p")

Answers = AsyncGenerator[tuple[str, str | None], None]  # the text so far, and at last why it ended


@dataclass(frozen=True)
class Said:
    role: str
    text: str
    images: tuple[Path, ...] = ()

    def around_images(self) -> list[str]:
        """The texts between which the images go. Tags are their places if there is one for each, and else mere text."""
        pieces = self.text.split(TAG)
        return pieces if len(pieces) == len(self.images) + 1 else [*[""] * len(self.images), self.text]


class ChatModel(Protocol):
    name: str
    system: str  # the operator's system prompt
    config: RequestConfig  # of the flags
    starts: dict[str, Any]  # the sampling settings that are in effect under `config`
    max_tokens: int  # the most that can be asked for
    restarts: int  # of its server
    thought_opening: str  # the marker with which the prompt opens a thought, and which the answer so lacks

    def answer(self, chat: Sequence[Said], system: str, config: RequestConfig, attempt: int) -> Answers: ...


class EngineModel:
    """`reconnect` gives a new engine for a server that has restarted, and the name of the model that it now has."""

    def __init__(
        self,
        runner: BatchRunner,
        name: str,
        *,
        streams: bool = True,
        reconnect: Callable[[], tuple[BatchRunner, str]] | None = None,
    ) -> None:
        self.name, self.config, self.restarts = name, runner.config, 0
        self.system = runner.prompting.system or ""
        self.starts, self.max_tokens = _settings_in_effect(runner), runner.engine.max_model_len
        self.thought_opening = _thought_opening(runner)
        self._runner, self._streams, self._reconnect = runner, streams, reconnect
        self._stale_starts: dict[str, Any] = {}  # which the sliders show, and the server no longer has as defaults
        self._reconnecting = threading.Lock()

    async def answer(self, chat: Sequence[Said], system: str, config: RequestConfig, attempt: int) -> Answers:
        for may_reconnect in (self._reconnect is not None, False):
            runner = self._runner
            try:
                async with contextlib.aclosing(self._answer(runner, chat, system, config, attempt)) as answers:
                    async for answer in answers:
                        yield answer
                return
            except EngineError as error:  # another tab may have replaced the engine, and closed this one
                if not (may_reconnect and (isinstance(error, ServerRestartedError) or runner is not self._runner)):
                    raise
            await asyncio.to_thread(self._replace, runner)

    def _replace(self, stale: BatchRunner) -> None:
        assert self._reconnect is not None
        with self._reconnecting:
            if self._runner is stale:
                runner, self.name = self._reconnect()
                differ = _settings_in_effect(runner) != self.starts
                self._runner, self._stale_starts = runner, self.starts if differ else {}
                self.thought_opening = _thought_opening(runner)
                self.restarts += 1
                stale.engine.close()

    async def _answer(
        self, runner: BatchRunner, chat: Sequence[Said], system: str, config: RequestConfig, attempt: int
    ) -> Answers:
        engine, adapter, prompting = runner.engine, runner.adapter, runner.prompting
        request = _request(runner, chat, system)
        shown = {name: value for name, value in self._stale_starts.items() if getattr(config, name) is None}
        config = replace(runner, config=replace(config, **shown)).config_for(attempt)
        if not (self._streams and Capability.STREAMING in engine.capabilities):
            [whole] = (await engine.infer_async(request, config, adapter_request=adapter)).choices
            yield prompting.answer(whole.message.content), whole.finish_reason
            return
        written = ""
        with contextlib.closing(engine.stream_async(request, config, adapter_request=adapter)) as stream:
            async for chunk in stream:
                for choice in chunk.choices:
                    written += choice.delta.content
                    yield prompting.answer(written), choice.finish_reason


def _settings_in_effect(runner: BatchRunner) -> dict[str, Any]:
    engine = runner.engine
    in_effect = resolve(runner.config, engine.generation_config, engine.tokenizer)
    # Greedy decoding turns the filters off, and these are the ones that a higher temperature would bring.
    sampling = resolve(replace(runner.config, temperature=1.0), engine.generation_config, engine.tokenizer)
    return {name: getattr(sampling, name) for name in (*FILTERS, "repetition_penalty")} | {
        "temperature": in_effect.temperature,
        "max_tokens": in_effect.max_tokens or engine.max_model_len,
    }


def _thought_opening(runner: BatchRunner) -> str:
    tokenizer, prompting = runner.engine.tokenizer, runner.prompting
    form = form_in_template(tokenizer)
    if not form or not prompting.uses_own_template or prompting.answer(""):  # a prefix is part of the answer
        return ""
    if any(token.special and str(token) == form.close for token in tokenizer.added_tokens_decoder.values()):
        return ""  # the text may not show where the thought ends
    request = prompting.request([{"role": "user", "content": "Hi"}])
    options = {"add_generation_prompt": True, **(request.chat_template_kwargs or {})}
    prompt = tokenizer.apply_chat_template(request.messages, tokenize=False, **options)
    return form.open if prompt.rstrip().endswith(form.open) else ""


def _request(runner: BatchRunner, chat: Sequence[Said], system: str) -> InferRequest:
    vision, prompting = getattr(runner.engine, "vision", None), runner.prompting

    def as_text(text: str) -> str:
        """Such as `<image >`. Without the space, a vision model would read it as the place of an image."""
        for marker in (TAG, vision.marker) if vision else ():
            text = text.replace(marker, f"{marker[:-1]} {marker[-1]}")
        return text

    messages: list[Message] = [
        {"role": said.role, "content": TAG.join(map(as_text, said.around_images()))} for said in chat
    ]
    # The box starts with the operator's system prompt, and an empty one is the template's default.
    prompting = replace(prompting, system=as_text(system) or (None if prompting.system else prompting.system))
    return prompting.request(messages, images=[image for said in chat for image in said.images])

"""The page's layout, its sampling controls, and what its buttons do."""

import contextlib
import html
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gradio as gr

from infer_engines.errors import SwiftliteError
from infer_engines.generation_config import resolve
from infer_engines.logs import logger
from infer_engines.requests import RequestConfig
from swiftlite.app.conversation import Conversation, Question, Turn
from swiftlite.batch.batch_runner import BatchRunner

# The lowest value, the highest and the step. A range grows to take in its starting value.
_SLIDERS = {
    "temperature": (0, 2, 0.01),
    "top_p": (0.01, 1, 0.01),
    "top_k": (0, 200, 1),
    "min_p": (0, 1, 0.01),
    "repetition_penalty": (1, 2, 0.01),
}

MAX_TABS = 1000  # whose conversations are kept

CSS = """
#chat .verbatim { white-space: pre-wrap; overflow-wrap: anywhere; }
#status .error { color: var(--error-text-color); overflow-wrap: anywhere; }
/* Gradio's own: its bin would empty the page and not the history, and its share button posts to another host. */
#chat .icon-button-wrapper { display: none; }
#reopen { display: none; }
"""

_CHINESE = {
    "Message": "消息",
    "System prompt": "系统提示词",
    "Stop": "停止",
    "Retry": "重试",
    "Clear": "清空",
    "Stopped.": "已停止。",
    "Cut at the token limit.": "已达到长度上限。",
}
_REOPEN_SOON = "() => { setTimeout(() => document.getElementById('reopen').click(), 1000); }"
_ENDINGS = {"abort": "Stopped.", "length": "Cut at the token limit."}

Updates = dict[Any, Any]


class Controls:
    """The sampling sliders: where they start, and the settings that they come to."""

    def __init__(self, runner: BatchRunner) -> None:
        engine, self._config = runner.engine, runner.config
        in_effect = resolve(self._config, engine.generation_config, engine.tokenizer)
        # Greedy decoding turns the filters off, and these are the ones that a higher temperature would bring.
        sampling = resolve(replace(self._config, temperature=1.0), engine.generation_config, engine.tokenizer)
        self._starts: dict[str, Any] = {name: getattr(sampling, name) for name in _SLIDERS}
        self._starts |= {
            "temperature": in_effect.temperature,
            "max_tokens": in_effect.max_tokens or engine.max_model_len,
        }
        self._ranges = _SLIDERS | {"max_tokens": (1, engine.max_model_len, 1)}

    def draw(self) -> list[gr.Slider]:
        sliders = []
        for name, (low, high, step) in self._ranges.items():
            start, label = self._starts[name], name.replace("max_tokens", "max_new_tokens")
            sliders.append(gr.Slider(min(low, start), max(high, start), start, step=step, label=label, elem_id=label))
        return sliders

    def config(self, values: Sequence[Any]) -> RequestConfig:
        """A control that was left alone sets nothing, so the answer is that of `swift infer`."""
        given = dict(zip(self._ranges, values, strict=True))
        changed = {name: value for name, value in given.items() if value != self._starts[name]}
        if changed.keys() & {"top_k", "top_p", "min_p"} and not given["temperature"]:
            changed["temperature"] = 0  # as its slider shows, where a filter alone would turn sampling on
        return replace(self._config, **changed)


@dataclass(frozen=True)
class PageOptions:
    title: str
    takes_images: bool
    streams: bool = True
    lang: str = "en"

    def translate(self, english: str) -> str:
        return _CHINESE[english] if self.lang == "zh" else english


class Page:
    def __init__(self, runner: BatchRunner, options: PageOptions) -> None:
        self._options = options
        self._controls = Controls(runner)
        # Not dropped when a tab's connection is: a laptop that wakes up carries on.
        self._conversation = lru_cache(MAX_TABS)(lambda session: Conversation(runner, streams=options.streams))
        with gr.Blocks(title=options.title, analytics_enabled=False, fill_height=True, fill_width=True) as self.blocks:
            self._draw(runner.prompting.system or "")
            self._connect()
        self.blocks.queue(default_concurrency_limit=None, api_open=False)  # the engine batches, and has its own queue

    def _draw(self, system: str) -> None:
        translate = self._options.translate
        gr.HTML(f"<h2>{_escaped(self._options.title)}</h2>", padding=False)
        with gr.Row(scale=1):
            with gr.Column(scale=3):
                self._chat = gr.Chatbot(
                    elem_id="chat",
                    show_label=False,
                    height="calc(100vh - 280px)",
                    render_markdown=False,
                    latex_delimiters=[],
                    buttons=[],
                )
                self._status = gr.HTML(elem_id="status", padding=False)
                self._box = gr.MultimodalTextbox(
                    elem_id="message",
                    show_label=False,
                    placeholder=translate("Message"),
                    sources=["upload"] if self._options.takes_images else [],
                    file_count="multiple",
                    autofocus=True,
                    max_plain_text_length=2**31,  # or a long paste becomes a file
                )
                with gr.Row():
                    button = partial(gr.Button, min_width=80)
                    self._stop_button = button(translate("Stop"), variant="stop", interactive=False, elem_id="stop")
                    self._retry_button = button(translate("Retry"), interactive=False, elem_id="retry")
                    self._clear_button = button(translate("Clear"), elem_id="clear")
            with gr.Column(scale=1, min_width=280):
                system_box = gr.Textbox(system, label=translate("System prompt"), lines=3, elem_id="system")
                self._settings = [system_box, *self._controls.draw()]

    def _connect(self) -> None:
        quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
        quiet["trigger_mode"] = "multiple"  # or Gradio drops a key or a click until the last one's frames have all come
        shown = [self._chat, self._status, self._stop_button, self._retry_button]
        # Gradio's client can close its stream just after an event has joined, and only another event opens it again.
        buttons = (self._retry_button, self._stop_button, self._clear_button)
        gr.on([self._box.submit, *(button.click for button in buttons)], None, js=_REOPEN_SOON, **quiet)
        gr.Button(elem_id="reopen").click(_nothing, **quiet)
        sent = self._box.submit(self._send, [self._box, *self._settings], [self._box, *shown], **quiet)
        sent.then(self._restore_unanswered, self._box, self._box, **quiet)
        self._retry_button.click(self._retry, self._settings, shown, **quiet)
        self._stop_button.click(self._stop, None, shown, **quiet)
        self._clear_button.click(self._clear, None, shown, **quiet)
        self.blocks.unload(self._leave)

    async def _send(self, request: gr.Request, message: Any, *settings: Any) -> AsyncIterator[Updates]:
        question = Question(message["text"], tuple(map(Path, message["files"]))) if message else Question("")
        async with contextlib.aclosing(self._frames(request, question, *settings)) as frames:
            async for frame in frames:
                yield frame

    async def _retry(self, request: gr.Request, *settings: Any) -> AsyncIterator[Updates]:
        async with contextlib.aclosing(self._frames(request, None, *settings)) as frames:
            async for frame in frames:
                yield frame

    async def _frames(
        self, request: gr.Request, question: Question | None, system: str | None, *values: Any
    ) -> AsyncGenerator[Updates, None]:
        conversation = self._conversation(request.session_hash)
        once = {self._box: None} if question else {}
        try:
            steps = conversation.ask(question, system or "", self._controls.config(values))
            async with contextlib.aclosing(steps):
                async for _ in steps:
                    yield self._view(conversation) | once
                    once = {}
        except SwiftliteError as error:  # it was never asked, and the message is still in its box
            yield {self._status: _error(error)}
            return
        if not isinstance(conversation.error, SwiftliteError | None):
            logger.error("An answer failed.", exc_info=conversation.error)

    async def _restore_unanswered(self, request: gr.Request, typed: Any) -> Any:
        """A message that got no answer returns to its box, ahead of whatever has been typed since."""
        conversation = self._conversation(request.session_hash)
        question, conversation.unanswered = conversation.unanswered, None
        if question is None:
            return gr.skip()
        typed = typed or {"text": "", "files": []}
        text = "\n".join(filter(None, [question.text, typed["text"]]))
        return {"text": text, "files": [*map(str, question.images), *typed["files"]]}

    async def _stop(self, request: gr.Request) -> Any:
        return await self._interrupt(request, Conversation.stop)

    async def _clear(self, request: gr.Request) -> Any:
        return await self._interrupt(request, Conversation.clear)

    async def _interrupt(self, request: gr.Request, action: Callable[[Conversation], Awaitable[None]]) -> Any:
        """An answer's own last frame shows the outcome. A frame from here could overtake its earlier ones."""
        conversation = self._conversation(request.session_hash)
        was_busy = conversation.is_busy
        await action(conversation)
        return gr.skip() if was_busy else self._view(conversation)

    async def _leave(self, request: gr.Request) -> None:
        await self._conversation(request.session_hash).stop()

    def _view(self, conversation: Conversation) -> Updates:
        turns, error = conversation.turns, conversation.error
        ending = _ENDINGS.get(turns[-1].finish_reason or "") if turns else None
        return {
            self._chat: [message for turn in turns for message in _messages(turn)],
            self._status: _error(error) if error else self._options.translate(ending) if ending else "",
            self._stop_button: gr.update(interactive=conversation.is_busy),
            self._retry_button: gr.update(interactive=bool(turns) and not conversation.is_busy),
        }


async def _nothing() -> None:
    pass


def _messages(turn: Turn) -> list[dict[str, Any]]:
    question = [{"path": str(image)} for image in turn.question.images] + _verbatim(turn.question.text)
    answer = _verbatim(turn.answer or ("" if turn.finish_reason else "…"))
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _verbatim(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": f'<div class="verbatim">{_escaped(text)}</div>'}]


def _error(error: BaseException) -> str:
    return f'<span class="error" role="alert">Error: {_escaped(str(error))}</span>'


def _escaped(text: str) -> str:
    """Also the marks of the templates that Gradio runs over HTML."""
    return html.escape(text).replace("{", "&#123;").replace("$", "&#36;").replace("`", "&#96;")

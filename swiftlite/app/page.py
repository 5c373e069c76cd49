"""The page's layout, its sampling controls, and what its buttons do."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib import resources
from pathlib import Path
from typing import Any

import gradio as gr

from infer_engines.errors import SwiftliteError
from infer_engines.logs import logger
from infer_engines.requests import RequestConfig
from swiftlite.app import records
from swiftlite.app.conversation import Conversation, Question, Turn
from swiftlite.app.formulas import DELIMITERS
from swiftlite.app.models import FILTERS, ChatModel
from swiftlite.app.rendering import Renderer, escaped

# The lowest value, the highest and the step. A range grows to take in its starting value.
_SLIDERS = {
    "temperature": (0, 2, 0.01),
    "top_p": (0.01, 1, 0.01),
    "top_k": (0, 200, 1),
    "min_p": (0, 1, 0.01),
    "repetition_penalty": (1, 2, 0.01),
}

MAX_TABS = 1000  # whose conversations are in memory. Any other tab sends its own.

CSS = resources.files(__package__).joinpath("page.css").read_text("utf-8")
_COPY_SCRIPT = resources.files(__package__).joinpath("copy.js").read_text("utf-8")
_TAB_SCRIPT = resources.files(__package__).joinpath("tab.js").read_text("utf-8")

_LOST_IMAGES = "swift app has restarted, and the model no longer sees these images until you attach them again:"
_NEW_SERVER = "The server has restarted. Its model is now"
_CHINESE = {
    "Message": "消息",
    "System prompt": "系统提示词",
    "Stop": "停止",
    "Retry": "重试",
    "Clear": "清空",
    "Raw": "原文",
    "Thought": "思考过程",
    "Copy": "复制",
    "Copied": "已复制",
    "Stopped.": "已停止。",
    "Cut at the token limit.": "已达到长度上限。",
    records.INTERRUPTED: "页面连接中断。这条回答未写完。",
    records.TOO_LARGE: "对话因过长而无法在浏览器中保存。它已丢失。",
    _LOST_IMAGES: "swift app 已重启。重新上传之前模型看不到这些图片:",
    _NEW_SERVER: "服务器已重启。现在的模型是",
}
_REOPEN_SOON = "() => { setTimeout(() => document.getElementById('reopen').click(), 1000); }"
_WITH_RECORD = "(record, ...settings) => [swiftTab.record(), ...settings]"
_ENDINGS = {"abort": "Stopped.", "length": "Cut at the token limit."}

Updates = dict[Any, Any]


class Controls:
    """The sampling sliders: where they start, and the settings that they come to."""

    def __init__(self, model: ChatModel) -> None:
        self._config, self._starts = model.config, model.starts
        self._ranges = _SLIDERS | {"max_tokens": (1, model.max_tokens, 1)}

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
        if changed.keys() & FILTERS and not given["temperature"]:
            changed["temperature"] = 0  # as its slider shows, where a filter alone would turn sampling on
        return replace(self._config, **changed)


@dataclass(frozen=True)
class PageOptions:
    title: str
    takes_images: bool
    lang: str = "en"

    def translate(self, english: str) -> str:
        return _CHINESE[english] if self.lang == "zh" else english


class Page:
    def __init__(self, model: ChatModel, options: PageOptions, uploads: Path) -> None:
        self._model, self._options, self._uploads = model, options, uploads.resolve()
        self._controls = Controls(model)
        self._renderer = Renderer(options.translate)
        self._slot = lru_cache(MAX_TABS)(lambda session: list[Conversation]())
        with gr.Blocks(title=options.title, analytics_enabled=False, fill_height=True, fill_width=True) as self.blocks:
            self._draw(model.system)
            self._connect()
        self.blocks.queue(default_concurrency_limit=None, api_open=False)  # the engine batches, and has its own queue

    def _draw(self, system: str) -> None:
        translate = self._options.translate
        gr.HTML(f"<h2>{escaped(self._options.title)}</h2>", elem_id="title")
        with gr.Row():
            with gr.Column(scale=3, min_width=280, elem_id="conversation"):
                self._chat = gr.Chatbot(
                    elem_id="chat", show_label=False, height=None, latex_delimiters=DELIMITERS, buttons=[]
                )
                self._status = gr.HTML(elem_id="status", padding=False)
                with gr.Row(elem_id="compose"):
                    self._box = gr.MultimodalTextbox(
                        elem_id="message",
                        show_label=False,
                        placeholder=translate("Message"),
                        sources=["upload"] if self._options.takes_images else [],
                        file_count="multiple",
                        autofocus=True,
                        max_plain_text_length=2**31,  # or a long paste becomes a file
                    )
                    with gr.Row(elem_id="buttons"):
                        button = partial(gr.Button, interactive=False)
                        self._stop_button = button(translate("Stop"), variant="stop", elem_id="stop")
                        self._retry_button = button(translate("Retry"), elem_id="retry")
                        self._clear_button = gr.Button(translate("Clear"), elem_id="clear")
                        gr.Checkbox(label=translate("Raw"), container=False, interactive=True, elem_id="raw")
            with gr.Column(scale=1, min_width=280):
                system_box = gr.Textbox(system, label=translate("System prompt"), lines=3, elem_id="system")
                self._settings: list[Any] = [system_box, *self._controls.draw()]

    def _connect(self) -> None:
        quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
        quiet["trigger_mode"] = "multiple"  # or Gradio drops a key or a click until the last one's frames have all come
        self._record = gr.HTML(html_template="", elem_id="record", padding=False)
        shown = [self._record, self._chat, self._status, self._stop_button, self._retry_button]
        # Gradio's client can close its stream just after an event has joined, and only another event opens it again.
        buttons = (self._retry_button, self._stop_button, self._clear_button)
        gr.on([self._box.submit, *(button.click for button in buttons)], None, js=_REOPEN_SOON, **quiet)
        gr.Button(elem_id="reopen").click(_nothing, **quiet)
        box, settings = self._box, self._settings

        taken = box.submit(None, box, box, js="message => swiftTab.take(message)", **quiet)
        with_sent = "(record, message, ...settings) => [swiftTab.record(), swiftTab.sent(), ...settings]"
        sent = taken.then(self._send, [self._record, box, *settings], shown, js=with_sent, **quiet)
        sent.failure(None, box, box, js="typed => swiftTab.putBack(typed)", **quiet)
        unanswered = gr.HTML(html_template="", elem_id="unanswered", padding=False)
        found = sent.success(self._take_unanswered, None, unanswered, **quiet)
        back = found.success(None, [unanswered, box], box, js="(q, typed) => swiftTab.giveBack(q, typed)", **quiet)
        for event in (taken, back):  # Gradio reports no change of the files alone
            event.then(None, box, js="message => swiftTab.setFiles(message)", **quiet)
        self._retry_button.click(self._retry, [self._record, *settings], shown, js=_WITH_RECORD, **quiet)
        self._stop_button.click(self._stop, self._record, shown, js=_WITH_RECORD, **quiet)
        self._clear_button.click(self._clear, None, shown, js="() => swiftTab.forgetAll()", **quiet)
        self._keep_in_tab(shown, quiet)
        self.blocks.load(None, js=f"() => {{ {_COPY_SCRIPT} }}", **quiet)
        self.blocks.unload(self._leave)

    def _keep_in_tab(self, shown: list[Any], quiet: dict[str, Any]) -> None:
        box, settings = self._box, self._settings
        started = self.blocks.load(
            None, box, box, js=f"typed => {{ {_TAB_SCRIPT}; return swiftTab.putBack(typed); }}", **quiet
        )
        stored = "() => [{record: swiftTab.record(), settings: swiftTab.settings}]"
        started.then(self._resume, self._record, [*shown, *settings], js=stored, **quiet)
        self._record.change(None, self._record, js="record => window.swiftTab?.setRecord(record)", **quiet)
        box.change(None, box, js="message => window.swiftTab?.setFiles(message)", **quiet)
        for setting in settings:
            setting.elem_classes = [*setting.elem_classes, "setting"]
            keep = f"value => {{ swiftTab.settings.{setting.elem_id} = value; }}"
            gr.on([setting.input, getattr(setting, "release", setting.input)], None, setting, js=keep, **quiet)

    def _conversation(self, request: gr.Request, record: records.Record | None = None) -> Conversation:
        """The tab's record counts only if this process does not know the tab: after a reload, or its own restart."""
        if not (slot := self._slot(request.session_hash)):
            conversation = Conversation(self._model)
            records.restore(conversation, record or {}, self._uploads)
            slot.append(conversation)
        return slot[0]

    async def _resume(self, request: gr.Request, stored: Any) -> Any:
        updates: Updates = {}
        if stored["record"] and not self._slot(request.session_hash):  # or a message has overtaken this event
            updates = await self._view(self._conversation(request, stored["record"]))
        for setting in self._settings:
            if (value := stored["settings"].get(setting.elem_id)) is not None:
                is_slider = isinstance(setting, gr.Slider)
                updates[setting] = min(max(value, setting.minimum), setting.maximum) if is_slider else value
        return updates or gr.skip()

    async def _send(self, request: gr.Request, record: Any, message: Any, *settings: Any) -> AsyncIterator[Updates]:
        question = Question(message["text"], tuple(map(Path, message["files"]))) if message else Question("")
        async with contextlib.aclosing(
            self._frames(self._conversation(request, record), question, *settings)
        ) as frames:
            async for frame in frames:
                yield frame

    async def _retry(self, request: gr.Request, record: Any, *settings: Any) -> AsyncIterator[Updates]:
        async with contextlib.aclosing(self._frames(self._conversation(request, record), None, *settings)) as frames:
            async for frame in frames:
                yield frame

    async def _frames(
        self, conversation: Conversation, question: Question | None, system: str | None, *values: Any
    ) -> AsyncGenerator[Updates, None]:
        try:
            steps = conversation.ask(question, system or "", self._controls.config(values))
            async with contextlib.aclosing(steps):
                async for _ in steps:
                    yield await self._view(conversation)
        except SwiftliteError as error:  # it was never asked
            conversation.unanswered = question or conversation.unanswered
            yield {self._status: _error(error)}
            return
        if not isinstance(conversation.error, SwiftliteError | None):
            logger.error("An answer failed.", exc_info=conversation.error)

    async def _take_unanswered(self, request: gr.Request) -> dict[str, str]:
        """The browser returns it to its box, since only the browser knows what has been typed by then."""
        question = None
        for conversation in self._slot(request.session_hash):  # a new, empty one would hide the tab's record
            question, conversation.unanswered = conversation.unanswered, None
        return {"text": question.text} if question else {}

    async def _stop(self, request: gr.Request, record: Any) -> Any:
        return await self._interrupt(self._conversation(request, record), Conversation.stop)

    async def _clear(self, request: gr.Request) -> Any:
        return await self._interrupt(self._conversation(request), Conversation.clear)

    async def _interrupt(self, conversation: Conversation, action: Callable[[Conversation], Awaitable[None]]) -> Any:
        """An answer's own last frame shows the outcome. A frame from here could overtake its earlier ones."""
        was_busy = conversation.is_busy
        await action(conversation)
        return gr.skip() if was_busy else await self._view(conversation)

    async def _leave(self, request: gr.Request) -> None:
        for conversation in self._slot(request.session_hash):
            await conversation.stop()

    def _notices(self, conversation: Conversation) -> list[str]:
        translate, lost = self._options.translate, conversation.lost_images
        return [
            *([translate(conversation.notice)] if conversation.notice else []),
            *([f"{translate(_LOST_IMAGES)} {', '.join(lost)}"] if lost else []),
            *([f"{translate(_NEW_SERVER)} {self._model.name}."] if conversation.has_new_server else []),
        ]

    async def _view(self, conversation: Conversation) -> Updates:
        """A long text takes seconds to render, so that is done off the event loop, which every tab shares."""
        while True:
            turns, was_busy, updates = conversation.turns, conversation.is_busy, self._around_chat(conversation)
            updates[self._chat] = await asyncio.to_thread(self._messages, [replace(turn) for turn in turns])
            if conversation.turns is turns and conversation.is_busy == was_busy:  # or it could undo a later frame
                return updates

    def _messages(self, turns: list[Turn]) -> list[dict[str, Any]]:
        return [message for turn in turns for message in self._renderer.messages(turn, self._model.thought_opening)]

    def _around_chat(self, conversation: Conversation) -> Updates:
        turns, error = conversation.turns, conversation.error
        ending = _ENDINGS.get(conversation.finish_reason or "")
        status = _error(error) if error else self._options.translate(ending) if ending else ""
        return {
            self._record: records.record_of(conversation),
            self._status: " ".join(filter(None, [status, *map(escaped, self._notices(conversation))])),
            self._stop_button: gr.update(interactive=conversation.is_busy),
            self._retry_button: gr.update(interactive=bool(turns) and not conversation.is_busy),
        }


async def _nothing() -> None:
    pass


def _error(error: BaseException) -> str:
    return f'<span class="error" role="alert">Error: {escaped(str(error))}</span>'

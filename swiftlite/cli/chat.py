"""A conversation at the terminal, with ms-swift's commands."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.references import TAG
from infer_engines.images.sources import file_bytes
from infer_engines.protocol import Capability
from infer_engines.requests import InferRequest, RequestConfig
from infer_engines.responses import Message as Delta
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.batch.results import Record, ResultFile
from swiftlite.cli.output import say
from swiftlite.data.examples import Message
from swiftlite.templates.images import find_image

_HELP = "Commands: clear, reset-system, multi-line, single-line, exit. Ctrl-C stops an answer."
_IMAGE_HELP = f"Write {TAG} where an image goes, and you are asked for it."

_Image = tuple[str, bytes]  # what was typed, and the file as it was then


class Chat:
    def __init__(self, runner: BatchRunner, stdout: TextIO, results: ResultFile | None, *, streams: bool) -> None:
        self._runner = runner
        self._stdout = stdout
        self._results = results
        self._streams = streams and Capability.STREAMING in runner.engine.capabilities
        self._system: list[Message] = []  # in place of the default
        self._history: list[Message] = []
        self._images: list[_Image] = []  # of the history
        self._takes_images = Capability.IMAGES in runner.engine.capabilities
        self._turns = itertools.count()
        self._multi_line = False

    def converse(self) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output import create_output

        self._session: PromptSession[str] = PromptSession(output=create_output(self._stdout))
        self._runner.check()
        say(f"{_HELP}\n{_IMAGE_HELP}" if self._takes_images else _HELP)
        while True:
            try:
                if (text := self._read()).strip().lower() in ("exit", "quit"):
                    return
                self._handle(text)
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except (InvalidRequestError, UnsupportedError) as error:
                say(f"error: {error}")

    def answer(self, text: str, role: str = "user", attached: Sequence[_Image] = ()) -> None:
        """An answer that was stopped stays in the history as far as it was shown."""
        messages = [*self._system, *self._history, {"role": role, "content": text}]
        images = [*self._images, *attached]
        request = self._runner.prompting.request(messages, images=[content for _, content in images])
        config = self._runner.config_for(next(self._turns))  # so that asking again gives another sample
        prompting = self._runner.prompting
        as_answer = prompting.answer_after_thought if config.split_reasoning else prompting.answer
        written, shown, thought, reason = "", "", "", "abort"
        try:
            for delta, finish_reason in self._pieces(request, config):
                thought, reason = thought + (delta.reasoning_content or ""), finish_reason or reason
                print(delta.reasoning_content or "", end="", file=sys.stderr, flush=True)  # a pipe gets the answer
                if thought and not written and (delta.content or finish_reason):
                    print("\n", file=sys.stderr, flush=True)
                written += delta.content
                whole = as_answer(written)
                fresh, shown = whole[len(shown) :], whole
                print(fresh, end="", file=self._stdout, flush=True)
        finally:
            if shown or reason != "abort":
                more = {"reasoning_content": thought or None} if config.split_reasoning else {}
                self._keep([*messages, {"role": "assistant", "content": shown}], images, reason, more)
                print(file=self._stdout)
        if reason == "length":
            say("[cut at the token limit]")

    def _pieces(self, request: InferRequest, config: RequestConfig) -> Iterator[tuple[Delta, str | None]]:
        engine, adapter = self._runner.engine, self._runner.adapter
        if not self._streams:
            [response] = engine.infer([request], config, adapter_request=adapter, use_tqdm=False)
            yield response.choices[0].message, response.choices[0].finish_reason
            return
        with contextlib.closing(engine.stream(request, config, adapter_request=adapter)) as stream:
            yield from ((choice.delta, choice.finish_reason) for chunk in stream for choice in chunk.choices)

    def _keep(self, messages: list[Message], images: list[_Image], reason: str, more: Record) -> None:
        self._history, self._images = messages[len(self._system) :], images
        if self._results:
            record = {"response": messages[-1]["content"], "messages": messages, "finish_reason": reason}
            named = {"images": [name for name, _ in images]} if images else {}
            self._results.append({"row": self._results.rows, **record, **more, **named})

    def _handle(self, text: str) -> None:
        match text.strip().lower():
            case "":
                pass
            case "clear":
                self._history, self._images = [], []
            case "reset-system":
                say("Type the system prompt, or default-system. The history is cleared.")
                system = self._read("S")
                self._system = [] if system.strip() == "default-system" else [{"role": "system", "content": system}]
                self._history, self._images = [], []
            case "multi-line" | "single-line" as mode:
                self._multi_line = mode == "multi-line"
                if self._multi_line:
                    say("End each message, and each command, with #.")
            case _ if text.startswith("tool:"):
                self.answer(text.removeprefix("tool:"), "tool", self._images_for(text))
            case _:
                self.answer(text, "user", self._images_for(text))

    def _images_for(self, text: str) -> list[_Image]:
        images: list[_Image] = []
        while self._takes_images and len(images) < text.count(TAG):
            name = self._session.prompt("Input an image path or URL <<< ").strip().strip("'\"")  # as a dropped file has
            try:
                images.append((name, file_bytes(find_image(name))))
            except InvalidRequestError as error:
                say(f"error: {error}. Try again, or drop the message with Ctrl-C.")
        return images

    def _read(self, mark: str = "") -> str:
        mark = "M" * self._multi_line + mark
        text = self._session.prompt(f"<<<[{mark}] " if mark else "<<< ")
        while self._multi_line and not text.endswith("#"):
            text += "\n" + self._session.prompt("")
        return text.removesuffix("#") if self._multi_line else text

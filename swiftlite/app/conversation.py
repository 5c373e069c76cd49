"""One tab's chat. It has the exact texts, of which the page shows a copy, and it knows nothing of Gradio."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from pathlib import Path

from infer_engines.errors import InvalidRequestError
from infer_engines.protocol import Capability
from infer_engines.requests import InferRequest, RequestConfig
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.data.examples import Message
from swiftlite.templates.images import with_default_tags

# A browser lays the whole answer out anew for each frame, and cannot skip one. If frames come faster than it manages,
# it falls ever further behind and takes no click, not even on Stop. So they come less often as the text grows.
_FRAME_SECONDS = 0.1
_CHARACTERS_PER_SECOND = 50_000


@dataclass(frozen=True)
class Question:
    text: str
    images: tuple[Path, ...] = ()


@dataclass
class Turn:
    question: Question
    answer: str = ""
    finish_reason: str | None = None


class Conversation:
    """All calls come from one event loop."""

    def __init__(self, runner: BatchRunner, *, streams: bool = True) -> None:
        self.turns: list[Turn] = []
        self.error: BaseException | None = None  # that ended the latest answer
        self.unanswered: Question | None = None  # failed or stopped before any text, and so not in the history
        self._runner = runner
        self._streams = streams and Capability.STREAMING in runner.engine.capabilities
        self._attempts = itertools.count()
        self._work: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    async def ask(self, question: Question | None, system: str, config: RequestConfig) -> AsyncGenerator[None, None]:
        """Yields whenever there is more to show. With no question, the last one is answered again."""
        if self.is_busy:
            raise InvalidRequestError("an answer is under way: wait for it, or stop it")
        before = self.turns
        if question is None and not before:
            raise InvalidRequestError("there is no answer to retry")
        if question and not (question.text.strip() or question.images):
            raise InvalidRequestError("the message is empty")
        turn = Turn(question or before[-1].question)
        turns = [*(before if question else before[:-1]), turn]
        request = self._request(turns, system)
        config = replace(self._runner, config=config).config_for(next(self._attempts))  # a retry gives another sample

        def settle(work: asyncio.Task[None]) -> None:
            self._work = None
            error = None if work.cancelled() else work.exception()
            if self.turns is turns:  # or it was cleared
                self.error = error
                if not turn.answer and turn.finish_reason in (None, "abort"):
                    self.turns, self.unanswered = before, question
                turn.finish_reason = turn.finish_reason or "abort"

        self.turns, self.error, self.unanswered = turns, None, None
        self._work = work = asyncio.create_task(self._answer(turn, request, config))
        work.add_done_callback(settle)
        try:
            shown = None
            while self._work is work:
                if shown != turn.answer:
                    shown = turn.answer
                    yield
                await asyncio.wait([work], timeout=_FRAME_SECONDS + len(shown) / _CHARACTERS_PER_SECOND)
            yield
        finally:
            work.cancel()

    async def stop(self) -> None:
        """The answer stays as far as it got."""
        if work := self._work:
            work.cancel()
            await asyncio.wait([work])

    async def clear(self) -> None:
        self.turns, self.error, self.unanswered = [], None, None
        await self.stop()

    def _request(self, turns: list[Turn], system: str) -> InferRequest:
        messages: list[Message] = []
        for turn in turns:
            messages += with_default_tags([{"role": "user", "content": turn.question.text}], len(turn.question.images))
            messages.append({"role": "assistant", "content": turn.answer})
        prompting = self._runner.prompting
        # The box starts with the operator's system prompt, and an empty one is the template's default.
        prompting = replace(prompting, system=system or (None if prompting.system else prompting.system))
        return prompting.request(messages[:-1], images=[image for turn in turns for image in turn.question.images])

    async def _answer(self, turn: Turn, request: InferRequest, config: RequestConfig) -> None:
        engine, adapter, prompting = self._runner.engine, self._runner.adapter, self._runner.prompting
        if not self._streams:
            [whole] = (await engine.infer_async(request, config, adapter_request=adapter)).choices
            turn.answer, turn.finish_reason = prompting.answer(whole.message.content), whole.finish_reason
            return
        written = ""
        with contextlib.closing(engine.stream_async(request, config, adapter_request=adapter)) as stream:
            async for chunk in stream:
                for choice in chunk.choices:
                    written += choice.delta.content
                    turn.answer, turn.finish_reason = prompting.answer(written), choice.finish_reason

"""One tab's chat. It has the exact texts, of which the page shows a copy, and it knows nothing of Gradio."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path

from infer_engines.errors import InvalidRequestError
from infer_engines.requests import RequestConfig
from swiftlite.app.models import Answers, ChatModel, Said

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

    def __init__(self, model: ChatModel) -> None:
        self.turns: list[Turn] = []
        self.error: BaseException | None = None  # that ended the latest answer
        self.unanswered: Question | None = None  # failed or stopped before any text, and so not in the history
        self.notice: str | None = None  # of what has happened to the chat since the latest question
        self.lost_images: list[str] = []  # the names of those that went with an earlier run of the command
        self.attempts = 0  # so that a retry gives another sample
        self.has_new_server = False  # the latest answer is the first since the model's server restarted
        self._model, self._restarts = model, model.restarts
        self._before: list[Turn] = []
        self._dropped: Turn | None = None  # the latest attempt, if it ended before any text
        self._work: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    @property
    def finish_reason(self) -> str | None:
        """Of the latest attempt, which need not be in the history."""
        latest = self._dropped or (self.turns[-1] if self.turns else None)
        return latest.finish_reason if latest else None

    @property
    def answered(self) -> list[Turn]:
        """The turns that would remain if the answer stopped now."""
        is_blank = self.is_busy and self.turns and not self.turns[-1].answer
        return self._before if is_blank else self.turns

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
        answers = self._model.answer(_chat(turns), system, config, self.attempts)
        self.attempts += 1

        def settle(work: asyncio.Task[None]) -> None:
            self._work = None
            error = None if work.cancelled() else work.exception()
            if self.turns is turns:  # or it was cleared
                self.error = error
                self.has_new_server, self._restarts = self._restarts != self._model.restarts, self._model.restarts
                if not turn.answer and turn.finish_reason in (None, "abort"):
                    self.turns, self.unanswered, self._dropped = before, question, turn
                turn.finish_reason = turn.finish_reason or "abort"

        self.turns, self.error, self.unanswered, self._dropped = turns, None, None, None
        self._before, self.notice, self.has_new_server = before, None, False
        self._work = work = asyncio.create_task(_write(turn, answers, turns))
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
        self.turns, self.error, self.unanswered, self._dropped = [], None, None, None
        self.notice, self.lost_images, self.has_new_server = None, [], False
        await self.stop()


def _chat(turns: list[Turn]) -> list[Said]:
    chat = []
    for turn in turns:
        chat += [Said("user", turn.question.text, turn.question.images), Said("assistant", turn.answer)]
    return chat[:-1]


async def _write(turn: Turn, answers: Answers, turns: list[Turn]) -> None:
    try:
        async with contextlib.aclosing(answers):
            async for text, finish_reason in answers:
                turn.answer, turn.finish_reason = text, finish_reason
    except InvalidRequestError as error:  # the user knows an upload by its name alone
        message = str(error)
        for image in (image for each in turns for image in each.question.images):
            message = message.replace(repr(str(image)), repr(image.name))
        error.args = (message,)
        raise

"""A conversation as the JSON that its tab keeps, from which it goes on after a reload or a restart of the server."""

from pathlib import Path
from typing import Any

from swiftlite.app.conversation import Conversation, Question, Turn

Record = dict[str, Any]

INTERRUPTED = "This answer was cut short when the page lost its connection."
TOO_LARGE = "The conversation is gone, since it was too large for the browser to keep."


def record_of(conversation: Conversation) -> Record:
    turns = [
        {
            "text": turn.question.text,
            "images": [str(image) for image in turn.question.images],
            "answer": turn.answer,
            "finish_reason": turn.finish_reason,
        }
        for turn in conversation.answered
    ]
    return {"turns": turns, "attempts": conversation.attempts, "lost_images": conversation.lost_images}


def restore(conversation: Conversation, record: Record, uploads: Path) -> None:
    """The record comes from a browser, so no file that it names is used unless it was uploaded."""
    conversation.attempts = int(record.get("attempts", 0))
    conversation.lost_images = [str(name) for name in record.get("lost_images", ())]
    conversation.notice = TOO_LARGE if record.get("is_lost") else None
    for turn in record.get("turns", ()):
        images = [name for name in turn["images"] if is_upload(name, uploads) and Path(name).is_file()]
        conversation.lost_images += [Path(name).name for name in turn["images"] if name not in images]
        question = Question(str(turn["text"]), tuple(map(Path, images)))
        conversation.turns.append(Turn(question, str(turn["answer"]), str(turn["finish_reason"] or "abort")))
        conversation.notice = None if turn["finish_reason"] else INTERRUPTED


def is_upload(name: object, uploads: Path) -> bool:
    if not isinstance(name, str):
        return False
    path = Path(name)
    return path.is_relative_to(uploads) and ".." not in path.parts

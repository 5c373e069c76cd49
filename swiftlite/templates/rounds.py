"""Groups OpenAI's messages into the rounds that ms-swift's templates render."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError

Message = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """An assistant's text, or its run of tool calls."""

    content: str | tuple[Call, ...]
    loss_scale: float | None  # a row's own weight for it in training, which decides where the prompt is cut


@dataclass
class Round:
    """A query or the results of tools, then the assistant's replies."""

    query: str = ""
    results: list[str] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)


def read_rounds(messages: Sequence[Message]) -> tuple[str | None, list[Round]]:
    """The text of the system turn, if there is one, and the rounds after it."""
    system = None
    rounds: list[Round] = []
    for position, message in enumerate(_results_in_call_order(messages)):
        role = message["role"]
        if role == "system" and position == 0:
            system = _text(message)
        elif role == "assistant":
            rounds = rounds or [Round()]
            _add_replies(rounds[-1].replies, message)
        elif role in ("user", "tool"):
            if (role == "user" and not rounds) or (rounds and rounds[-1].replies):
                rounds.append(Round())
            elif not rounds or bool(rounds[-1].results) != (role == "tool"):
                raise UnsupportedError("tool results must come between two turns of the assistant, or end the messages")
            if role == "user":
                rounds[-1].query += _text(message)
            else:
                content = message.get("content")
                rounds[-1].results.append(content if isinstance(content, str) else as_json(content))
        else:
            raise InvalidRequestError(f"ms-swift's templates take no {role!r} turn as message {position + 1}")
    if not rounds:
        raise InvalidRequestError("the prompt is empty: there is no message from the user")
    return system, rounds


def as_json(value: object, indent: int | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"a tool, call or result is not JSON: {error}") from None


def as_object(name: str, value: object) -> dict[str, Any]:
    """Files hold a JSON object either as it is or inside a string."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping):
        raise checks.refusal(name, "a JSON object", value)
    return dict(parsed)


def _text(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence) or not all(isinstance(part, Mapping) for part in content):
        raise checks.refusal("a message's content", "a string or a list of content parts", content)
    if not all(part.get("type") == "text" and isinstance(part.get("text"), str) for part in content):
        raise UnsupportedError("content parts other than text are not supported")
    return "".join(part["text"] for part in content)


def _add_replies(replies: list[Reply], message: Message) -> None:
    loss, scale = message.get("loss"), message.get("loss_scale")
    if loss is not None and not loss:
        scale = 0.0
    calls = tuple(map(_call, _tool_calls(message)))
    if message.get("content") or not calls:
        replies.append(Reply(_text(message), scale))
    if calls and replies and isinstance(earlier := replies[-1].content, tuple):
        replies[-1] = Reply(earlier + calls, replies[-1].loss_scale)
    elif calls:
        replies.append(Reply(calls, scale))


def _tool_calls(message: Message) -> Sequence[Message]:
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
        raise checks.refusal("tool_calls", "a list of dicts", calls)
    return calls


def _call(call: Message) -> Call:
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise checks.refusal("a tool call", "a dict with a function's name", call)
    return Call(function["name"], as_object("a tool call's arguments", function.get("arguments", {})))


def _results_in_call_order(messages: Sequence[Message]) -> list[Message]:
    """The prompt has no call ids, so only its place says which call a result answers."""
    ordered = list(messages)
    for position, message in enumerate(messages):
        ids = [call.get("id") for call in _tool_calls(message)]
        if not ids or not all(isinstance(call_id, str | int) for call_id in ids):
            continue
        end = position + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        results = {str(result.get("tool_call_id")): result for result in messages[position + 1 : end]}
        if len(results) == end - position - 1 and sorted(results) == sorted(map(str, ids)):
            ordered[position + 1 : end] = [results[str(call_id)] for call_id in ids]
    return ordered

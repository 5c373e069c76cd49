"""ShareGPT's, ms-swift's and OpenAI's ways to write a chat, all turned into the one that chat templates read."""

import ast
import json
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from swiftlite.data.columns import canonical
from swiftlite.data.rows import plain

Message = dict[str, Any]

_KEYS = {"from": "role", "value": "content"}
_FOR_TRAINING = ("loss", "loss_scale", "weight")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "tool_call")},
    "human": "user",
    **dict.fromkeys(("gpt", "bot"), "assistant"),
    "function_call": "tool_call",
    **dict.fromkeys(("tool_response", "function_response", "observation", "observations"), "tool"),
}


def structured(name: str, cell: Any) -> Any:
    """In a table, a list or an object is text: JSON, or Python's spelling if pandas wrote it."""
    if not isinstance(cell, str):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return plain(parse(cell))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise checks.refusal(name, "JSON", cell)


def as_text(cell: Any) -> Any:
    """A number in a text column is a JSON writer's guess."""
    return json.dumps(cell) if isinstance(cell, int | float) else cell


def to_messages(chat: Any) -> list[Message]:
    if not (isinstance(chat, list) and chat and all(isinstance(turn, dict) for turn in chat)):
        raise checks.refusal("messages", "a list of objects with a role and a content", chat)
    messages: list[Message] = []
    for turn in chat:
        for message in _messages_of(turn):
            if message["role"] != "tool_call":
                messages.append(message)
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(_tool_call(message["content"]))
    return messages


def from_history(history: Any) -> list[Message]:
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise checks.refusal("history", "a list of [query, response] pairs", history)
    return [
        {"role": role, "content": as_text(text)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _messages_of(turn: dict[str, Any]) -> list[Message]:
    named = {canonical(key): value for key, value in turn.items() if value is not None}
    fields = {_KEYS.get(key, key): value for key, value in named.items() if key not in _FOR_TRAINING}
    if "role" not in fields:  # ShareGPT's {"human": ..., "assistant": ...}
        if not (texts := {_ROLES[key]: as_text(text) for key, text in fields.items() if key in _ROLES}):
            raise checks.refusal("a message", "an object with a role and a content", turn)
        return [{"role": role, "content": texts[role]} for role in ("system", "user", "assistant") if role in texts]
    if (role := _ROLES.get(canonical(str(fields["role"])))) is None:
        raise InvalidRequestError(f"a message has the unknown role {fields['role']!r}")
    if calls := structured("tool_calls", fields.pop("tool_calls", None) or []):
        fields["tool_calls"] = [_tool_call(call) for call in checks.many("tool_calls", calls)]
    content = as_text(fields.get("content", "" if calls else None))
    return [{"role": role, "content": content} | {k: v for k, v in fields.items() if k not in ("role", "content")}]


def _tool_call(given: Any) -> dict[str, Any]:
    call = structured("a tool call", given)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise checks.refusal("a tool call", "an object with a name and arguments", given)
    arguments = structured("a tool call's arguments", function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}

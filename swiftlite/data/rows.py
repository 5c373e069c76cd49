"""Finds the chat in a dataset row, and writes the row's record."""

from dataclasses import asdict, dataclass
from typing import Any

from infer_engines.errors import InvalidRequestError
from infer_engines.responses import InferResponse

_QUERY_NAMES = ("query", "prompt", "question", "problem", "instruction", "input")
_LABEL_NAMES = ("response", "answer", "output", "solution", "completion", "target")
_SYSTEM_NAMES = ("system", "system_prompt")
# Columns that belong in the prompt. Leaving one out would answer another question than the row asks.
_UNSUPPORTED_NAMES = ("history", "images", "audios", "videos")


@dataclass(frozen=True)
class Example:
    messages: list[Any]
    label: Any  # the reference answer, which the model is not shown
    tools: Any
    columns: dict[str, Any]  # the row's others, which pass through to its record


def to_example(row: dict[str, Any]) -> Example:
    columns = dict(row)

    def take(*names: str) -> Any:
        found = [column for column in columns if column.strip().lower() in names and columns[column] is not None]
        if len(found) > 1:
            raise InvalidRequestError(f"the columns {' and '.join(found)} mean the same: keep one")
        return columns.pop(found[0]) if found else None

    for name in _UNSUPPORTED_NAMES:
        if take(name):
            raise InvalidRequestError(f"the column {name} is not supported")
    system, messages = take(*_SYSTEM_NAMES), take("messages")
    if messages is None:
        if (query := take(*_QUERY_NAMES)) is None:
            raise InvalidRequestError(f"it has none of the columns messages, {', '.join(_QUERY_NAMES)}")
        messages, label = [{"role": "user", "content": query}], take(*_LABEL_NAMES)
    elif not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise InvalidRequestError("messages must be a list of objects with a role and a content")
    elif messages[-1].get("role") == "assistant":
        messages, label = messages[:-1], messages[-1].get("content")
    else:
        label = None
    if system and not any(message.get("role") == "system" for message in messages):
        messages = [{"role": "system", "content": system}, *messages]
    return Example(messages, label, take("tools"), columns)


def to_record(row: int, example: Example, response: InferResponse) -> dict[str, Any]:
    [choice] = response.choices
    answer = choice.message.content
    record = {
        "response": answer,
        "labels": example.label,
        "logprobs": None,
        "messages": [*example.messages, {"role": "assistant", "content": answer}],
        "row": row,
        "finish_reason": choice.finish_reason,
        "usage": asdict(response.usage),
    }
    reserved = {*record, "error"}
    return record | {f"dataset_{name}" if name in reserved else name: value for name, value in example.columns.items()}

"""Finds the chat, the images and the reference answer in a row."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import xxhash

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.references import TAG, has_images, map_images
from infer_engines.images.sources import file_bytes
from infer_engines.requests import InferRequest
from swiftlite.data.columns import (
    CHAT_NAMES,
    IMAGE_NAMES,
    LABEL_NAMES,
    QUERY_NAMES,
    SYSTEM_NAMES,
    Columns,
    canonical,
    is_blank,
    reference_columns,
)
from swiftlite.data.reading import Reading
from swiftlite.data.rows import Row, jsonable

Message = dict[str, Any]

_PLURAL_LABEL_NAMES = ("targets", "answers")
_OTHER_MEDIA_NAMES = ("audios", "audio", "videos", "video")
_GROUNDING = re.compile("<ref-object>|<bbox>")
_IMG_TAG = re.compile(r"<img>\s*((?:https?://|data:)[^<\s]+|[^<\n]*[./\\][\w-]+)\s*</img>")  # around a URL or a path
_KEYS = {"from": "role", "value": "content"}
_FOR_TRAINING = ("loss", "loss_scale", "weight")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "tool_call")},
    "human": "user",
    **dict.fromkeys(("gpt", "bot"), "assistant"),
    "function_call": "tool_call",
    **dict.fromkeys(("tool_response", "function_response", "observation", "observations"), "tool"),
}


@dataclass(frozen=True)
class Images:
    """A row's images: those of its column, and those in its messages."""

    messages: Any  # the row's, with each image as the engine takes it
    listed: Any  # those of the column
    found: list[Any]  # of both kinds: paths of files, URLs, data URIs, and the bytes of an archive's members

    @classmethod
    def of(cls, messages: list[Message], cell: Any, find_image: Callable[[Any], Any]) -> Self | None:
        listed = [image for image in (cell if isinstance(cell, list) else [cell]) if not is_blank(image)]
        if not has_images(given := InferRequest(messages, listed)):
            return None
        found = []

        def find(image: Any) -> Any:
            if not isinstance(image, str | dict):
                raise checks.refusal("an image", "a path, a URL, base64, or an object with bytes or a path", image)
            found.append(find_image(image))
            return found[-1]

        request = map_images(given, find)
        return cls(request.messages, request.images, found)

    @property
    def inline_bytes(self) -> int:
        return sum(len(image) for image in self.found if isinstance(image, str | bytes))

    def digest_of_files(self) -> bytes:
        """The row names them, and does not say what they show."""
        digest = xxhash.xxh3_64()
        for file in (image for image in self.found if isinstance(image, Path | bytes)):
            try:
                digest.update(file_bytes(file))
            except InvalidRequestError:  # its row will fail, with the cause
                digest.update(b"unread")
        return digest.digest()


@dataclass(frozen=True)
class Example:
    dataset: str | None
    place: str
    messages: list[Message] = field(default_factory=list)
    label: Any = None  # the reference answer, which the model is not shown
    tools: Any = None
    template_options: Any = None
    columns: dict[str, Any] = field(default_factory=dict)  # the row's others, which pass through to its record
    problem: str | None = None  # why it cannot be asked
    images: Images | None = None


def to_example(
    dataset: str | None, row: Row, columns: Columns, reading: Reading, find_image: Callable[[Any], Any]
) -> Example:
    if row.problem:
        return Example(dataset, row.place, problem=row.problem)
    try:
        cells = _Cells(columns.rename(row.cells))
        messages, label = _chat_and_label(cells, reading, label_is_chosen=columns.chooses_label)
        tools = cells.structured("tools")
        tools = [tools] if isinstance(tools, dict) else tools
        options = cells.structured("chat_template_kwargs")
    except InvalidRequestError as error:
        return Example(dataset, row.place, columns=row.cells, problem=str(error))
    example = Example(dataset, row.place, messages, label, tools, options, cells.left)
    try:
        images = Images.of(messages, cells.images(), find_image)
        if not images and reading.img_tags:
            images = Images.of(*_without_img_tags(messages), find_image)
    except (InvalidRequestError, UnsupportedError) as error:
        return replace(example, problem=str(error))
    if images and cells.find(["objects"]) and _GROUNDING.search(json.dumps(messages)):
        return replace(example, problem="<ref-object> and <bbox> are not filled in from objects: write them out")
    return replace(example, images=images) if images else example


def _without_img_tags(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """The chat with the engine's tag for each of ms-swift's `<img>PATH</img>`, and those paths."""
    bare, paths = [], []
    for message in messages:
        if isinstance(text := message["content"], str) and message["role"] != "assistant":
            paths += _IMG_TAG.findall(text)
            message = message | {"content": _IMG_TAG.sub(TAG, text)}
        bare.append(message)
    return bare, paths


class _Cells:
    def __init__(self, cells: dict[str, Any]) -> None:
        self.left = dict(cells)

    def find(self, names: Sequence[str]) -> list[str]:
        found = [column for column, value in self.left.items() if canonical(column) in names and value is not None]
        return [column for column in found if canonical(column) == names[0]] or found

    def take(self, *names: str) -> Any:
        if len(found := self.find(names)) > 1:
            raise InvalidRequestError(
                f"the columns {' and '.join(found)} mean the same: rename one to {names[0]} with --columns"
            )
        return self.left.pop(found[0]) if found else None

    def structured(self, name: str) -> Any:
        """It stays among the columns, as in ms-swift's records."""
        found = self.find([name])
        return structured(name, self.left[found[0]] or None) if found else None

    def images(self) -> Any:
        """They stay among the columns too."""
        found = [name for name, cell in self.left.items() if canonical(name) in IMAGE_NAMES and not is_blank(cell)]
        if len(found) > 1:
            raise InvalidRequestError(f"the columns {' and '.join(found)} both have images: rename one with --columns")
        return _collection_in(self.left[found[0]]) if found else None


def _chat_and_label(cells: _Cells, reading: Reading, *, label_is_chosen: bool) -> tuple[list[Message], Any]:
    for column in cells.find(["", *_OTHER_MEDIA_NAMES]):
        if cells.left[column]:  # leaving it out would answer another question than the row asks
            raise InvalidRequestError(f"the column {column} is not supported: requests have only text and images")
    system = _as_text(cells.take(*SYSTEM_NAMES))
    chat = cells.take(*CHAT_NAMES)
    is_alpaca = cells.find(["instruction"]) and cells.find(["output"]) and not cells.find(["response"])
    messages = _to_messages(structured("messages", chat)) if chat else _question(cells)

    label = _text_of(messages.pop()) if messages[-1]["role"] == "assistant" else None
    found = cells.find(["output"] if is_alpaca else LABEL_NAMES)
    if len(found) > 1 and reading.settles_references:
        found = reference_columns({column: cells.left[column] for column in found})
    if (label is None or label_is_chosen) and len(found) == 1:  # generating needs none, so only scoring asks which
        label = label_in(found[0], cells.left[found[0]] if chat else cells.left.pop(found[0]))

    if not any(message["content"] for message in messages if message["role"] != "system"):
        raise InvalidRequestError("the chat has no message to answer")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages, None if label in ("", []) else label


def _question(cells: _Cells) -> list[Message]:
    known = ", ".join(cells.left)
    if cells.find(["instruction"]) and cells.find(["input"]) and not cells.find(["query"]):  # Alpaca
        parts = [_as_text(cells.take(name)) for name in ("instruction", "input")]
        if not all(isinstance(part, str) for part in parts):
            raise InvalidRequestError("instruction and input must be text")
        query = "\n".join(filter(None, parts))
    elif (query := _as_text(cells.take(*QUERY_NAMES))) is None:
        raise InvalidRequestError(
            f"it has no prompt in a column such as query or messages. Rename one with --columns: it has {known[:200]}"
        )
    history = _from_history(structured("history", cells.take("history") or []))
    if chat := query if isinstance(query, list) else _chat_in(query):  # TRL's conversational `prompt`
        return history + _to_messages(chat)
    if not (isinstance(query, str) and query.strip()):
        raise InvalidRequestError("its prompt is empty" if isinstance(query, str) else "its prompt is not text")
    return [*history, {"role": "user", "content": query}]


def label_in(column: str, cell: Any) -> Any:
    if chat := _chat_in(cell):
        return _text_of(_to_messages(chat)[-1])
    if canonical(column) in _PLURAL_LABEL_NAMES:
        cell = _collection_in(cell)
    return cell["text"] if isinstance(cell, dict) and isinstance(cell.get("text"), list) else cell  # as SQuAD has them


def _chat_in(cell: Any) -> list[Any] | None:
    turns = _collection_in(cell)
    is_chat = isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)
    return turns if is_chat else None


def _collection_in(cell: Any) -> Any:
    """The list or object that a cell spells, or else the cell."""
    with contextlib.suppress(InvalidRequestError):
        return structured("a cell", cell) if isinstance(cell, str) and cell.startswith(("[", "{")) else cell
    return cell


def _text_of(answer: Message) -> Any:
    content = answer["content"]
    if isinstance(content, list):
        content = "\n".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", [])]
    return "\n".join(filter(None, [content, *calls])) if calls and isinstance(content, str) else content


def structured(name: str, cell: Any) -> Any:
    """In a table, a list or an object is text: JSON, or Python's spelling if pandas wrote it."""
    if not isinstance(cell, str):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return jsonable(parse(cell))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise checks.refusal(name, "JSON", cell)


def _as_text(cell: Any) -> Any:
    """A number in a text column is a JSON writer's guess."""
    return json.dumps(cell) if isinstance(cell, int | float) else cell


def _to_messages(chat: Any) -> list[Message]:
    """From ShareGPT's, ms-swift's or OpenAI's way to write a chat, to the one that chat templates read."""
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


def _from_history(history: Any) -> list[Message]:
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise checks.refusal("history", "a list of [query, response] pairs", history)
    return [
        {"role": role, "content": _as_text(text)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _messages_of(turn: dict[str, Any]) -> list[Message]:
    named = {canonical(key): value for key, value in turn.items() if value is not None}
    fields = {_KEYS.get(key, key): value for key, value in named.items() if key not in _FOR_TRAINING}
    if "role" not in fields:  # ShareGPT's {"human": ..., "assistant": ...}
        if not (texts := {_ROLES[key]: _as_text(text) for key, text in fields.items() if key in _ROLES}):
            raise checks.refusal("a message", "an object with a role and a content", turn)
        return [{"role": role, "content": texts[role]} for role in ("system", "user", "assistant") if role in texts]
    if (role := _ROLES.get(canonical(str(fields["role"])))) is None:
        raise InvalidRequestError(f"a message has the unknown role {fields['role']!r}")
    if calls := structured("tool_calls", fields.pop("tool_calls", None) or []):
        fields["tool_calls"] = [_tool_call(call) for call in checks.many("tool_calls", calls)]
    content = _as_text(fields.get("content", "" if calls else None))
    return [{"role": role, "content": content} | {k: v for k, v in fields.items() if k not in ("role", "content")}]


def _tool_call(given: Any) -> dict[str, Any]:
    call = structured("a tool call", given)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise checks.refusal("a tool call", "an object with a name and arguments", given)
    arguments = structured("a tool call's arguments", function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}

"""Finds the chat, the images and the reference answer in a row."""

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
from swiftlite.data.cells import as_text, collection_in, has_object, is_blank, objects_in, structured
from swiftlite.data.choices import FIRST_NUMBERS, Choices, UnclearReferenceError
from swiftlite.data.columns import (
    CHAT_NAMES,
    IMAGE_NAMES,
    LABEL_NAMES,
    QUERY_NAMES,
    SYSTEM_NAMES,
    Columns,
    canonical,
    cell_at,
    reference_columns,
)
from swiftlite.data.openai_batch import unwrapped
from swiftlite.data.questions import PromptTemplate, UnclearPromptError, check_chat, check_passed_over, whole_question
from swiftlite.data.reading import Reading
from swiftlite.data.rows import Row

Message = dict[str, Any]

_PLURAL_LABEL_NAMES = ("targets", "answers")
_LIST_NAMES = (*CHAT_NAMES, *_PLURAL_LABEL_NAMES, *IMAGE_NAMES)
_VERL_REFERENCE = "reward_model.ground_truth"
_MMLU_NAMES = {"subject", "choices", "answer"}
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
    settings: dict[str, Any] = field(default_factory=dict)  # its own fields of `RequestConfig`
    label_problem: str | None = None  # why it can be asked, and not scored

    @property
    def where(self) -> str:
        return f"{self.dataset or 'the dataset'}, {self.place}"

    def content(self) -> bytes:
        """What it says, however its file was saved."""
        said = json.dumps([self.messages, self.label, self.columns, self.problem is None]).encode()
        return said + (self.images.digest_of_files() if self.images else b"")


def to_example(
    dataset: str | None, row: Row, columns: Columns, reading: Reading, find_image: Callable[[Any], Any]
) -> Example:
    example = Example(dataset, row.place, problem=row.problem)
    if row.problem:
        return example
    try:
        given, settings = unwrapped(row.cells) if reading.knows_layouts else (row.cells, {})
        cells = _Cells(columns.rename(given, blank_is_missing=reading.knows_layouts), reading)
        prompt = _prompt(cells, reading, is_chosen=columns.chooses_query)
        try:
            label = _label(cells, prompt, reading, is_chosen=columns.chooses_label, is_all_text=row.is_all_text)
        except UnclearReferenceError as error:  # generating needs none, so only scoring is refused
            label, example = None, replace(example, label_problem=str(error))
        tools = cells.structured("tools")
        tools = [tools] if isinstance(tools, dict) else tools
        options = cells.structured("chat_template_kwargs")
    except UnclearPromptError as error:
        raise InvalidRequestError(f"{example.where}: {error}") from None
    except InvalidRequestError as error:
        return replace(example, columns=row.cells, problem=str(error))
    messages, label = prompt.messages, None if label in ("", []) else label
    example = replace(
        example,
        messages=messages,
        label=label,
        tools=tools,
        template_options=options,
        columns=cells.left,
        settings=settings,
    )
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
    def __init__(self, cells: dict[str, Any], reading: Reading) -> None:
        self.left = dict(cells)
        # Those that the row has, even if they are empty.
        self.names = {canonical(name) for name, cell in cells.items() if reading.knows_layouts or cell is not None}
        self._blank_is_missing = reading.knows_layouts
        self._templated = reading.template.columns if reading.template else set()  # which play no other part

    def find(self, names: Sequence[str]) -> list[str]:
        found = [column for column, value in self.left.items() if canonical(column) in names and value is not None]
        found = [column for column in found if canonical(column) not in self._templated]
        if self._blank_is_missing:
            found = [column for column in found if not self._is_empty(column)] or found
        return [column for column in found if canonical(column) == names[0]] or found

    def has(self, *names: str) -> bool:
        return any(not (self._blank_is_missing and self._is_empty(column)) for column in self.find(names))

    def holds_any(self, cell: Any) -> bool:
        """A table spells an empty list as `[]`."""
        return bool(collection_in(cell) if self._blank_is_missing else cell)

    def take(self, *names: str) -> Any:
        if len(found := self.find(names)) > 1 and self.has(*names):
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
        found = [name for name in self.left if canonical(name) in IMAGE_NAMES and not self._is_empty(name)]
        if len(found) > 1:
            raise InvalidRequestError(f"the columns {' and '.join(found)} both have images: rename one with --columns")
        return collection_in(self.left[found[0]]) if found else None

    def _is_empty(self, column: str) -> bool:
        """In another column, such as `answer`, the text `[]` may be meant."""
        return is_blank(cell := self.left[column]) or (cell == "[]" and canonical(column) in _LIST_NAMES)


@dataclass(frozen=True)
class _Prompt:
    messages: list[Message]
    answer: Any = None  # the chat's final turn
    choices: Choices | None = None  # that it lists by letter
    is_from_a_chat: bool = False  # of a column such as `messages`

    @classmethod
    def of_chat(cls, chat: Any) -> Self:
        messages = _to_messages(chat)
        return cls(messages[:-1], _text_of(messages[-1])) if messages[-1]["role"] == "assistant" else cls(messages)


def _prompt(cells: _Cells, reading: Reading, *, is_chosen: bool) -> _Prompt:
    for column in cells.find(["", *_OTHER_MEDIA_NAMES]):
        if cells.holds_any(cells.left[column]):  # leaving it out would answer another question than the row asks
            raise InvalidRequestError(f"the column {column} is not supported: requests have only text and images")
    system = as_text(cells.take(*SYSTEM_NAMES))
    if reading.template:
        prompt = _from_template(reading.template, cells)
    elif cells.holds_any(chat := cells.take(*CHAT_NAMES)):
        prompt = replace(_from_chat(structured("messages", chat), cells, reading), is_from_a_chat=True)
    else:
        prompt = _from_question(cells, reading, is_chosen=is_chosen)
    if not any(message["content"] for message in prompt.messages if message["role"] != "system"):
        raise InvalidRequestError("the chat has no message to answer")
    if system and prompt.messages[0]["role"] != "system":
        prompt.messages.insert(0, {"role": "system", "content": system})
    return prompt


def _from_chat(chat: Any, cells: _Cells, reading: Reading) -> _Prompt:
    prompt = _Prompt.of_chat(chat)
    if not reading.knows_layouts:
        return prompt
    text = "\n".join(str(_text_of(message)) for message in prompt.messages)
    return replace(prompt, choices=check_chat(text, cells.left))


def _from_question(cells: _Cells, reading: Reading, *, is_chosen: bool) -> _Prompt:
    query = _query(cells)
    history = _history(cells)
    if chat := query if isinstance(query, list) else _chat_in(query):  # TRL's conversational `prompt`
        return _from_chat([*history, *chat], cells, reading)
    if not (isinstance(query, str) and query.strip()):
        raise InvalidRequestError("its prompt is empty" if isinstance(query, str) else "its prompt is not text")
    query, choices = whole_question(query, cells.left) if reading.knows_layouts else (query, None)
    if reading.knows_layouts and not is_chosen:
        check_passed_over(query, cells.left)
    return _Prompt([*history, {"role": "user", "content": query}], choices=choices)


def _query(cells: _Cells) -> Any:
    known = ", ".join(cells.left)
    is_pair = cells.find(["instruction"]) and cells.find(["input"]) and not cells.has("query")
    if is_pair and (
        (cells.has("instruction") and cells.has("input")) or not cells.has("prompt", "question", "problem")
    ):
        parts = [as_text(cells.take(name)) for name in ("instruction", "input")]  # Alpaca
        if not all(isinstance(part, str) for part in parts):
            raise InvalidRequestError("instruction and input must be text")
        return "\n".join(filter(None, parts))
    if (query := as_text(cells.take(*QUERY_NAMES))) is None:
        raise InvalidRequestError(
            "it has no prompt in a column such as query or messages. "
            f"Write one with --prompt_template, or rename one with --columns: it has {known[:200]}"
        )
    return query


def _from_template(template: PromptTemplate, cells: _Cells) -> _Prompt:
    """A chat stands for its last user message, and keeps its other turns."""
    values = template.cells_in(cells.left)
    is_chat = [name for name, cell in values.items() if _chat_in(cell) or (cell and canonical(name) in CHAT_NAMES)]
    prompt, earlier = _Prompt([]), _history(cells)
    if is_chat:
        prompt = _Prompt.of_chat(structured(is_chat[0], values[is_chat[0]]))
        *turns, last = prompt.messages or [{}]
        if len(is_chat) > 1 or last.get("role") != "user" or not isinstance(last["content"], str):
            raise InvalidRequestError("--prompt_template can name one chat, which must end in a user's plain text")
        values[is_chat[0]], earlier = last["content"], earlier + turns
    question, choices = template.fill(values)
    return _Prompt([*earlier, {"role": "user", "content": question}], prompt.answer, choices)


def _label(cells: _Cells, prompt: _Prompt, reading: Reading, *, is_chosen: bool, is_all_text: bool) -> Any:
    is_chosen_here = is_chosen and reading.knows_layouts and "response" in cells.names
    if prompt.answer is not None and not (is_chosen_here or (is_chosen and cells.has(*LABEL_NAMES))):
        return prompt.answer
    found = cells.find(["response"] if is_chosen_here else _label_names(cells))
    if len(found) > 1 and reading.settles_references:
        found = reference_columns({column: cells.left[column] for column in found})
    if len(found) > 1:  # generating needs none, so only scoring asks which
        return prompt.answer
    label = label_in(found[0], cells.left[found[0]]) if found else None if is_chosen_here else prompt.answer
    if reading.knows_layouts:
        if found and is_all_text and label is cells.left[found[0]]:
            spelt = collection_in(label)
            label = label_in(found[0], spelt) if spelt and has_object(spelt) else label
        label = _in_a_layout(found[0] if found else "", label, cells, prompt.choices, is_chosen=is_chosen_here)
    if found and not prompt.is_from_a_chat:
        del cells.left[found[0]]
    return label


def _label_names(cells: _Cells) -> Sequence[str]:
    """Alpaca's `text` is its whole prompt with the answer."""
    is_alpaca = cells.names >= {"instruction", "output"} and cells.has("output", "text")
    return ["output"] if is_alpaca and not cells.has("response") else LABEL_NAMES


def _in_a_layout(column: str, label: Any, cells: _Cells, choices: Choices | None, *, is_chosen: bool) -> Any:
    """verl's reference, or the letter of the right choice."""
    if is_blank(label) and not is_chosen:
        with contextlib.suppress(KeyError):
            column, label = _VERL_REFERENCE, cell_at(cells.left, _VERL_REFERENCE)
    elif isinstance(rule := collection_in(label), dict) and "ground_truth" in rule:
        label = rule["ground_truth"]
    if not choices:
        return label
    positions = [name for name in cells.find(list(FIRST_NUMBERS)) if not is_blank(cells.left[name])]
    if positions and (is_blank(label) or str(label).isdecimal()):
        return choices.letter_for(positions[0], cells.left[positions[0]], FIRST_NUMBERS[canonical(positions[0])])
    is_mmlu = cells.names >= _MMLU_NAMES and len(choices.texts) == 4 and not choices.keys
    return label if is_blank(label) else choices.letter_for(column, label, 0 if is_mmlu else None)


def label_in(column: str, cell: Any) -> Any:
    if chat := _chat_in(cell):
        return _text_of(_to_messages(chat)[-1])
    if canonical(column) in _PLURAL_LABEL_NAMES:
        cell = collection_in(cell)
    return cell["text"] if isinstance(cell, dict) and isinstance(cell.get("text"), list) else cell  # as SQuAD has them


def _chat_in(cell: Any) -> list[Any] | None:
    turns = objects_in(collection_in(cell))
    is_chat = isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)
    return turns if is_chat else None


def _text_of(answer: Message) -> Any:
    content = answer["content"]
    if isinstance(content, list):
        content = "\n".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", [])]
    return "\n".join(filter(None, [content, *calls])) if calls and isinstance(content, str) else content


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


def _history(cells: _Cells) -> list[Message]:
    history = structured("history", cells.take("history") or [])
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

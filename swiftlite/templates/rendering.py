"""Groups messages into rounds, and renders them through a template into the pieces that ms-swift tokenises."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from swiftlite.templates.templates import Template

Message = Mapping[str, Any]
Tools = Sequence[dict[str, Any]]
_Span = tuple[str, float]  # text, and its weight in ms-swift's training loss

JINJA_HINT = "`--template_backend jinja` uses the model's own chat template"

_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_PLACEHOLDER = re.compile(r"\{\{(QUERY|RESPONSE|SYSTEM|ROUND[01])\}\}")
_EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*")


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
                rounds[-1].results.append(content if isinstance(content, str) else _as_json(content))
        else:
            raise InvalidRequestError(f"ms-swift's templates take no {role!r} turn as message {position + 1}")
    if not rounds:
        raise InvalidRequestError("the prompt is empty: there is no message from the user")
    return system, rounds


def _as_json(value: object, indent: int | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, indent=indent)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"a tool, call or result is not JSON: {error}") from None


def _as_object(name: str, value: object) -> dict[str, Any]:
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
    return Call(function["name"], _as_object("a tool call's arguments", function.get("arguments", {})))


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


class Hermes:
    """One of ms-swift's agent templates, which spell tools, calls and their results in a prompt."""

    def offer(self, tools: Tools, system: str, query: str) -> tuple[str, str]:
        """The system text and the first query, with the tools in one of them."""
        lines = [
            system,
            "\n# Tools\n\nYou may call one or more functions to assist with the user query.\n",
            "You are provided with function signatures within <tools></tools> XML tags:\n<tools>",
            *map(_as_json, tools),
            "</tools>\n\nFor each function call, return a json object with function name and arguments within "
            "<tool_call></tool_call> XML tags:",
            '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>',
        ]
        return "\n".join(lines), query

    def call(self, call: Call) -> str:
        return f"<tool_call>\n{_as_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"

    def results(self, results: Sequence[str], template: Template) -> str:
        """All from the end of the assistant's calls to the opening of its next turn."""
        tagged = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
        return template.separator + template.query.format(query=tagged)


class Llama3:
    def offer(self, tools: Tools, system: str, query: str) -> tuple[str, str]:
        paragraphs = [
            "Given the following functions, please respond with a JSON for a function call with its proper arguments "
            "that best answers the given prompt.",
            'Respond in the format {"name": function name, "parameters": dictionary of argument name and its value}. '
            "Do not use variables.",
            *(_as_json(tool, indent=4) for tool in tools),
            query,
        ]
        return system, "\n\n".join(paragraphs)

    def call(self, call: Call) -> str:
        return _as_json({"name": call.name, "parameters": call.arguments})

    def results(self, results: Sequence[str], template: Template) -> str:
        turns = "".join(f"<|start_header_id|>tool<|end_header_id|>\n\n{result}<|eot_id|>" for result in results)
        return f"<|eot_id|>{turns}<|start_header_id|>assistant<|end_header_id|>\n\n"


_AGENTS: dict[str, Hermes | Llama3] = {"hermes": Hermes(), "llama3": Llama3()}


def _read_tools(tools: object) -> Tools:
    """Each in OpenAI's shape, also if it was given as a bare function."""
    if not isinstance(tools, list | tuple):
        raise checks.refusal("tools", "a list", tools)
    schemas = [_without_padding(_as_object("a tool", tool)) for tool in tools]
    return [tool if tool.keys() & {"type", "function"} else {"type": "function", "function": tool} for tool in schemas]


def _without_padding(schema: Any, *, keys_are_names: bool = False) -> Any:
    """Arrow gives every tool the fields of all the others, as nulls."""
    if isinstance(schema, list):
        return [_without_padding(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        keyword = "" if keys_are_names else str(key)
        may_be_null = keyword in ("default", "const") or keyword.startswith("x-")
        if may_be_null or (keyword in ("enum", "examples") and value is not None):
            kept[key] = value
        elif value is not None:
            kept[key] = _without_padding(value, keys_are_names=keyword in _SCHEMAS_BY_NAME)
    return kept


@dataclass(frozen=True)
class Renderer:
    template: Template
    agent_name: str | None
    response_prefix: str
    keeps_reasoning: bool

    def pieces(self, system: str | None, rounds: Sequence[Round], tools: object) -> list[str]:
        """ms-swift cuts a prompt wherever the loss weight changes, at inference too."""
        spans = [span for span in self._spans(system, rounds, tools) if span[0]]
        if found := _PLACEHOLDER.search("".join(text for text, weight in spans if not weight)):
            raise UnsupportedError(f"ms-swift may rewrite the {found[0]} in this prompt: {JINJA_HINT}")
        return ["".join(text for text, _ in run) for _, run in itertools.groupby(spans, key=lambda span: span[1])]

    @property
    def _agent(self) -> Hermes | Llama3:
        if self.agent_name not in _AGENTS:
            known, given = " or ".join(_AGENTS), self.agent_name or "not set"
            raise UnsupportedError(f"tools need --agent_template {known}, and it is {given}; {JINJA_HINT}")
        return _AGENTS[self.agent_name]

    def _spans(self, system: str | None, rounds: Sequence[Round], tools: object) -> Iterator[_Span]:
        start, first = self._opening(system, rounds[0], tools)
        yield start, 0
        replies: list[str] = []
        for index, round_ in enumerate([first, *rounds[1:]]):
            if not round_.results:
                yield (self.template.separator if index else "") + self.template.query.format(query=round_.query), 0
            elif "Action:" in replies[-1] and "Action Input:" in replies[-1]:
                raise UnsupportedError(f"tool calls in the ReAct format are not supported: {JINJA_HINT}")
            else:
                yield self._agent.results(round_.results, self.template), 0
            if not round_.replies:
                yield self.response_prefix, 0
                return
            replies = self._reply_texts(round_, is_last=index == len(rounds) - 1)
            for text, reply in zip(replies, round_.replies, strict=True):
                yield from self._weighted(text, reply.loss_scale)

    def _opening(self, system: str | None, first: Round, tools: object) -> tuple[str, Round]:
        query, start_with_system = first.query, self.template.start_with_system
        if start_with_system is None and system is not None:
            system, query = None, f"{system}\n\n{query}"
        if tools:
            system, query = self._agent.offer(_read_tools(tools), system or "", query)
        if query and not first.query and first.replies:
            raise UnsupportedError(f"this template needs the messages to start with a query: {JINJA_HINT}")
        if not system:
            return self.template.start, replace(first, query=query)
        if start_with_system is None:
            raise UnsupportedError(f"this template has no system turn to put the tools in: {JINJA_HINT}")
        return start_with_system.format(system=system), replace(first, query=query)

    def _reply_texts(self, round_: Round, *, is_last: bool) -> list[str]:
        first, *rest = [
            reply.content if isinstance(reply.content, str) else "\n".join(map(self._agent.call, reply.content))
            for reply in round_.replies
        ]
        if self.template.trims_newlines and not rest:
            first = first.strip("\n")
        if is_last and not first.startswith("<think>"):
            first = self.template.no_thinking_prefix + first
        if not is_last and not self.keeps_reasoning:
            first = first.rpartition("</think>")[2].strip()
        return [first, *rest]

    def _weighted(self, reply: str, loss_scale: float | None) -> list[_Span]:
        if loss_scale is not None:
            return [(reply, loss_scale)]
        if self.template.is_hybrid and (thought := _EMPTY_THOUGHT.match(reply)):
            rest = reply[thought.end() :]  # training skips an empty thought, and all that follows a second one
            return [(thought[0], 0), (rest, 0 if _EMPTY_THOUGHT.match(rest) else 1)]
        return [(reply, 1)]

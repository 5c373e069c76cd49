"""ms-swift's agent templates: how tools, calls and their results are spelt in a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from infer_engines import checks
from swiftlite.templates.rounds import Call, as_json, as_object
from swiftlite.templates.templates import Template

Tools = Sequence[dict[str, Any]]

_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}


class Agent(Protocol):
    def offer(self, tools: Tools, system: str, query: str) -> tuple[str, str]:
        """The system text and the first query, with the tools in one of them."""

    def call(self, call: Call) -> str: ...

    def results(self, results: Sequence[str], template: Template) -> str:
        """All from the end of the assistant's calls to the opening of its next turn."""


class Hermes:
    def offer(self, tools: Tools, system: str, query: str) -> tuple[str, str]:
        lines = [
            system,
            "\n# Tools\n\nYou may call one or more functions to assist with the user query.\n",
            "You are provided with function signatures within <tools></tools> XML tags:\n<tools>",
            *map(as_json, tools),
            "</tools>\n\nFor each function call, return a json object with function name and arguments within "
            "<tool_call></tool_call> XML tags:",
            '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>',
        ]
        return "\n".join(lines), query

    def call(self, call: Call) -> str:
        return f"<tool_call>\n{as_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"

    def results(self, results: Sequence[str], template: Template) -> str:
        tagged = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
        return template.separator + template.query.format(query=tagged)


class Llama3:
    def offer(self, tools: Tools, system: str, query: str) -> tuple[str, str]:
        paragraphs = [
            "Given the following functions, please respond with a JSON for a function call with its proper arguments "
            "that best answers the given prompt.",
            'Respond in the format {"name": function name, "parameters": dictionary of argument name and its value}. '
            "Do not use variables.",
            *(as_json(tool, indent=4) for tool in tools),
            query,
        ]
        return system, "\n\n".join(paragraphs)

    def call(self, call: Call) -> str:
        return as_json({"name": call.name, "parameters": call.arguments})

    def results(self, results: Sequence[str], template: Template) -> str:
        turns = "".join(f"<|start_header_id|>tool<|end_header_id|>\n\n{result}<|eot_id|>" for result in results)
        return f"<|eot_id|>{turns}<|start_header_id|>assistant<|end_header_id|>\n\n"


AGENTS: dict[str, Agent] = {"hermes": Hermes(), "llama3": Llama3()}


def read_tools(tools: object) -> Tools:
    """Each in OpenAI's shape, also if it was given as a bare function."""
    if not isinstance(tools, list | tuple):
        raise checks.refusal("tools", "a list", tools)
    schemas = [_without_padding(as_object("a tool", tool)) for tool in tools]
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

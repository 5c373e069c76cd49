"""A chat request's tools: which the model sees, what holds its calls to the request, and the check of strict ones."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError, name_choices
from infer_engines.requests import CONSTRAINTS, InferRequest, RequestConfig
from infer_engines.tokenization.call_grammar import CallGrammar
from infer_engines.tokenization.call_syntaxes import CallSyntax, syntax_of
from swiftlite.server.errors import HttpError
from swiftlite.server.openai.fields import Body, given, unsupported
from swiftlite.server.service import Service

TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "return")  # the last is in transformers' schemas
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    shown: list[Any] | None  # for the chat template
    schemas: dict[str, Any]  # of the arguments of each tool that may be called
    strict: frozenset[str]
    is_forced: bool
    is_parallel: bool

    @classmethod
    def of(cls, body: Body) -> Self:
        tools = [given("a tool", tool, ["function"], {"type": ["function"], "custom": []}) for tool in _listed(body)]
        functions = [_function(tool.get("function")) for tool in tools]
        schemas = {function["name"]: function.get("parameters") or _NO_PARAMETERS for function in functions}
        if len(schemas) < len(functions):
            raise InvalidRequestError("two tools have the same name")
        is_parallel = checks.flag("parallel_tool_calls", body.get("parallel_tool_calls", True))
        choice = body.get("tool_choice", "auto")
        if choice == "none" or (choice == "auto" and not tools):
            return cls(None, {}, frozenset(), False, True)
        if not tools:
            raise InvalidRequestError("tool_choice asks for a call, and the request has no tools")
        if isinstance(choice, Mapping):
            name = _chosen(choice, schemas)
            schemas, is_parallel = {name: schemas[name]}, False
        else:
            checks.one_of("tool_choice", choice, ("auto", "none", "required"))
        # No model was trained to read `strict`.
        shown = [{**tool, "function": _without_strict(tool["function"])} for tool in _listed(body)]
        strict = frozenset(function["name"] for function in functions if function.get("strict"))
        if strict := strict.intersection(schemas):
            _check_schemas(schemas, strict)
        return cls(shown, schemas, strict, choice != "auto", is_parallel)

    def constrain(self, config: RequestConfig, service: Service) -> RequestConfig:
        """With the grammar that the request needs. One that is only strict can do without, since calls are checked."""
        if not self.shown:
            return config
        syntax = syntax_of(service.engine.tokenizer)
        other = next((name for name in CONSTRAINTS if getattr(config, name) is not None), None)
        if other not in (None, "json_schema"):
            raise unsupported("tools", f"{other} would keep the model from calling tools: send one or the other")
        need: tuple[str, str] | None  # the field that cannot do without, and what it asks for
        if self.is_forced:
            need = "tool_choice", "a tool_choice that forces a call"
        elif other:
            need = "response_format", "a JSON answer beside tools"
        elif not (self.is_parallel or (syntax and syntax.ends_turn)):
            need = "parallel_tool_calls", "parallel_tool_calls=false"
        elif self.strict:
            need = None
        else:
            return config

        try:
            grammar = self._grammar(syntax, config, service)
        except (InvalidRequestError, UnsupportedError) as error:
            if need:
                raise unsupported(need[0], f"{need[1]} needs a grammar, and {error}") from None
            return config
        return replace(config, json_schema=None, grammar=grammar)

    def _grammar(self, syntax: CallSyntax | None, config: RequestConfig, service: Service) -> str:
        answer: Any = None if self.is_forced else config.json_schema
        is_free = not self.is_forced and answer is None
        if syntax is None or syntax.spelling is None or (is_free and syntax.spelling.trigger is None):
            raise UnsupportedError("there is none for the way that this model writes calls")
        _check_schemas(self.schemas, self.schemas.keys() - self.strict)
        writer = CallGrammar(service.engine.tokenizer, syntax.spelling, self.schemas)
        parallel = self.is_parallel and not syntax.ends_turn
        grammar = writer.free(parallel=parallel) if is_free else writer.forced(parallel=parallel, or_json=answer)
        # Only the engine knows whether it can follow this one. It keeps what it compiles.
        trial = RequestConfig(grammar=grammar, num_beams=config.num_beams)
        service.engine.core.input_processor.generation(InferRequest(token_ids=[0]), trial, None)
        return grammar

    def check(self, calls: Sequence[Mapping[str, Any]]) -> None:
        """A grammar may be lacking, and none covers every keyword of a schema."""
        for name, arguments in ((call["function"]["name"], call["function"]["arguments"]) for call in calls):
            if name not in self.strict:
                continue
            from swiftlite.server.openai.schemas import fault_in

            if fault := fault_in(json.loads(arguments), self.schemas[name]):
                message = f"the model's call to the strict tool {name!r} does not fit its schema: {fault[:500]}"
                raise HttpError(502, "invalid_tool_call", message, "tools")


def _listed(body: Body) -> Sequence[Any]:
    return list(checks.many("tools", body.get("tools", [])))


def _without_strict(function: Body) -> dict[str, Any]:
    return {key: value for key, value in function.items() if key != "strict"}


def _function(raw: object) -> dict[str, Any]:
    function = given("a function", raw, _FUNCTION_FIELDS, {})
    name = checks.label("a tool's name", function.get("name"))
    checks.flag("strict", function.get("strict", False))
    if not isinstance(parameters := function.get("parameters", {}), Mapping):
        raise checks.refusal(f"the parameters of {name[:100]!r}", "a JSON schema", parameters)
    if function.get("strict") and '"patternProperties":' in json.dumps(parameters):  # no time limit can stop its check
        raise unsupported("tools", f"the strict tool {name[:100]!r} cannot have patternProperties")
    return function


def _chosen(choice: Body, names: Mapping[str, Any]) -> str:
    choice = given("tool_choice", choice, ["function"], {"type": ["function"], "allowed_tools": [], "custom": []})
    function = given("tool_choice's function", choice.get("function"), ["name"], {})
    if (name := checks.label("tool_choice's name", function.get("name"))) not in names:
        raise InvalidRequestError(
            f"tool_choice names {name[:100]!r}, which is no tool: {name_choices(name[:100], names)}"
        )
    return name


def _check_schemas(schemas: Mapping[str, Any], names: Iterable[str]) -> None:
    from swiftlite.server.openai.schemas import check_schema

    for name in names:
        check_schema(f"the parameters of {name[:100]!r}", schemas[name])

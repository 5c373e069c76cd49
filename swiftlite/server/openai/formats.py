"""OpenAI's `response_format` and vLLM's `structured_outputs`, as the constraints of a `RequestConfig`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.requests import CONSTRAINTS, RequestConfig
from swiftlite.server.models import Model
from swiftlite.server.openai.fields import Body, given, unsupported
from swiftlite.server.openai.template_options import has_thought_markers

FORMAT_FIELDS = ("response_format", "structured_outputs")

_ANY_OBJECT = {"type": "object"}
_STRUCTURED_NO_OPS: dict[str, list[Any]] = {
    "disable_additional_properties": [False],
    "disable_any_whitespace": [False],
    "structural_tag": [],
    "whitespace_pattern": [],
}


def with_constraint(body: Body) -> dict[str, Any]:
    """The body with its constraint under the name that `RequestConfig` has for it."""
    asked = {name: {name: body[name]} for name in CONSTRAINTS if name in body}
    if "response_format" in body:
        asked["response_format"] = _of_response_format(body["response_format"])
    if "structured_outputs" in body:
        asked["structured_outputs"] = _of_structured_outputs(body["structured_outputs"])
    if len(names := [name for name in asked if asked[name]]) > 1:
        raise InvalidRequestError(f"{' and '.join(names)} each constrain the answer: send one")
    return {**body, **(asked[names[0]] if names else {})}


def apart_from_thought(config: RequestConfig, body: Body, model: Model, tokenizer: Any) -> RequestConfig:
    """For a chat, whose client parses all of `content`. A thought may come before the constrained text."""
    if all(getattr(config, name) is None for name in CONSTRAINTS):
        return config
    prompting, options = model.prompting, body.get("chat_template_kwargs")
    if config.json_schema is not None and (prefix := prompting.answer_after_thought("", options).strip()):
        advice = "set response_prefix to '' in chat_template_kwargs"
        raise unsupported("response_format", f"the JSON would follow the response prefix {prefix[:100]!r}: {advice}")
    # Not for every model, since splitting also allows a thought where the constraint would not.
    thinks = has_thought_markers(tokenizer) or config.max_reasoning_tokens is not None
    thinks = thinks or prompting.answer("", options) != prompting.answer_after_thought("", options)
    return replace(config, split_reasoning=True) if thinks and "split_reasoning" not in body else config


def _of_response_format(raw: object) -> dict[str, Any]:
    kind = raw.get("type") if isinstance(raw, Mapping) else None
    if kind in ("structural_tag", "grammar", "python"):
        raise unsupported("response_format", f"a response_format of type {kind!r} is not supported")
    values = given("response_format", raw, ["type", "json_schema"], {})
    if checks.one_of("response_format's type", kind, ("text", "json_object", "json_schema")) != "json_schema":
        if "json_schema" in values:
            raise InvalidRequestError(f"response_format has a json_schema, but its type is {kind!r}")
        return {"json_schema": _ANY_OBJECT} if kind == "json_object" else {}
    known = ["name", "description", "schema", "strict"]
    described = given("response_format's json_schema", values.get("json_schema"), known, {})
    checks.flag("strict", described.get("strict", True))  # the schema holds either way
    return {"json_schema": described.get("schema", _ANY_OBJECT)}


def _of_structured_outputs(raw: object) -> dict[str, Any]:
    values = given("structured_outputs", raw, ["json", "json_object", "regex", "choice", "grammar"], _STRUCTURED_NO_OPS)
    if not checks.flag("json_object", values.get("json_object", False)):
        values.pop("json_object", None)
    if len(values) != 1:
        raise InvalidRequestError("structured_outputs takes exactly one of json, json_object, regex, choice, grammar")
    if "json" in values:
        return {"json_schema": values["json"]}
    return {"json_schema": _ANY_OBJECT} if "json_object" in values else values

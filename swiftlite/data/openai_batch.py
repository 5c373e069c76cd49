"""A line of the input file of OpenAI's Batch API, which wraps a request."""

from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.requests import RequestConfig
from swiftlite.data.cells import structured

_URL = "/v1/chat/completions"
_COLUMNS = ("messages", "tools", "chat_template_kwargs")
_SETTINGS = {
    **{name: name for name in ("max_tokens", "temperature", "top_p", "top_k", "min_p", "stop", "seed", "logprobs")},
    **{name: name for name in ("top_logprobs", "presence_penalty", "frequency_penalty", "repetition_penalty")},
    "max_completion_tokens": "max_tokens",
}
_FOR_THE_SERVICE = ("model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")
_NO_OPS = {"n": 1, "stream": False, "tool_choice": "auto", "parallel_tool_calls": True}


def unwrapped(cells: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The row with the request's chat among its columns, and the fields of `RequestConfig` that the request sets."""
    if not cells.keys() >= {"custom_id", "body"}:
        return cells, {}
    if (url := cells.get("url") or _URL) != _URL:
        raise InvalidRequestError(f"it is a request to {url}, and only those to {_URL} are read")
    if not (isinstance(body := structured("body", cells["body"]), dict) and body.get("messages")):
        raise checks.refusal("body", "an object with messages", body)
    rest = {name: value for name, value in body.items() if value is not None}
    columns = {name: rest.pop(name) for name in _COLUMNS if name in rest}
    settings: dict[str, Any] = {}
    for name, value in rest.items():
        if name in _SETTINGS:
            settings[_SETTINGS[name]] = value
        elif name == "response_format":
            settings |= _constraint(value)
        elif name not in _FOR_THE_SERVICE and value != _NO_OPS.get(name):
            raise InvalidRequestError(f"its body sets {name}, which a job cannot do for one row: take it out")
    RequestConfig(**settings)
    return cells | columns | {"body": rest}, settings


def _constraint(form: Any) -> dict[str, Any]:
    match form:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise checks.refusal("response_format", "of the type text, json_object, or json_schema with a schema", form)

"""/v1/chat/completions: its requests, and the shape of its choices."""

from dataclasses import replace
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.images.references import has_images
from infer_engines.protocol import Capability
from infer_engines.responses import TopLogprob
from infer_engines.tokenization.tool_calls import can_parse_calls
from swiftlite.server.bodies import load_json
from swiftlite.server.openai.fields import ApiRequest, Body, checked_body, config_of, given, unsupported
from swiftlite.server.openai.formats import FORMAT_FIELDS, apart_from_thought, with_constraint
from swiftlite.server.openai.replies import Part, Reply, finite
from swiftlite.server.openai.template_options import TEMPLATE_FIELDS, template_options
from swiftlite.server.openai.tools import TOOL_FIELDS, ToolUse
from swiftlite.server.service import Service

_FIELDS = ("messages", "max_completion_tokens", *TOOL_FIELDS)
_LABELS = ("metadata", "safety_identifier", "prompt_cache_key")  # like `user`, they ask nothing of the answer
_NO_OPS: dict[str, list[Any]] = {
    **{name: [] for name in ("audio", "moderation", "prediction", "web_search_options")},
    **{name: [] for name in ("prompt_cache_options", "prompt_cache_retention")},
    "add_special_tokens": [False],
    "echo": [False],
    "function_call": ["none"],
    "functions": [[]],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
    "verbosity": ["medium"],
}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_MESSAGE_NO_OPS: dict[str, list[Any]] = {"annotations": [[]], "audio": [], "function_call": [], "refusal": []}


class ChatReply(Reply):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    @staticmethod
    def parse(body: Body, service: Service) -> ApiRequest:
        body = with_constraint(checked_body(body, [*_FIELDS, *TEMPLATE_FIELDS, *FORMAT_FIELDS, *_LABELS], _NO_OPS))
        model = service.models.find(body.get("model"))
        limit = body.get("max_completion_tokens")
        if limit is not None and body.setdefault("max_tokens", limit) != limit:
            raise InvalidRequestError("max_tokens and max_completion_tokens differ: send one")
        config = model.prompting.config(config_of(body, service.defaults))

        options = body["chat_template_kwargs"] = template_options(body, model, service.engine.tokenizer)
        tools = ToolUse.of(body)
        messages = [_message(message) for message in checks.many("messages", body.get("messages"))]
        request = model.prompting.request(messages, tools.shown, options)
        if tools.shown and not (request.tools and can_parse_calls(service.engine.tokenizer)):
            lack = (
                "it has neither a known syntax nor a response_template" if request.tools else "of ms-swift's template"
            )
            raise unsupported("tools", f"the tool calls of {model.name} cannot be read, because {lack}")
        if has_images(request) and Capability.IMAGES not in service.engine.capabilities:
            raise unsupported("messages", f"{model.name} does not take images")
        config = apart_from_thought(tools.constrain(config, service), body, model, service.engine.tokenizer)
        asked = ApiRequest.of(body, model, [service.settings.images.admit(request, service.state)], config)
        return replace(asked, check_calls=tools.check)

    def choice(self, part: Part) -> dict[str, Any]:
        request, calls = self._request, part.tool_calls
        if request.check_calls:
            request.check_calls(calls)
        text = part.text
        if part.starts_text:
            prompting = request.model.prompting
            answer = prompting.answer_after_thought if request.config.split_reasoning else prompting.answer
            text = answer(text, request.template_options)
        if request.streams:
            message: dict[str, Any] = {"role": "assistant", "content": text} if part.is_first else {"content": text}
            calls = [{"index": index, **call} for index, call in enumerate(calls, part.earlier_calls)]
        else:
            message = {"role": "assistant", "content": text or (None if calls else "")}
        if request.config.split_reasoning and (part.reasoning or not request.streams):
            message["reasoning_content"] = part.reasoning or None
        called = part.finish_reason == "stop" and (calls or part.earlier_calls)
        tokens = [{**_token(token), "top_logprobs": [*map(_token, token.top_logprobs)]} for token in part.logprobs]
        return {
            "delta" if request.streams else "message": message | {"tool_calls": calls} if calls else message,
            "logprobs": {"content": tokens} if request.config.logprobs else None,
            "finish_reason": "tool_calls" if called else part.finish_reason,
        }

    def add_prompt_fields(self, reply: dict[str, Any], choice: dict[str, Any], fields: dict[str, Any]) -> None:
        reply |= fields


def _token(token: TopLogprob) -> dict[str, Any]:
    return {"token": token.token, "logprob": finite(token.logprob), "bytes": token.bytes}


def _message(raw: object) -> dict[str, Any]:
    """In the form that chat templates read."""
    message = given("a message", raw, [*_MESSAGE_FIELDS, "parsed"], _MESSAGE_NO_OPS)
    message.pop("parsed", None)  # the official client's own reading of the content
    if checks.one_of("a message's role", message.get("role"), _ROLES) == "developer":
        message["role"] = "system"
    if calls := [*map(_call, checks.many("tool_calls", message.pop("tool_calls", [])))]:
        return {"content": "", **message, "tool_calls": calls}
    return message


def _call(raw: object) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, which a template would quote a second time."""
    call = given("a tool call", raw, ["id", "function", "index"], {"type": ["function"]})
    function = given("a call's function", call.get("function"), ["name", "arguments", "parsed_arguments"], {})
    name, arguments = checks.label("a call's name", function.get("name")), function.get("arguments") or {}
    try:
        arguments = load_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise InvalidRequestError(f"the arguments of the call to {name[:100]!r} are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise checks.refusal("a call's arguments", "a JSON object", arguments)
    known_as = {"id": call["id"]} if "id" in call else {}
    return {**known_as, "type": "function", "function": {"name": name, "arguments": arguments}}

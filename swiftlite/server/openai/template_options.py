"""The fields of a chat request that are really options of the chat template."""

from collections.abc import Mapping
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.tokenization.chat_template import template_variables
from infer_engines.tokenization.reasoning import form_in_template, form_in_vocabulary
from swiftlite.server.models import Model
from swiftlite.server.openai.fields import Body, unsupported

TEMPLATE_FIELDS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message", "reasoning_effort")

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def template_options(body: Body, model: Model, tokenizer: Any) -> dict[str, Any] | None:
    """All of them, as `chat_template_kwargs`."""
    options = body.get("chat_template_kwargs", {})
    if not isinstance(options, Mapping):
        raise checks.refusal("chat_template_kwargs", "a dict of names and values", options)
    if "chat_template" in options:
        raise unsupported("chat_template_kwargs", "a request cannot bring its own chat_template, which is code")
    asked = _ending(body) | _effort(body, model, tokenizer)
    for name, value in asked.items():
        if options.get(name, value) != value:
            message = f"chat_template_kwargs has {name}={options[name]!r}, but the other fields ask for {value!r}"
            raise InvalidRequestError(message)
    if not model.prompting.uses_own_template:  # ms-swift's have no such options, and always open an answer
        usual = {"add_generation_prompt": True, "continue_final_message": False}
        asked = {name: value for name, value in asked.items() if value != usual[name]}
    return {**options, **asked} or None


def has_thought_markers(tokenizer: Any) -> bool:
    return bool(form_in_template(tokenizer) or form_in_vocabulary(tokenizer))


def _ending(body: Body) -> dict[str, Any]:
    names = ("add_generation_prompt", "continue_final_message")
    flags = {name: checks.flag(name, body[name]) for name in names if name in body}
    if all(map(flags.get, names)):
        raise InvalidRequestError("continue_final_message and add_generation_prompt cannot both be true")
    return flags


def _effort(body: Body, model: Model, tokenizer: Any) -> dict[str, Any]:
    """A template has levels of effort, a switch for thinking, or both."""
    if "reasoning_effort" not in body:
        return {}
    effort = checks.one_of("reasoning_effort", body["reasoning_effort"], _EFFORTS)
    if not model.prompting.uses_own_template:
        advice = "set enable_thinking in chat_template_kwargs"
        raise unsupported("reasoning_effort", f"ms-swift's templates have no reasoning_effort: {advice}")
    variables = template_variables(tokenizer.get_chat_template()) if tokenizer.chat_template else set()
    options: dict[str, Any] = {"enable_thinking": effort != "none"} if "enable_thinking" in variables else {}
    if "reasoning_effort" in variables and options.get("enable_thinking", True):
        options["reasoning_effort"] = effort
        if _passes_over_effort(tokenizer, options):
            raise unsupported("reasoning_effort", f"the chat template of {model.name} has no effort {effort!r}")
    if not options and (effort != "none" or has_thought_markers(tokenizer)):
        lack = f"the chat template of {model.name} has no use for reasoning_effort"
        raise unsupported("reasoning_effort", f"{lack}: max_reasoning_tokens limits a thought")
    return options


def _passes_over_effort(tokenizer: Any, options: Body) -> bool:
    """Some templates put their default in the place of a level that they lack, as GLM's give `max` for `medium`."""

    def rendered(effort: str) -> str:
        messages, arguments = [{"role": "user", "content": "?"}], {**options, "reasoning_effort": effort}
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **arguments))

    try:
        text = rendered(effort := options["reasoning_effort"])
        return text == rendered("no such level") and effort not in text.lower()
    except Exception:  # the template checks the level itself, and the request will get its error
        return False

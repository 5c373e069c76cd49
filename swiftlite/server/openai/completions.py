"""/v1/completions: its requests, and the shape of its choices."""

from dataclasses import replace
from typing import Any

from infer_engines import checks
from infer_engines.requests import MAX_SAMPLES, MAX_TOP_LOGPROBS, InferRequest
from infer_engines.responses import TokenLogprob, TopLogprob
from swiftlite.server.openai.fields import ApiRequest, Body, checked_body, config_of, unsupported
from swiftlite.server.openai.formats import FORMAT_FIELDS, with_constraint
from swiftlite.server.openai.replies import Part, Reply, finite
from swiftlite.server.service import Service

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for a request without the field. null means no limit


class CompletionReply(Reply):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    @staticmethod
    def parse(body: Body, service: Service) -> ApiRequest:
        has_limit = "max_tokens" in body or service.defaults.max_tokens
        no_ops: dict[str, list[Any]] = {"add_special_tokens": [True], "best_of": [body.get("n") or 1], "suffix": [""]}
        body = with_constraint(checked_body(body, ["prompt", "echo", *FORMAT_FIELDS], no_ops))
        model = service.models.find(body.get("model"))
        if not has_limit:
            body["max_tokens"] = max(DEFAULT_MAX_TOKENS, checks.integer("min_tokens", body.get("min_tokens", 0), low=0))
        if body.setdefault("split_reasoning", False) is not False:  # whatever the server's default
            raise unsupported("split_reasoning", "this API gives raw text: split_reasoning is for chat completions")
        if "top_logprobs" in body:
            raise unsupported("top_logprobs", "in this API, logprobs=N asks for the likeliest N tokens")
        if "logprobs" in body:
            rivals = checks.integer("logprobs", body["logprobs"], low=0, high=MAX_TOP_LOGPROBS)
            body |= {"logprobs": True, "top_logprobs": rivals}
        echoes = checks.flag("echo", body.get("echo", False))
        generates = True
        if "max_tokens" in body and (echoes or "prompt_logprobs" in body):
            generates = checks.integer("max_tokens", body["max_tokens"], low=0) > 0
        if not generates:
            checks.integer("min_tokens", body.get("min_tokens", 0), low=0, high=0)
            del body["max_tokens"]
        config = config_of(body, service.defaults)
        if echoes and config.logprobs and config.logprobs_mode != "raw":
            raise unsupported("logprobs_mode", "a prompt was not sampled, so echo has only the logprobs_mode 'raw'")
        request = ApiRequest.of(body, model, _requests(body.get("prompt")), config)
        return replace(request, echoes=echoes, generates=generates)

    def choice(self, part: Part) -> dict[str, Any]:
        logprobs: dict[str, list[Any]] = {
            "tokens": [_name(token) for token in part.logprobs],
            "token_logprobs": [finite(token.logprob) for token in part.logprobs],
            "top_logprobs": [_likeliest(token) for token in part.logprobs],
            "text_offset": part.offsets,
        }
        if self._request.echoes and part.is_first and part.logprobs:
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return {
            "text": part.text,
            "logprobs": logprobs if self._request.config.logprobs else None,
            "finish_reason": part.finish_reason,
        }

    def add_prompt_fields(self, reply: dict[str, Any], choice: dict[str, Any], fields: dict[str, Any]) -> None:
        choice |= fields


def _requests(prompt: object) -> list[InferRequest]:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    requests = []
    for one in checks.sized("prompt", prompt, MAX_SAMPLES) if is_many else [prompt]:
        if not isinstance(one, str | list):
            raise checks.refusal("prompt", "text, a list of token ids, or a list of either", one)
        requests.append(InferRequest(prompt=one) if isinstance(one, str) else InferRequest(token_ids=one))
    return requests


def _likeliest(token: TokenLogprob) -> dict[str, float]:
    """OpenAI lists the sampled token too. Of two ids that are spelt alike, the likelier keeps the key."""
    likeliest: dict[str, float] = {}
    for each in (*token.top_logprobs, token):
        likeliest.setdefault(_name(each), finite((token if each.token_id == token.token_id else each).logprob))
    return likeliest


def _name(token: TopLogprob) -> str:
    """OpenAI's spelling of part of a character, without which all such tokens would share one key."""
    try:
        return bytes(token.bytes).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)

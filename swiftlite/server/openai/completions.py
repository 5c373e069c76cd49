"""/v1/completions: its requests, and the shape of its choices."""

from typing import Any

from infer_engines import checks
from infer_engines.requests import MAX_SAMPLES, MAX_TOP_LOGPROBS, InferRequest
from infer_engines.responses import TokenLogprob, TopLogprob
from swiftlite.server.openai.fields import ApiRequest, Body, checked_body, config_of, unsupported
from swiftlite.server.openai.replies import Part, Reply, finite
from swiftlite.server.service import Service

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for a request without the field. null means no limit


class CompletionReply(Reply):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    @staticmethod
    def parse(body: Body, service: Service) -> ApiRequest:
        has_limit = "max_tokens" in body or service.defaults.max_tokens
        body = checked_body(body, ["prompt"], {"best_of": [body.get("n") or 1], "echo": [False], "suffix": [""]})
        model = service.models.find(body.get("model"))
        if not has_limit:
            body["max_tokens"] = max(DEFAULT_MAX_TOKENS, checks.integer("min_tokens", body.get("min_tokens", 0), low=0))
        if "top_logprobs" in body:
            raise unsupported("top_logprobs", "in this API, logprobs=N asks for the likeliest N tokens")
        if "logprobs" in body:
            rivals = checks.integer("logprobs", body["logprobs"], low=0, high=MAX_TOP_LOGPROBS)
            body |= {"logprobs": True, "top_logprobs": rivals}
        return ApiRequest.of(body, model, _requests(body.get("prompt")), config_of(body, service.defaults))

    def choice(self, part: Part) -> dict[str, Any]:
        logprobs = {
            "tokens": [_name(token) for token in part.logprobs],
            "token_logprobs": [finite(token.logprob) for token in part.logprobs],
            "top_logprobs": [_likeliest(token) for token in part.logprobs],
            "text_offset": part.offsets,
        }
        return {
            "text": part.text,
            "logprobs": logprobs if self._request.config.logprobs else None,
            "finish_reason": part.finish_reason,
        }

    def add_prompt_ids(self, reply: dict[str, Any], choice: dict[str, Any], token_ids: list[int]) -> None:
        choice["prompt_token_ids"] = token_ids


def _requests(prompt: object) -> list[InferRequest]:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    requests = []
    for one in checks.sized("prompt", prompt, MAX_SAMPLES) if is_many else [prompt]:
        if not isinstance(one, str | list):
            raise checks.refusal("prompt", "text, a list of token ids, or a list of either", one)
        requests.append(InferRequest(prompt=one) if isinstance(one, str) else InferRequest(token_ids=one))
    return requests


def _likeliest(token: TokenLogprob) -> dict[str, float]:
    """OpenAI lists the sampled token too."""
    return {_name(each): finite(each.logprob) for each in (*token.top_logprobs, token)}


def _name(token: TopLogprob) -> str:
    """OpenAI's spelling of part of a character, without which all such tokens would share one key."""
    try:
        return bytes(token.bytes).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)

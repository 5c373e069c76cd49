"""`draft_model` as vLLM's speculative decoding, and what that cannot do."""

from typing import Any

from infer_engines.backends.base import GenerateJob
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.vllm.support import LEGACY, RELEASES
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.models.loading import place_of
from infer_engines.protocol import Capability

LACKING = {
    **dict.fromkeys(
        (Capability.LOGIT_BIAS, Capability.CONSTRAINTS, Capability.SAMPLING_MASK), "turn speculative decoding off"
    ),
    # A position is drawn in another way if it has a draft token, and the scheduler drops those when a step is full.
    Capability.SEED: "with vLLM's speculative decoding a seed's answer depends on the batch, so turn that off",
}

_DEFAULT_TOKENS = 4
_ON_CPU = ">=0.20"
_LOADS_DRAFT_APART = ">=0.34"  # before, a draft is loaded as its model is, and so with random weights for a module
_TAKES_MIN_P_AND_BIAS = ">=0.35"
_OWN_OPTIONS = {"speculative_config", "spec_method", "spec_model", "spec_tokens"}
_INEXACT_METHODS = ("synthetic", "fly")


def is_on(arguments: dict[str, Any]) -> bool:
    return any(map(arguments.get, _OWN_OPTIONS))


def engine_arguments(
    checkpoint: Checkpoint, platform: Any, options: dict[str, Any], draft_model: object, tokens: int | None
) -> dict[str, Any]:
    """`options` are the caller's other ones."""
    if draft_model is None:
        if tokens is not None:
            raise InvalidRequestError("num_speculative_tokens has no effect without draft_model")
        own = options.get("speculative_config")
        if isinstance(own, dict) and (method := own.get("rejection_sample_method")) in _INEXACT_METHODS:
            raise UnsupportedError(
                f"the vllm backend cannot take rejection_sample_method={method!r}, "
                "whose tokens do not follow the logprobs that it reports"
            )
        return {}
    if is_on(options):
        raise InvalidRequestError("draft_model sets vLLM's speculative_config, so give only one of them")
    if why := _obstacle(checkpoint, platform, draft_model):
        raise UnsupportedError(f"the vllm backend cannot take this draft_model: {why}")
    config: dict[str, Any] = {
        "method": "draft_model",
        "model": place_of(draft_model),
        "num_speculative_tokens": tokens or _DEFAULT_TOKENS,
    }
    if not checkpoint.has_weights:
        from vllm.config import LoadConfig

        config["draft_load_config"] = LoadConfig(load_format="auto")
    return {"speculative_config": config}


def check(job: GenerateJob) -> None:
    settings = {"min_p": job.decoding.min_p, "suppress_tokens": job.decoding.extras.get("suppress_tokens")}
    if (name := next(filter(settings.get, settings), None)) and not RELEASES.is_in(_TAKES_MIN_P_AND_BIAS):
        raise UnsupportedError(
            f"the vllm backend needs vllm{_TAKES_MIN_P_AND_BIAS} for {name} with speculative decoding"
        )


def _obstacle(checkpoint: Checkpoint, platform: Any, draft_model: object) -> str | None:
    if RELEASES.is_in(LEGACY):
        return "it has no speculative decoding on vLLM 0.7.3"
    if draft_model == "self":
        return 'only the native backend has "self", so name a smaller model'
    if checkpoint.device.type == "cpu" and not RELEASES.is_in(_ON_CPU):
        return f"on a CPU it needs vllm{_ON_CPU}"
    if getattr(type(platform), "uses_standalone_cpu_model_runner", bool)():  # the instance gives None for any name
        return "on a CPU this release needs Triton for speculative decoding"
    if not checkpoint.has_weights and not RELEASES.is_in(_LOADS_DRAFT_APART):
        return f"beside a module it needs vllm{_LOADS_DRAFT_APART}, so load a folder, and then call update_weights"
    return None

"""Models that LMDeploy would load without complaint, and then compute differently from transformers."""

from typing import Any

from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.lmdeploy import releases
from infer_engines.backends.lmdeploy.releases import RELEASES
from infer_engines.errors import UnsupportedError
from infer_engines.models.info import fixed_rope_length

_SILU = ("silu", "swish")
_DEFAULT_THETA = 10_000


def check_config(checkpoint: Checkpoint, engine: str) -> None:
    config = checkpoint.layout.skeleton.config.get_text_config()
    if (fixed := fixed_rope_length(config)) and checkpoint.info.max_model_len > fixed:
        raise _refusal(f"a max_model_len above {fixed}: past it, a long request changes the others' rotary embedding")
    if (activation := getattr(config, "hidden_act", "silu")) not in _SILU and _usual_activation(config) in _SILU:
        raise _refusal(f"hidden_act={activation!r}: it has SiLU built in for this architecture")
    if engine != "turbomind":
        return
    if getattr(config, "mlp_bias", False):
        raise _refusal("mlp_bias=True on TurboMind, whose converter drops those biases")
    if not RELEASES.is_in(releases.TURBOMIND_READS_ROPE_PARAMETERS) and _has_rope_only_in_parameters(config):
        raise _refusal(
            f"this model's rope_parameters on TurboMind {RELEASES.require()}, which does not read them: "
            f"use lmdeploy{releases.TURBOMIND_READS_ROPE_PARAMETERS}, or transformers 4 and a config with rope_theta"
        )


def check_tying(checkpoint: Checkpoint, model: Any) -> None:
    """Some of the PyTorch engine's models always tie the head to the embedding, and some never do."""
    if (head := getattr(model, "lm_head", None)) is None:
        return
    is_tied = head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    skeleton = checkpoint.layout.skeleton
    if is_tied != (skeleton.get_output_embeddings().weight is skeleton.get_input_embeddings().weight):
        raise _refusal(f"tie_word_embeddings={not is_tied} for {type(model).__name__}")


def _usual_activation(config: Any) -> object:
    try:
        return type(config)().hidden_act
    except Exception:  # a config that has no defaults
        return None


def _has_rope_only_in_parameters(config: Any) -> bool:
    """transformers 5 has moved `rope_theta` and `rope_scaling` there."""
    stored = config.to_dict()
    rope = stored.get("rope_parameters") or {}
    theta = stored.get("rope_theta", _DEFAULT_THETA)
    is_scaled = rope.get("rope_type", "default") != "default"
    return bool(rope.get("rope_theta", theta) != theta or (is_scaled and not stored.get("rope_scaling")))


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"the lmdeploy backend cannot run {what}")

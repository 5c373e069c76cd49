"""What each release of LMDeploy has, and the models that it would compute differently from transformers."""

from functools import partial
from typing import Any

from infer_engines.backends.external import limits
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.external.releases import Releases

# 0.7.0 can hang when a request is stopped, and its TurboMind cannot be told to go past the tokenizer's EOS.
RELEASES = Releases("lmdeploy", (">=0.7.1,<0.19",))

PYTORCH = ">=0.14"
TURBOMIND_RELOADS = "<0.14"
TURBOMIND_SLEEPS = ">=0.10,<0.14"
TURBOMIND_TAKES_DEVICES = ">=0.9"  # and has update_params. Before, both come from a patch.
TURBOMIND_YIELDS_DELTAS = ">=0.10.2"
TURBOMIND_READS_ROPE_PARAMETERS = ">=0.13"
ASKS_TO_TRUST_CODE = ">=0.13"

_refusal = partial(limits.refusal, "lmdeploy")
_DEFAULT_THETA = 10_000


def check_config(checkpoint: Checkpoint, engine: str) -> None:
    config = checkpoint.text_config
    limits.check_fixed_rope(checkpoint, "lmdeploy")
    limits.check_silu(checkpoint, "lmdeploy")
    if engine != "turbomind":
        return
    if getattr(config, "mlp_bias", False):
        raise _refusal("mlp_bias=True on TurboMind, whose converter drops those biases")
    if not RELEASES.is_in(TURBOMIND_READS_ROPE_PARAMETERS) and _has_rope_only_in_parameters(config):
        raise _refusal(
            f"this model's rope_parameters on TurboMind {RELEASES.require()}, which does not read them: "
            f"use lmdeploy{TURBOMIND_READS_ROPE_PARAMETERS}, or transformers 4 and a config with rope_theta"
        )


def check_tying(checkpoint: Checkpoint, model: Any) -> None:
    """Some of the PyTorch engine's models always tie the head to the embedding, and some never do."""
    if (head := getattr(model, "lm_head", None)) is None:
        return
    is_tied = head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    skeleton = checkpoint.layout.skeleton
    if is_tied != (skeleton.get_output_embeddings().weight is skeleton.get_input_embeddings().weight):
        raise _refusal(f"tie_word_embeddings={not is_tied} for {type(model).__name__}")


def _has_rope_only_in_parameters(config: Any) -> bool:
    """transformers 5 has moved `rope_theta` and `rope_scaling` there."""
    stored = config.to_dict()
    rope = stored.get("rope_parameters") or {}
    theta = stored.get("rope_theta", _DEFAULT_THETA)
    is_scaled = rope.get("rope_type", "default") != "default"
    return bool(rope.get("rope_theta", theta) != theta or (is_scaled and not stored.get("rope_scaling")))

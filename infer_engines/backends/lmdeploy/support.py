"""What each release of LMDeploy has, and the models that it would compute differently from transformers."""

from functools import partial
from typing import Any

from infer_engines.backends.external import limits
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.external.releases import Releases
from infer_engines.errors import InvalidRequestError
from infer_engines.models.info import rope_kinds, sliding_window
from infer_engines.weights.checkpoints import read_tensors

# 0.7.0 can hang when a request is stopped, and its TurboMind cannot be told to go past the tokenizer's EOS.
RELEASES = Releases("lmdeploy", (">=0.7.1",), tested="<0.19")

PYTORCH = ">=0.14"
TURBOMIND_STAGES = ">=0.14"  # its loader reads a whole checkpoint, and no longer a layer at a time
TURBOMIND_SLEEPS = ">=0.10"
TURBOMIND_TAKES_DEVICES = ">=0.9"  # and has update_params. Before, both come from a patch.
TURBOMIND_YIELDS_DELTAS = ">=0.10.2"
TURBOMIND_READS_ROPE_PARAMETERS = ">=0.13"
TURBOMIND_DERIVES_YARN_FACTOR = ">=0.10"
ASKS_TO_TRUST_CODE = ">=0.13"

_refusal = partial(limits.refusal, "lmdeploy")
_DEFAULT_THETA = 10_000

# Settings that transformers reads and LMDeploy does not: the value that its code amounts to, and for which model types.
_BUILT_IN: dict[str, tuple[object, tuple[str, ...]]] = {
    "hidden_activation": ("gelu_pytorch_tanh", ("gemma2", "gemma3_text")),
    "mlp_bias": (False, ("deepseek_v2", "deepseek_v4", "hy_v3", "minicpm3")),
    "multimodal_projector_bias": (True, ("llava",)),
    "n_group": (1, ("glm4_moe",)),
    "no_rope_layer_interval": (4, ("llama4_text",)),
    "qkv_bias": (True, ("qwen2_moe",)),
    "rope_interleave": (True, ("deepseek_v3", "glm4_moe_lite")),
    "swiglu_alpha": (1.702, ("gpt_oss",)),
    "swiglu_limit": (7.0, ("gpt_oss",)),
    "use_bidirectional_attention": (False, ("gemma", "gemma2", "gemma3_text")),
}


def check_config(checkpoint: Checkpoint, engine: str) -> None:
    config = checkpoint.text_config
    limits.check_fixed_rope(checkpoint, "lmdeploy")
    limits.check_silu(checkpoint, "lmdeploy")
    for part in (checkpoint.config, config):
        for name, (built_in, model_types) in _BUILT_IN.items():
            if part.model_type in model_types and (value := getattr(part, name, None)) not in (None, built_in):
                raise _refusal(f"{name}={value!r} for {part.model_type}: LMDeploy's code has {built_in!r} built in")
    if window := _misapplied_window(config, engine):
        why = "past it, LMDeploy would not slide the window in the layers that the config names"
        limits.limit_context(checkpoint, "lmdeploy", window, why)
    if engine != "turbomind":
        return
    _check_yarn(config)
    if getattr(config, "mlp_bias", False):
        raise _refusal("mlp_bias=True on TurboMind, whose converter drops those biases")
    if not RELEASES.is_in(TURBOMIND_READS_ROPE_PARAMETERS) and _has_rope_only_in_parameters(config):
        raise _refusal(
            f"this model's rope_parameters on TurboMind {RELEASES.require()}, which does not read them: "
            f"use lmdeploy{TURBOMIND_READS_ROPE_PARAMETERS}, or transformers 4 and a config with rope_theta"
        )


def check_complete(checkpoint: Checkpoint) -> None:
    """LMDeploy runs a tensor that the checkpoint lacks with whatever its memory held."""
    if not checkpoint.has_weights or checkpoint.is_quantised:
        return
    layout = checkpoint.layout
    found = (layout.conversions.locate(name)[0] for name, _ in read_tensors(checkpoint.place))
    saved = {layout.specs[name].owner for name in found if name is not None}
    if missing := sorted({spec.owner for spec in layout.specs.values()} - saved):
        raise InvalidRequestError(
            f"the checkpoint {checkpoint.place!r} lacks {len(missing)} tensors, such as {missing[0]}"
        )


def check_tying(checkpoint: Checkpoint, model: Any) -> None:
    """Some of the PyTorch engine's models always tie the head to the embedding, and some never do."""
    if (head := getattr(model, "lm_head", None)) is None:
        return
    is_tied = head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    skeleton = checkpoint.layout.skeleton
    if is_tied != (skeleton.get_output_embeddings().weight is skeleton.get_input_embeddings().weight):
        raise _refusal(f"tie_word_embeddings={not is_tied} for {type(model).__name__}")


def _misapplied_window(config: Any, engine: str) -> int | None:
    """The sliding window, if LMDeploy would have it in other layers than transformers does."""
    window: int | None = getattr(config, "sliding_window", None)
    if config.model_type == "gpt_oss":  # the one model for which it reads `layer_types`
        return None
    if engine == "turbomind":  # which has no window in any other
        return sliding_window(config)
    if not getattr(config, "use_sliding_window", True) or not (kinds := getattr(config, "layer_types", None)):
        return None
    # Every so many layers, Gemma has one with full attention. Qwen has none.
    periods = {"gemma2": 2, "gemma3_text": getattr(config, "sliding_window_pattern", 6)}
    if config.model_type not in periods and not config.model_type.startswith(("qwen2", "qwen3")):
        return None
    period = periods.get(config.model_type, len(kinds) + 1)
    is_same = all((kind == "sliding_attention") == bool(number % period) for number, kind in enumerate(kinds, 1))
    return None if is_same else window


def _check_yarn(config: Any) -> None:
    """TurboMind takes one of YaRN's settings from `max_position_embeddings`."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    original = rope.get("original_max_position_embeddings")
    if "yarn" not in rope_kinds(config) or not original or not rope.get("factor"):
        return
    if RELEASES.is_in(TURBOMIND_DERIVES_YARN_FACTOR):
        needed = round(original * rope["factor"])
    else:
        needed = config.max_position_embeddings if config.model_type == "deepseek_v2" else original
    if config.max_position_embeddings != needed:
        raise _refusal(
            f"this model's YaRN scaling on TurboMind {RELEASES.require()}, which would compute another from "
            f"max_position_embeddings={config.max_position_embeddings}: set that to {needed} in the config"
        )


def _has_rope_only_in_parameters(config: Any) -> bool:
    """transformers 5 has moved `rope_theta` and `rope_scaling` there."""
    stored = config.to_dict()
    rope = stored.get("rope_parameters") or {}
    theta = stored.get("rope_theta", _DEFAULT_THETA)
    is_scaled = rope.get("rope_type", "default") != "default"
    return bool(rope.get("rope_theta", theta) != theta or (is_scaled and not stored.get("rope_scaling")))

"""Whether xLLM is installed, and what its models for Ascend leave out of a config without complaint."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any

from infer_engines.backends.external import limits
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.external.releases import Releases
from infer_engines.errors import BackendUnavailableError
from infer_engines.models.info import rope_kinds, sliding_window
from infer_engines.patching import patches

_PLAIN_ROPE = {"default", "mrope"}
_WITH_YARN = ("deepseek_", "kimi_", "glm4_moe_lite")  # by how their model types begin
_WITH_WINDOW = ("deepseek_v4",)
_WITH_HEADS_OF_128 = ("llama", "qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text")  # and with no biases


class _FromSource(Releases):
    """Its version number says little: a tree that is newer than 0.10.0 calls itself 0.9.0."""

    def require(self) -> str:
        if (spec := importlib.util.find_spec(self.package)) is None:
            raise self.unavailable("xLLM is not installed")
        if not any(Path(place, "pybind", "llm.py").is_file() for place in spec.submodule_search_locations or ()):
            raise self.unavailable(
                "the installed xllm is another package, such as the unrelated one on PyPI. Run `pip uninstall xllm`"
            )
        return patches.patch.installed_version(self.package) or "of no stated version"

    def unavailable(self, reason: str) -> BackendUnavailableError:
        return BackendUnavailableError(
            f"the xllm backend is not available: {reason}. Build 0.10.0 or later from "
            "https://github.com/jd-opensource/xllm, since it is not on PyPI"
        )


RELEASES = _FromSource("xllm", (">=0.10",))


def check_config(checkpoint: Checkpoint) -> None:
    config = checkpoint.text_config
    model_type = config.model_type
    known = _PLAIN_ROPE | ({"yarn"} if model_type.startswith(_WITH_YARN) else set())
    if others := rope_kinds(config) - known:
        raise limits.refusal("xllm", f"rope_type={min(others)!r} for {model_type}: xLLM would leave the scaling out")
    limits.check_silu(checkpoint, "xllm")
    if model_type == "llama" and config.tie_word_embeddings:
        raise limits.refusal("xllm", "tie_word_embeddings=True for llama: xLLM needs a head of its own")
    for name in ("attention_bias", "mlp_bias") if model_type in _WITH_HEADS_OF_128 else ():
        if getattr(config, name, False):
            raise limits.refusal("xllm", f"{name}=True for {model_type}: xLLM would leave the biases out")
    if (width := _rotary_width(config)) and (size := getattr(config, "head_dim", width)) != width:
        raise limits.refusal("xllm", f"head_dim={size} for {model_type}: xLLM's rotary embedding is {width} wide")


def fit_context(checkpoint: Checkpoint, speculative_tokens: int) -> None:
    config, info = checkpoint.text_config, checkpoint.info
    # xLLM ends an answer there, whatever the rotary embedding's scaling allows.
    limit = (getattr(config, "max_position_embeddings", None) or info.max_model_len) - speculative_tokens
    if limit < (info.max_model_len if checkpoint.is_context_asked_for else 2):
        raise limits.refusal("xllm", f"this model with a max_model_len over {limit}")
    checkpoint.info = replace(info, max_model_len=min(info.max_model_len, limit))
    if (window := sliding_window(config)) and config.model_type not in _WITH_WINDOW:
        limits.limit_context(checkpoint, "xllm", window, "xLLM would attend past this model's sliding window")


def _rotary_width(config: Any) -> int | None:
    """Where xLLM does not take it from `head_dim`."""
    if config.model_type in _WITH_HEADS_OF_128:
        return 128
    return config.hidden_size // config.num_attention_heads if config.model_type.startswith("qwen2") else None

"""Checks for models that another library cannot load, or would load and then compute differently."""

import math
from dataclasses import replace
from typing import Any

from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.errors import UnsupportedError
from infer_engines.logs import logger
from infer_engines.models.info import fixed_rope_length, has_dynamic_rope

_SILU = ("silu", "swish")


def refusal(backend: str, what: str) -> UnsupportedError:
    return UnsupportedError(f"the {backend} backend cannot run {what}")


def check_fixed_rope(checkpoint: Checkpoint, backend: str) -> None:
    """For a library that picks the rotary embedding by the context, or by the longest sequence in a batch."""
    config = checkpoint.text_config
    if (fixed := fixed_rope_length(config)) is None:
        return
    if checkpoint.info.max_model_len > fixed:
        why = "it would not choose the rotary embedding by each request's own length, as backend='transformers' does"
        raise refusal(backend, f"a max_model_len above {fixed}: {why}")
    # Such libraries take longrope's scale from the two lengths alone.
    theirs = math.sqrt(1 + math.log(max(config.max_position_embeddings / fixed, 1), fixed))
    for module in checkpoint.layout.skeleton.modules():
        is_longrope = getattr(module, "rope_type", None) == "longrope"
        if is_longrope and not math.isclose(getattr(module, "attention_scaling", theirs), theirs, rel_tol=1e-6):
            raise refusal(backend, "this longrope's factor or attention_factor, which it ignores: use backend='native'")


def check_dynamic_rope(checkpoint: Checkpoint, backend: str) -> None:
    """For a library that scales it for the longest context, where transformers leaves short sequences alone."""
    if has_dynamic_rope(config := checkpoint.text_config):
        raise refusal(
            backend,
            "rope_type='dynamic', which it would apply to short sequences too. Take that scaling out of the config: "
            f"up to {config.max_position_embeddings} tokens the model is the same without it",
        )


def check_silu(checkpoint: Checkpoint, backend: str) -> None:
    config = checkpoint.text_config
    if (activation := getattr(config, "hidden_act", "silu")) not in _SILU and _usual_activation(config) in _SILU:
        raise refusal(backend, f"hidden_act={activation!r}: it has SiLU built in for this architecture")


def check_first_update(checkpoint: Checkpoint, backend: str, why_no_updates: str | None) -> None:
    if checkpoint.first_update is not None and why_no_updates is not None:
        raise UnsupportedError(
            f"the {backend} backend loads a live module or a PEFT checkpoint by a weight update, which it cannot take "
            f"here: {why_no_updates}. Save the merged model, and load that folder"
        )


def limit_context(checkpoint: Checkpoint, backend: str, limit: int, why: str) -> None:
    """A context that the caller asked for is refused, and the default one is cut."""
    info = checkpoint.info
    if info.max_model_len <= limit:
        return
    if checkpoint.is_context_asked_for:
        raise refusal(backend, f"a max_model_len above {limit}: {why}")
    logger.warning("The %s backend runs %s with a context of %d tokens: %s.", backend, info.name, limit, why)
    checkpoint.info = replace(info, max_model_len=limit)


def _usual_activation(config: Any) -> object:
    try:
        return type(config)().hidden_act
    except Exception:  # a config that has no defaults
        return None

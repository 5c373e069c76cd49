"""Reads a model's limits from its config and tokenizer."""

import copy
from typing import Any

from transformers import GenerationConfig

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.vision import Vision
from infer_engines.models.processors import NoProcessor, with_template_of
from infer_engines.models.spec import ModelInfo

DEFAULT_CONTEXT = 8192  # for a model that states none
_LONGROPE = ("longrope", "su")  # the second is its name in Phi-3's first checkpoints
_PLACEHOLDER_FIELDS = [f"{media}_token_{suffix}" for media in ("image", "video", "audio") for suffix in ("id", "index")]


def describe(name: str, model: Any, tokenizer: Any, max_model_len: int | None, processor: Any = None) -> ModelInfo:
    config = model.config
    vocab_size = model.get_input_embeddings().weight.shape[0]
    # A trainer's forward pass fails on a placeholder that has no image behind it.
    placeholders = {getattr(config, field, None) for field in _PLACEHOLDER_FIELDS}
    speakable = set(tokenizer.get_vocab().values()) - placeholders
    return ModelInfo(
        name=name,
        tokenizer=with_template_of(processor, tokenizer),
        generation_config=copy.deepcopy(getattr(model, "generation_config", None) or GenerationConfig()),
        vocab_size=vocab_size,
        max_model_len=_context_length(config.get_text_config(), tokenizer, max_model_len),
        is_encoder_decoder=bool(getattr(config, "is_encoder_decoder", False)),
        unsampleable_ids=tuple(token_id for token_id in range(vocab_size) if token_id not in speakable),
        **_vision_of(config, processor),
    )


def _vision_of(config: Any, processor: Any) -> dict[str, Any]:
    if processor is None:
        return {}
    if isinstance(processor, NoProcessor):
        return {"why_no_vision": processor.reason}
    placeholder_id = getattr(config, "image_token_id", getattr(config, "image_token_index", None))
    if placeholder_id is None or getattr(config, "is_encoder_decoder", False):
        return {"why_no_vision": "it does not take images as tokens of its prompt"}
    try:
        return {"vision": Vision(processor, placeholder_id)}
    except UnsupportedError as error:
        return {"why_no_vision": str(error)}
    except Exception as error:  # each processor has errors of its own
        return {"why_no_vision": f"its processor fails a trial ({type(error).__name__}: {error})"}


def fixed_rope_length(config: Any) -> int | None:
    """For rotary embeddings that change with the longest sequence in a batch, the length up to which they do not."""
    return min(filter(None, [*longrope_lengths(config), dynamic_rope_length(config)]), default=None)


def longrope_lengths(config: Any) -> set[int]:
    """Those past which a layer may take its long factors. transformers 4 reads only the config's own fields."""
    if not (ropes := [rope for rope in _rope_settings(config) if _kind_of(rope) in _LONGROPE]):
        return set()
    own = getattr(config, "original_max_position_embeddings", None) or config.max_position_embeddings
    return {own, *(rope.get("original_max_position_embeddings") or own for rope in ropes)}


def dynamic_rope_length(config: Any) -> int | None:
    """The length past which the rotary embedding may change with any token."""
    if any("mrope_section" in rope for rope in _rope_settings(config)) and (lengths := longrope_lengths(config)):
        return min(lengths)  # an image has fewer positions than tokens, so a length does not say where it changes
    return int(config.max_position_embeddings) if "dynamic" in rope_kinds(config) else None


def rope_kinds(config: Any) -> set[str]:
    return set(map(_kind_of, _rope_settings(config)))


def has_dynamic_rope(config: Any) -> bool:
    """With `alpha`, as in Hunyuan, it is fixed in spite of its name."""
    ropes = [rope for rope in _rope_settings(config) if _kind_of(rope) == "dynamic"]
    return any(rope.get("factor", 1) != 1 and not rope.get("alpha") for rope in ropes)


def sliding_window(config: Any) -> int | None:
    """The tokens that a layer with a window sees, if there is such a layer."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    is_used = "sliding_attention" in layer_types and getattr(config, "use_sliding_window", True)
    return getattr(config, "sliding_window", None) if is_used else None


def _kind_of(rope: dict[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _ropes_by_layer_type(config: Any) -> dict[str, dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return {name: value for name, value in rope.items() if isinstance(value, dict)} or {"all": rope}


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    return list(_ropes_by_layer_type(config).values())


def _stretched_length(config: Any, stated: int) -> int:
    """What the scaling makes of the context. Layers that see only a window have no say in it."""
    lengths = [stated]
    for layer_type, rope in _ropes_by_layer_type(config).items():
        kind = _kind_of(rope)
        # Llama 3 and Gemma 3 state the scaled context, and nothing else in their configs shows that.
        is_included = kind == "llama3" or (kind == "linear" and config.model_type.startswith(("gemma3", "t5gemma2")))
        if kind != "default" and not is_included and layer_type != "sliding_attention":
            lengths.append(_scaled_length(rope, stated))
    return max(lengths)


def _scaled_length(rope: dict[str, Any], stated: int) -> int:
    return int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1))


def _context_length(config: Any, tokenizer: Any, wanted: int | None) -> int:
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not stated or stated < 0:
        return wanted or (tokenizer.model_max_length if tokenizer.model_max_length < 10**9 else DEFAULT_CONTEXT)
    if wanted is None:
        fixed = fixed_rope_length(config)
        return int(min(stated, fixed)) if fixed else _stretched_length(config, stated)
    scaled = [_scaled_length(rope, stated) for rope in _rope_settings(config)]
    if wanted > (limit := int(max(stated, *scaled))):
        raise InvalidRequestError(f"max_model_len={wanted} is past the {limit} positions that the model has")
    return wanted

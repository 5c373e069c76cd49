"""How the native engine spends memory: on the KV cache, and on packed weights."""

import logging
from dataclasses import replace

from infer_engines import devices
from infer_engines.backends.base import ModelInfo
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.models.local import LocalModel

logger = logging.getLogger("swiftlite")

_CPU_CACHE_BYTES = 1 << 30


def count_blocks(
    model: LocalModel, info: ModelInfo, block_size: int, bytes_per_token: int, max_num_seqs: int, budget: int | None
) -> int:
    block_bytes = block_size * bytes_per_token
    blocks_per_context = -(-info.max_model_len // block_size)
    if budget is None:
        budget = devices.free_bytes(model.device) // 2
        if model.device.type == "cpu":
            # The prefix cache fills whatever it is given, and a CPU cannot decode enough sequences to use more.
            budget = min(budget // 2, max(_CPU_CACHE_BYTES, blocks_per_context * block_bytes))
    if budget < 2 * block_bytes:
        raise InvalidRequestError(f"kv_cache_bytes={budget} is too small: this model needs {block_bytes} bytes a block")
    return min(budget // block_bytes, max_num_seqs * blocks_per_context)


def fit_context(info: ModelInfo, cache_tokens: int, *, was_asked_for: bool) -> ModelInfo:
    """Any one sequence must fit in the cache, or it could never finish."""
    if info.max_model_len <= cache_tokens:
        return info
    if was_asked_for:
        raise InvalidRequestError(
            f"max_model_len={info.max_model_len} does not fit in a KV cache of {cache_tokens} tokens: "
            "raise kv_cache_bytes"
        )
    logger.warning(
        "The KV cache holds %d tokens, so the context is cut to that. Raise kv_cache_bytes for more.", cache_tokens
    )
    return replace(info, max_model_len=cache_tokens)


def should_pack(model: LocalModel, wanted: bool | None) -> bool:
    possible = not model.shared and devices.can_pack_weights(model.device, model.dtype)
    if wanted and not possible:
        raise UnsupportedError(
            "the native backend takes pack_weights=True only for weights of its own, on an x86 CPU that has their dtype"
        )
    if wanted is not None or not possible:
        return bool(wanted)
    weight_bytes = sum(parameter.nbytes for parameter in model.view().parameters())
    return bool(weight_bytes < devices.free_bytes(model.device) // 3)

"""How the native engine spends memory: on the KV cache, and on packed weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from infer_engines import devices
from infer_engines.backends.base import ModelInfo, ModelRequest
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.cpu import matmuls
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.logs import logger
from infer_engines.models.local import LocalModel

_CPU_CACHE_BYTES = 1 << 30


def size_cache(
    request: ModelRequest,
    device: torch.device,
    info: ModelInfo,
    shapes: Sequence[LayerShape],
    max_num_seqs: int,
    budget: int | None,
) -> tuple[KVCache, ModelInfo]:
    """The cache, and `info` with a context that fits in it: a longer sequence could never finish."""
    block_bytes = BLOCK_SIZE * sum(shape.bytes_per_token for shape in shapes)
    blocks_per_context = -(-info.max_model_len // BLOCK_SIZE)
    if budget is None:
        budget = default_budget(device, blocks_per_context * block_bytes, bytes_to_train(request.model, device))
    if budget < 2 * block_bytes:
        raise InvalidRequestError(f"kv_cache_bytes={budget} is too small: this model needs {block_bytes} bytes a block")
    num_blocks = min(budget // block_bytes, max_num_seqs * blocks_per_context)
    if (tokens := num_blocks * BLOCK_SIZE) < info.max_model_len:
        if request.max_model_len is not None:
            raise InvalidRequestError(
                f"max_model_len={info.max_model_len} does not fit in a KV cache of {tokens} tokens: "
                "raise kv_cache_bytes"
            )
        logger.warning(
            "The KV cache holds %d tokens, so the context is cut to that. Raise kv_cache_bytes for more.", tokens
        )
        info = replace(info, max_model_len=tokens)
    return KVCache(shapes, num_blocks, device), info


def default_budget(device: torch.device, context_bytes: int, training_bytes: int) -> int:
    free = devices.free_bytes(device)
    if device.type == "cpu":
        # The prefix cache fills whatever it is given, and a CPU cannot decode enough sequences to use more.
        return min(free // 4, max(_CPU_CACHE_BYTES, context_bytes))
    if not training_bytes:
        return free // 2
    # Most of what is left goes to the trainer's activations. The floor is for an optimiser that already has its state.
    return max((free - training_bytes) // 4, min(context_bytes, free // 4))


def bytes_to_train(model: object, device: torch.device) -> int:
    """What a trainer on this device may yet allocate: gradients, and Adam's two moments in float32."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    local = (getattr(p, "_local_tensor", p) for p in parameters if p.requires_grad and p.device == device)
    return sum(shard.numel() * (shard.itemsize + 8) for shard in local)


def may_pack(model: LocalModel, wanted: bool | None) -> bool | None:
    """None leaves it to whether packing is faster."""
    possible = not model.shared and matmuls.can_pack_weights(model.device, model.dtype)
    if wanted and not possible:
        raise UnsupportedError(
            "the native backend takes pack_weights=True only for weights of its own, on an x86 CPU that has their dtype"
        )
    if wanted is not None or not possible:
        return bool(wanted)
    weight_bytes = sum(parameter.nbytes for parameter in model.view().parameters())
    return None if weight_bytes < devices.free_bytes(model.device) // 3 else False

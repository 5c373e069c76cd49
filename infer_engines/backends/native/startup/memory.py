"""How the native engine spends memory: on the KV cache, and on packed weights."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.backends.base import ModelInfo, ModelRequest
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, LayerShape
from infer_engines.backends.native.attention.splits import workspace_bytes
from infer_engines.backends.native.cpu import matmuls
from infer_engines.backends.native.cuda.recorder import CudaRecorder
from infer_engines.backends.native.scheduler import MAX_SCORED_TOKENS, bucket_of
from infer_engines.backends.native.state.layout import StateLayout
from infer_engines.backends.native.window import covering
from infer_engines.errors import EngineError, InvalidRequestError, UnsupportedError
from infer_engines.logs import logger
from infer_engines.models.local import LocalModel

_CPU_CACHE_BYTES = 1 << 30
_LEAST_SNAPSHOTS = 8
_BLOCKS_PER_STATE = 1024


@dataclass(frozen=True)
class WindowBudget:
    """How many blocks the layers with a window get, for each number of the other layers' blocks."""

    block_bytes: int = 0
    ratio: float = 1
    least: int = 0  # one window and one step
    enough: int = 0

    def blocks_for(self, blocks: int) -> int:
        return min(max(min(math.ceil(blocks * self.ratio), self.enough), self.least), blocks)


@dataclass(frozen=True)
class CacheBudget:
    """How many blocks the KV cache gets. Each method reads the free memory, so call it with the cache freed."""

    device: torch.device
    block_bytes: int  # in the layers without a window
    max_model_len: int
    max_num_seqs: int
    max_batch_tokens: int
    fixed_bytes: int | None  # kv_cache_bytes
    training_bytes: int  # 0 if there is no trainer on the device, as far as the engine can see
    working_bytes: int
    memory_share: float | None  # of the device, for a replica
    state_bytes: int  # of each sequence and each snapshot
    windows: WindowBudget

    def bytes_of(self, blocks: int) -> int:
        return blocks * self.block_bytes + self.windows.blocks_for(blocks) * self.windows.block_bytes

    @property
    def most_states(self) -> int:
        return bucket_of(self.max_num_seqs) + max(self.max_num_seqs // 4, _LEAST_SNAPSHOTS)

    def states_for(self, blocks: int) -> int:
        """They take as many bytes as the blocks, until there are enough."""
        fitting = self.bytes_of(blocks) // self.state_bytes if self.state_bytes else self.most_states
        return min(max(fitting, 2), self.most_states)

    @property
    def free_bytes(self) -> int:
        return devices.free_bytes_within(self.device, self.memory_share)

    @property
    def context_blocks(self) -> int:
        return -(-self.max_model_len // BLOCK_SIZE)

    @property
    def fills_device(self) -> bool:
        """Whether a wake-up takes the memory that the trainer works in."""
        return self.fixed_bytes is None and self.training_bytes > 0 and devices.is_accelerator(self.device)

    def blocks_beside_trainer(self) -> int:
        """For an engine that is awake while the trainer works."""
        return self._blocks(self.fixed_bytes or self._share_of(self.free_bytes))

    def blocks_at_wake_up(self, taken_bytes: int) -> int:
        """At least one context. `taken_bytes` look free and are not, as those of weights that have yet to come back."""
        if self.fixed_bytes:
            return self._blocks(self.fixed_bytes)
        free = max(self.free_bytes - taken_bytes, 0)
        if (most := self.blocks_within(free)) < self.context_blocks:
            raise EngineError(
                f"the engine stays asleep, because the {free / 2**30:.2f} GiB that are free on {self.device} have room "
                f"for a KV cache of {most * BLOCK_SIZE} tokens, and its context is {self.max_model_len}: free some "
                "memory and call wake_up() again, or load the engine with a lower max_model_len"
            )
        return most if self.fills_device else max(self._blocks(self._share_of(free)), self.context_blocks)

    def blocks_within(self, free: int) -> int:
        """The tenth that is left is for fragmentation, a vision encoder, adapters and NCCL's buffers."""
        return self._blocks(max(free * 9 // 10 - self.working_bytes, free // 2, 0))

    def _share_of(self, free: int) -> int:
        context_bytes, all_states = self.bytes_of(self.context_blocks), self.most_states * self.state_bytes
        if not devices.is_accelerator(self.device):
            # The prefix cache fills whatever it is given, and a CPU cannot decode enough sequences to use more.
            return min(free // 4, max(_CPU_CACHE_BYTES, context_bytes) + all_states)
        if not self.training_bytes:
            return free // 2
        # Most of the rest goes to the trainer's activations. The floor is for an optimiser that already has its state.
        return max((free - self.training_bytes) // 4, min(context_bytes, free // 4))

    def _blocks(self, size: int) -> int:
        all_states = self.most_states * self.state_bytes
        useful = max(self.max_num_seqs * self.context_blocks, -(-all_states // max(self.block_bytes, 1)))
        return bisect_right(range(1, useful + 1), max(size // 2, size - all_states), key=self.bytes_of)


def size_cache(
    request: ModelRequest,
    model: LocalModel,
    info: ModelInfo,
    shapes: Sequence[LayerShape],
    max_num_seqs: int,
    max_batch_tokens: int,
    fixed_bytes: int | None,
    states: StateLayout | None = None,
) -> tuple[CacheBudget, int]:
    """The budget, with a context that the cache can hold, and the number of blocks to start with."""
    state_bytes, unpaged_bytes = (states.bytes_per_sequence, states.bytes_per_token) if states else (0, 0)
    block_bytes = BLOCK_SIZE * (sum(shape.bytes_per_token for shape in shapes if not shape.is_windowed) + unpaged_bytes)
    block_bytes = block_bytes or -(-state_bytes // _BLOCKS_PER_STATE)  # with no attention, they only find prefixes
    shards = _shards_on(model.device, request.model)
    # Gradients, and Adam's two moments in float32.
    training = sum(shard.numel() * (shard.itemsize + 8) for shard, is_trained in shards if is_trained)
    working = _working_bytes(model, info, shapes, max_num_seqs, max_batch_tokens)
    if states and states.recurrent:  # without a kernel, an update holds several copies of one layer's states
        working += 6 * max_num_seqs * max(mixer.bytes_each for mixer in states.recurrent)
    budget = CacheBudget(
        model.device,
        block_bytes,
        info.max_model_len,
        max_num_seqs,
        max_batch_tokens,
        fixed_bytes,
        training,
        working,
        request.memory_share,
        state_bytes,
        _window_budget(shapes, block_bytes, info.max_model_len, max_num_seqs, max_batch_tokens),
    )
    blocks = budget.blocks_beside_trainer()
    if blocks < min(2, budget.context_blocks) or budget.bytes_of(blocks) < 2 * state_bytes:
        what = f"kv_cache_bytes={fixed_bytes}" if fixed_bytes else f"the free memory on {model.device}"
        for_states = f", and room for two recurrent states of {state_bytes} in one half" if state_bytes else ""
        raise InvalidRequestError(
            f"{what} is too small: this model needs {budget.bytes_of(1)} bytes a block{for_states}"
        )
    if blocks >= budget.context_blocks:
        return budget, blocks
    if training and not fixed_bytes:
        free_later = budget.free_bytes - _optimizer_bytes_to_come(model, shards)
        if budget.blocks_within(free_later) >= budget.context_blocks:
            return budget, blocks  # a wake-up will have room for it
    if request.max_model_len is not None:  # it comes first, though fewer short sequences then run at once
        ratio = min(budget.windows.ratio, budget.windows.least / budget.context_blocks)
        budget = replace(budget, windows=replace(budget.windows, ratio=ratio))
        if (blocks := budget.blocks_beside_trainer()) >= budget.context_blocks:
            return budget, blocks
    tokens = blocks * BLOCK_SIZE
    if request.max_model_len is not None:
        raise InvalidRequestError(
            f"max_model_len={info.max_model_len} does not fit in a KV cache of {tokens} tokens: raise kv_cache_bytes"
        )
    logger.warning(
        "The KV cache holds %d tokens, so the context is cut to that. Raise kv_cache_bytes for more.", tokens
    )
    return replace(budget, max_model_len=tokens), blocks


def _window_budget(
    shapes: Sequence[LayerShape], full_bytes: int, max_model_len: int, max_num_seqs: int, max_batch_tokens: int
) -> WindowBudget:
    """Short sequences need as many blocks in every layer, so those with a window give up only a quarter of theirs."""
    if (window := covering(shape.window for shape in shapes)) is None:
        return WindowBudget()
    block_bytes = BLOCK_SIZE * sum(shape.bytes_per_token for shape in shapes if shape.is_windowed)
    each = window.blocks(BLOCK_SIZE)
    # The second is all that sequences of a whole context can use.
    ratio = max(3 * full_bytes / (4 * full_bytes + block_bytes), each * BLOCK_SIZE / max_model_len)
    least = each + -(-max_batch_tokens // BLOCK_SIZE)
    # A second window for each sequence is for the prefix cache.
    return WindowBudget(block_bytes, ratio, least, enough=least + 2 * max_num_seqs * each)


def _shards_on(device: torch.device, module: object) -> list[tuple[Tensor, bool]]:
    """This rank's part of each parameter, also under FSDP2 and ZeRO-3, and whether it is trained."""
    parameters = module.parameters() if isinstance(module, nn.Module) else ()
    shards = ((getattr(p, "_local_tensor", getattr(p, "ds_tensor", p)), p.requires_grad) for p in parameters)
    return [(shard, is_trained) for shard, is_trained in shards if shard.device == device]


def _optimizer_bytes_to_come(model: LocalModel, shards: Sequence[tuple[Tensor, bool]]) -> int:
    """Adam's two moments outlast a step. They are taken to exist if torch holds that much besides the weights."""
    moments = 2 * sum(shard.nbytes for shard, is_trained in shards if is_trained)
    weights = sum(shard.nbytes for shard, _ in shards) + (0 if model.shared else weight_bytes(model))
    return 0 if devices.allocated_bytes(model.device) - weights >= moments else moments


def _working_bytes(
    model: LocalModel, info: ModelInfo, shapes: Sequence[LayerShape], max_num_seqs: int, max_batch_tokens: int
) -> int:
    """What a step needs beside the cache, or an update if that is more: the two never run at once."""
    # For each logit, scoring holds four float32 copies. Sampling holds more, penalties' counts and the graphs' logits.
    scored = min(max_batch_tokens, MAX_SCORED_TOKENS + max_num_seqs)
    logits = info.vocab_size * max(16 * scored, 64 * max_num_seqs)
    # Some 32 tensors as wide as the queries, once in an eager step and once in the graphs' pool.
    width = max(
        (shape.heads * shape.key_dim for shape in shapes), default=model.view().get_input_embeddings().weight.shape[1]
    )
    tokens = max_batch_tokens + min(max_batch_tokens, CudaRecorder.largest_mixed_step)
    activations = 32 * tokens * width * model.dtype.itemsize
    if devices.is_cuda(model.device):  # attention's partial results, in the same two places
        activations += 2 * max((workspace_bytes(shape, tiles=max_batch_tokens) for shape in shapes), default=0)
    # The largest tensor in float32: gathered, merged with its LoRA, and checked.
    update = 3 * 4 * max(parameter.numel() for parameter in model.view().parameters())
    return max(logits + activations, update)


def weight_bytes(model: LocalModel) -> int:
    return sum(parameter.nbytes for parameter in model.view().parameters())


def may_pack(model: LocalModel, wanted: bool | None) -> bool | None:
    """None leaves it to whether packing is faster."""
    possible = not model.shared and matmuls.can_pack_weights(model.device, model.dtype)
    if wanted and not possible:
        raise UnsupportedError(
            "the native backend takes pack_weights=True only for weights of its own, on an x86 CPU that has their dtype"
        )
    if wanted is not None or not possible:
        return bool(wanted)
    return None if weight_bytes(model) < devices.free_bytes(model.device) // 3 else False

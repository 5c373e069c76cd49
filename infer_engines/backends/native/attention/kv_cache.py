"""The paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.state.cache import StateCache

BLOCK_SIZE = 16


@dataclass(frozen=True)
class LayerShape:
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    softcap: float | None = None
    has_sinks: bool = False

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim) * self.dtype.itemsize


class KVCache:
    """For each layer, [slots, kv_heads, key_dim + value_dim]. Block b is `BLOCK_SIZE` slots from b * BLOCK_SIZE.

    A kernel may order the inside of a block as it likes, so one cache serves one kind of attention.
    """

    def __init__(
        self, shapes: Sequence[LayerShape], num_blocks: int, device: torch.device, states: StateCache | None = None
    ) -> None:
        self.shapes = shapes
        self.states = states  # allocated and freed with it
        self.is_allocated = False
        self.num_blocks = num_blocks
        self.device = device
        self.layers: list[Tensor] = []
        # A graph finds the layers through this, and so outlives their being freed and allocated again.
        self.addresses = torch.zeros(len(shapes), dtype=torch.int64, device=device)

    def allocate(self) -> None:
        slots = self.num_blocks * BLOCK_SIZE
        self.layers = [
            torch.empty(slots, shape.kv_heads, shape.key_dim + shape.value_dim, dtype=shape.dtype, device=self.device)
            for shape in self.shapes
        ]
        with torch.inference_mode():
            self.addresses.copy_(torch.tensor([layer.data_ptr() for layer in self.layers]))
        if self.states is not None:
            self.states.allocate(self.num_blocks)
        self.is_allocated = True

    def allocate_up_to(self, most: int, least: int) -> None:
        """Fewer than `most` blocks if the free memory turns out to be fragmented, or capped for this process."""
        self.num_blocks = most
        while True:
            try:
                return self.allocate()
            except torch.OutOfMemoryError:
                self.free()
                if self.num_blocks <= least:
                    raise
                self.num_blocks = max(self.num_blocks * 3 // 4, least)

    def free(self) -> None:
        self.layers, self.is_allocated = [], False
        if self.states is not None:
            self.states.free()

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        sources, targets = devices.send(copies, self.device).T
        for layer in self.layers:
            blocks = layer.unflatten(0, (-1, BLOCK_SIZE))
            blocks[targets] = blocks[sources]

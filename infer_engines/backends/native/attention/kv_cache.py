"""The paged KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infer_engines import cpu, devices
from infer_engines.backends.native.scheduler import Step
from infer_engines.backends.native.state.cache import StateCache
from infer_engines.backends.native.window import FULL, Window, covering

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
    window: Window = FULL

    @property
    def is_windowed(self) -> bool:
        return self.window != FULL

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim) * self.dtype.itemsize


class KVCache:
    """For each layer, [slots, kv_heads, key_dim + value_dim]. Block b is `BLOCK_SIZE` slots from b * BLOCK_SIZE.

    A kernel may order the inside of a block as it likes, so one cache serves one kind of attention. The layers with a
    window have a number of blocks of their own, which `window_blocks_for` derives from `num_blocks`.
    """

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        num_blocks: int,
        device: torch.device,
        states: StateCache | None = None,
        window_blocks_for: Callable[[int], int] = lambda blocks: blocks,
    ) -> None:
        self.shapes = shapes
        self.states = states  # allocated and freed with it
        self.draft: KVCache | None = None  # likewise: a draft model's layers, with as many blocks
        self.window = covering(shape.window for shape in shapes)
        self.window_blocks_for = window_blocks_for
        self.is_allocated = False
        self.num_blocks = num_blocks
        self.device = device
        self.layers: list[Tensor] = []
        # A graph finds the layers through this, and so outlives their being freed and allocated again.
        self.addresses = torch.zeros(len(shapes), dtype=torch.int64, device=device)

    def allocate(self) -> None:
        self.layers = [self._new_layer(shape) for shape in self.shapes]
        with torch.inference_mode():
            self.addresses.copy_(torch.tensor([layer.data_ptr() for layer in self.layers]))
        if self.states is not None:
            self.states.allocate(self.num_blocks)
        if self.draft is not None:
            self.draft.num_blocks = self.num_blocks
            self.draft.allocate()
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
        if self.draft is not None:
            self.draft.free()

    def spare_block(self, is_windowed: bool) -> int:
        """It lies behind those that sequences get, and takes the keys and values of a graph's padding."""
        return self.window_blocks_for(self.num_blocks) if is_windowed else self.num_blocks

    def copy_blocks(self, step: Step) -> None:
        """Makes the step's copies, and empties its lists of them."""
        for copies, is_windowed in ((step.copies, False), (step.window_copies, True)):
            if copies:
                sources, targets = devices.send(copies, self.device).T
                for shape, layer in zip(self.shapes, self.layers, strict=True):
                    if shape.is_windowed is is_windowed:
                        blocks = layer.unflatten(0, (-1, BLOCK_SIZE))
                        blocks[targets] = blocks[sources]
                copies.clear()

    def _new_layer(self, shape: LayerShape) -> Tensor:
        blocks = self.spare_block(shape.is_windowed) + 1
        size = blocks * BLOCK_SIZE, shape.kv_heads, shape.key_dim + shape.value_dim
        layer = torch.empty(size, dtype=shape.dtype, device=self.device)
        return cpu.prefer_huge_pages_(layer) if layer.is_cpu else layer

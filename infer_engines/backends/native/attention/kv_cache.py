"""The paged cache, and the attention function through which transformers' own model classes reach it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.models.processors import has_vision

IMPLEMENTATION = "swiftlite"
BLOCK_SIZE = 16


@dataclass(frozen=True)
class LayerShape:
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    softcap: float | None = None

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim) * self.dtype.itemsize


class KVCache:
    """For each layer, [slots, kv_heads, key_dim + value_dim]. Block b is `block_size` slots from b * block_size.

    A kernel may order the inside of a block as it likes, so one cache serves one kind of attention.
    """

    block_size = BLOCK_SIZE

    def __init__(self, shapes: Sequence[LayerShape], num_blocks: int, device: torch.device) -> None:
        self.shapes = shapes
        self.num_blocks = num_blocks
        self.device = device
        self.layers: list[Tensor] = []
        # A graph finds the layers through this, and so outlives their being freed and allocated again.
        self.addresses = torch.zeros(len(shapes), dtype=torch.int64, device=device)

    def allocate(self) -> None:
        slots = self.num_blocks * self.block_size
        self.layers = [
            torch.empty(slots, shape.kv_heads, shape.key_dim + shape.value_dim, dtype=shape.dtype, device=self.device)
            for shape in self.shapes
        ]
        with torch.inference_mode():
            self.addresses.copy_(torch.tensor([layer.data_ptr() for layer in self.layers]))

    def free(self) -> None:
        self.layers = []

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        sources, targets = devices.send(copies, self.device).T
        for layer in self.layers:
            blocks = layer.unflatten(0, (-1, self.block_size))
            blocks[targets] = blocks[sources]


class Attender(Protocol):
    """The state of one forward pass, whose tokens are packed into one row. It travels as a keyword argument."""

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """query: [1, heads, tokens, dim]; key, value: [1, kv_heads, tokens, dim] -> [1, tokens, heads, dim]"""


def attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    attender: Attender = options.pop("attender")
    options["attention_mask"] = attention_mask
    return attender.attend(module, query, key, value, options), None


def use_paged_attention_(view: Any) -> Any:
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    config = view.config
    (config.get_text_config() if has_vision(config) else config)._attn_implementation = IMPLEMENTATION
    return view

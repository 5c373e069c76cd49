"""Linear layers on a second copy of their weights, in oneDNN's blocked layout, which small batches need on a CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

_TYPICAL_BATCH = 32

Packed = dict[Tensor, Tensor]  # by the parameter that each was made from


def pack_linears(view: Any) -> Packed:
    """The packed copies do not follow the parameters: pack again after each update."""
    # The head's rounding goes straight into the logprobs. With logits as large as GPT-2's, only the trainer's own
    # kernel stays within 1e-4 of the trainer.
    head = view.get_output_embeddings()
    packed = {}
    for layer in _linears(view):
        if layer is not head or layer.weight.dtype != torch.float32:
            weight = layer.weight.detach().T.contiguous() if type(layer) is Conv1D else layer.weight.detach()
            packed[layer.weight] = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH)
    return packed


def use_packed_(view: Any, packed: Packed) -> None:
    for layer in _linears(view):
        if layer.weight in packed:
            vars(layer)["forward"] = _PackedLinear(packed[layer.weight], layer.bias)


def unpacked(view: Any, name: str) -> Tensor | None:
    """The values that a layer really computes with, if this tensor is a packed weight."""
    path, _, leaf = name.rpartition(".")
    layer = view.get_submodule(path)
    if leaf != "weight" or not isinstance(layer.forward, _PackedLinear):
        return None
    weight = layer.forward.weight.to_dense()
    return weight.T if type(layer) is Conv1D else weight


def _linears(view: Any) -> list[Any]:
    return [module for module in view.modules() if type(module) in (nn.Linear, Conv1D)]


@dataclass(eq=False, slots=True)
class _PackedLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.numel() // hidden.shape[-1]
        if not (spare := _rounded(rows) - rows):
            return self._multiply(hidden)
        padded = functional.pad(hidden.reshape(rows, -1), (0, 0, 0, spare))
        return self._multiply(padded)[:rows].view(*hidden.shape[:-1], -1)

    def _multiply(self, hidden: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(hidden, self.weight, self.bias, "none", [], "")
        return output


def _rounded(rows: int) -> int:
    """oneDNN compiles a kernel for each number of rows and keeps it, so memory would creep for thousands of steps."""
    step = 1 if rows <= 4 else max(4, 2 ** rows.bit_length() // 16)  # eight sizes to a doubling
    return -(-rows // step) * step

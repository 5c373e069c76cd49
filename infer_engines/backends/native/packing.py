"""Linear layers on a second copy of their weights, in oneDNN's blocked layout, which small batches need on a CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_TYPICAL_BATCH = 32


def pack_linears_(view: Any) -> None:
    """The packed copies do not follow the parameters: take a new view after each update."""
    # The head's rounding goes straight into the logprobs. With logits as large as GPT-2's, only the trainer's own
    # kernel stays within 1e-4 of the trainer.
    head = view.get_output_embeddings() if view.dtype == torch.float32 else None
    for module in view.modules():
        if type(module) in (nn.Linear, Conv1D) and module is not head:
            weight = module.weight.detach()
            weight = weight if type(module) is nn.Linear else weight.T.contiguous()
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH)
            vars(module)["forward"] = partial(_packed_linear, packed, module.bias)


def _packed_linear(weight: Tensor, bias: Tensor | None, hidden: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(hidden, weight, bias, "none", [], "")
    return output

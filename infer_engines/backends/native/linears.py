"""Linear layers on oneDNN, which is faster for a CPU's small batches, most of all on a packed copy of the weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from infer_engines import devices
from infer_engines.models.local import LocalModel

_TYPICAL_BATCH = 32
# The head's rounding goes straight into the logprobs, and grows with the logits. With some as large as GPT-2's, only
# the trainer's own kernel stays within 1e-4 of the trainer.
_LARGE_LOGIT = 50


class Linears:
    def __init__(self, model: LocalModel, *, packs: bool) -> None:
        self._model = model
        self._packs = packs
        self._takes_unpacked = devices.prefers_onednn(model.device, model.dtype)
        self._takes_head = (packs or self._takes_unpacked) and _head_is_safe(model.view())
        self._packed: dict[Tensor, Tensor] = {}  # by the parameter that each was made from

    def pack(self) -> None:
        """The packed copies do not follow the parameters: `drop` and pack again after each update."""
        for layer in self._layers(self._model.view()) if self._packs else ():
            weight = layer.weight.detach().T.contiguous() if type(layer) is Conv1D else layer.weight.detach()
            self._packed[layer.weight] = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH)

    def drop(self) -> None:
        self._packed.clear()

    def use_in_(self, view: Any) -> None:
        for layer in self._layers(view):
            if layer.weight in self._packed:
                vars(layer)["forward"] = _OneDnnLinear(self._packed[layer.weight], layer.bias)
            elif self._takes_unpacked and type(layer) is nn.Linear and _is_plain_float32(layer.weight):
                vars(layer)["forward"] = _OneDnnLinear(layer.weight, layer.bias)

    def _layers(self, view: Any) -> list[Any]:
        head = view.get_output_embeddings()
        layers = [module for module in view.modules() if type(module) in (nn.Linear, Conv1D)]
        return layers if self._takes_head or head is None else [each for each in layers if each not in head.modules()]


def unpacked(view: Any, name: str) -> Tensor | None:
    """The values that a layer really computes with, if this tensor is a packed weight."""
    path, _, leaf = name.rpartition(".")
    layer = view.get_submodule(path)
    if leaf != "weight" or not isinstance(layer.forward, _OneDnnLinear) or not layer.forward.weight.is_mkldnn:
        return None
    weight = layer.forward.weight.to_dense()
    return weight.T if type(layer) is Conv1D else weight


def _is_plain_float32(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype == torch.float32 and weight.is_contiguous()


def _head_is_safe(view: Any) -> bool:
    if (head := view.get_output_embeddings()) is None or head.weight.dtype != torch.float32:
        return True
    largest = []
    head.register_forward_hook(lambda layer, inputs, logits: largest.append(logits.abs().max().item()))
    input_ids = torch.arange(min(len(head.weight), 8))[None]
    with torch.inference_mode():
        view(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
    return all(logit < _LARGE_LOGIT for logit in largest)


@dataclass(eq=False, slots=True)
class _OneDnnLinear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, hidden: Tensor) -> Tensor:
        rows = hidden.shape[:-1].numel()
        if not (spare := _rounded(rows) - rows):
            return self._multiply(hidden)
        padded = functional.pad(hidden.reshape(rows, -1), (0, 0, 0, spare))
        return self._multiply(padded)[:rows].view(*hidden.shape[:-1], -1)

    def _multiply(self, hidden: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(hidden, self.weight, self.bias, "none", [], "")
        return output


def _rounded(rows: int) -> int:
    """oneDNN compiles a kernel for each number of rows and keeps it, so memory would creep for thousands of steps."""
    step = 1 if rows <= 4 else max(4, (1 << rows.bit_length()) // 16)  # eight sizes to a doubling
    return -(-rows // step) * step
